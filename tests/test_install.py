"""fuselane installed outside the checkout, with the dependencies that it declares and no others."""

import json
import os
import subprocess
import sys
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from tests.manual import README, ROOT, blocks, commands
from tests.tiny import BOS, save_tiny

PIP = sys.executable, "-m", "pip", "--quiet"


def needed(requirements, extras=()):
    """The installed distributions that these lead to."""
    for requirement in map(Requirement, requirements):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ["", *extras]):
            yield (distribution := metadata.distribution(requirement.name))
            yield from needed(distribution.requires or [], requirement.extras)


class Environment:
    """A new one, with links to this one's packages in place of gigabytes of downloads."""

    def __init__(self, path, source):
        venv.create(path, symlinks=True)
        self.path, [self.packages] = path, path.glob("lib/*/site-packages")
        subprocess.run([*PIP, "--python", path, "install", "--no-deps", "--no-compile", source], check=True)
        declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
        distributions = {each.name: each for each in needed(declared)}.values()
        for top in {Path(each.locate_file(file.parts[0])) for each in distributions for file in each.files}:
            if top.name not in ("..", "__pycache__"):
                (self.packages / top.name).symlink_to(top)

    def run(self, program, *arguments):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [self.path / "bin" / program, *arguments]
        result = subprocess.run(command, cwd=self.path, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True)
    [wheel] = folder.glob("fuselane-*-py3-none-any.whl")
    return Environment(folder / "environment", wheel)


@pytest.mark.hub
def test_the_readmes_examples_run(from_wheel):
    [arguments], [example] = commands(README), blocks(README, "python")
    assert "light" in from_wheel.run("fuselane", *arguments).stdout.split("> Why is the sky blue?")[1]
    assert "Paris" in from_wheel.run("python", "-c", example).stdout


def test_a_missing_extra_says_what_to_install(from_wheel):
    lines = [
        "generate model -p a --runtime onnx",
        "onnx export model out",
        "onnx fuse in.onnx out.onnx",
        "eval model",
        "bench attention --plot rows.png",
    ]
    code = f"""
import contextlib, fuselane.cli
for line in {lines}:
    with contextlib.suppress(SystemExit):
        fuselane.cli.main(line.split())
"""
    advice = [line.partition("pip install ")[2] for line in from_wheel.run("python", "-c", code).stderr.splitlines()]
    assert advice == ["onnx_ir onnxruntime onnxscript"] * 3 + ["lm_eval accelerate", "matplotlib"]


def test_a_git_url_installs_every_module_and_generates(tmp_path):
    git = "git", "--git-dir", tmp_path / "repository", "--work-tree", ROOT, "-c", "user.name=a", "-c", "user.email=a"
    for step in "init", "add --all", "commit --no-gpg-sign --no-verify --message=all":
        subprocess.run([*git, *step.split()], cwd=ROOT, check=True, capture_output=True)
    environment = Environment(tmp_path / "environment", f"git+{(tmp_path / 'repository').as_uri()}")

    def modules(folder):
        return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*.py")}

    assert modules(environment.packages / "fuselane") == modules(ROOT / "src" / "fuselane")

    reference, prompts = save_tiny(tmp_path / "model"), ["Hi", "Why is the sky blue?"]
    flags = [word for prompt in prompts for word in ("-p", prompt)] + ["--max-new-tokens", "8", "--device", "cpu"]
    lines = environment.run("fuselane", "generate", tmp_path / "model", *flags, "--json").stdout.splitlines()
    for prompt, line in zip(prompts, lines, strict=True):
        ids = torch.tensor([[BOS, *prompt.encode()]])
        expected = reference.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
        assert json.loads(line)["token_ids"] == expected.tolist()


def test_importing_loads_no_heavy_library(from_wheel):
    code = "import sys, fuselane; print(*sys.modules); fuselane.attention, fuselane.LLM; print(*sys.modules)"
    on_import, on_use = (set(line.split()) for line in from_wheel.run("python", "-c", code).stdout.splitlines())
    assert not on_import & {"torch", "transformers", "triton"}
    assert not on_use & {"transformers", "triton"}
