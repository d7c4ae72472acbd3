import inspect
import io
import json
import subprocess
import sys
from dataclasses import asdict

import pytest
import torch

import fuselane
from fuselane import LLM
from fuselane.cli import chat, generate, main
from fuselane.engine import memory
from fuselane.model.llama import Llama
from tests.tiny import save_tiny

SHORT = ["--max-new-tokens", "6", "--device", "cpu"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny(folder)
    return str(folder)


@pytest.fixture
def llm(model):
    return LLM(model, device="cpu")


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        return exit.value.code, *capsys.readouterr()

    return run


def objects(out):
    return [json.loads(line) for line in out.splitlines()]


@pytest.mark.parametrize("weights", ["int4", "nf4", "fp8"])
def test_json_gives_each_completion_under_every_flag(run, model, weights):
    loading = {"weights": weights, "dtype": "bf16", "device": "cpu", "max_context": 64, "cache_tokens": 128}
    settings = {"max_new_tokens": 30, "temperature": 0.8, "top_k": 9, "top_p": 0.7, "seed": 4, "stop": "e"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (loading | settings).items()]
    code, out, err = run("generate", model, "-p", "a", "-p", "a longer one", "--json", "--ignore-eos", *flags)
    expected = LLM(model, **loading).generate(["a", "a longer one"], ignore_eos=True, **settings)
    assert (code, objects(out), err) == (0, [asdict(completion) for completion in expected], "")


@pytest.mark.parametrize("command", [generate.generate, chat.chat])
def test_flags_mirror_the_python_options(command):
    flags = inspect.signature(command).parameters
    options = [
        p for f in (LLM, LLM.generate) for p in inspect.signature(f).parameters.values() if p.kind == p.KEYWORD_ONLY
    ]
    options = [option for option in options if option.name != "shard"]  # torchrun decides that
    assert [flags[option.name].default for option in options] == [option.default for option in options]


def test_plain_output(run, model, llm):
    a, b = (completion.text for completion in llm.generate(["a", "[bold]b"], max_new_tokens=6))
    assert run("generate", model, "-p", "a", *SHORT) == (0, f"{a}\n", "")
    assert run("generate", model, "-p", "a", "-p", "[bold]b", *SHORT) == (0, f"> a\n{a}\n\n> [bold]b\n{b}\n\n", "")


def test_the_chat_flag_applies_the_template(run, model, llm):
    [expected] = llm.chat([{"role": "user", "content": "Hi"}], max_new_tokens=6)
    assert objects(run("generate", model, "-p", "Hi", "--chat", "--json", *SHORT)[1]) == [asdict(expected)]


@pytest.mark.parametrize("text", ["één\n 二\u2028x\n", "\ufefféén\r\n\r\n 二\u2028x\r\n  \r\n", "\néén\r 二\u2028x"])
def test_a_prompts_file_as_people_save_it(run, model, llm, tmp_path, text):
    (tmp_path / "prompts.txt").write_bytes(text.encode())
    _, out, _ = run("generate", model, "--prompts-file", tmp_path / "prompts.txt", "-p", "a", "--json", *SHORT)
    assert objects(out) == [asdict(c) for c in llm.generate(["a", "één", " 二\u2028x"], max_new_tokens=6)]


def assert_error(result, message):
    code, _, err = result
    assert (code, err[:7], err.count("\n")) == (1, "error: ", 1)
    assert message in err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"\n \n", "is empty"),
        ("é".encode("cp1252"), "UTF-8"),
        ("a".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_a_bad_prompts_file(run, model, tmp_path, content, message):
    if content is not None:
        (tmp_path / "prompts.txt").write_bytes(content)
    assert_error(run("generate", model, "--prompts-file", tmp_path / "prompts.txt"), message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "there is no prompt"),
        (["-p", "a", "-p", ""], "prompt 2 is empty"),
        (["-p", "a" * 600], "has 601 tokens"),
        (["-p", "a", "--weights", "int3"], "int3"),
        (["-p", "a", "--top-p", "2"], "top_p is 2.0"),
        (["--prompts-file", "."], "cannot be read"),
    ],
)
def test_a_bad_request_gives_one_line(run, model, arguments, message):
    assert_error(run("generate", model, *arguments), message)


def test_a_missing_model_gives_one_line(run, tmp_path):
    assert_error(run("generate", tmp_path, "-p", "a"), "config.json")


def test_too_little_memory_gives_one_line(run, model, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate")

    monkeypatch.setattr(Llama, "__call__", exhausted)
    assert_error(run("generate", model, "-p", "a", *SHORT), "ran out of memory")
    monkeypatch.setattr(memory, "free_memory", lambda device: 1000)
    assert_error(run("generate", model, "-p", "a", *SHORT), "the model needs")


def test_a_warning_gives_one_line(run, model):
    code, _, err = run("generate", model, "-p", "a", "--max-context", "4", *SHORT)
    assert (code, err.count("\n")) == (0, 1)
    assert err.startswith("warning: 1 of 1 completions ended short")


def test_chat_remembers_until_it_starts_over(run, model, llm, monkeypatch):
    first = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    hello = llm.chat(first, max_new_tokens=6)[0].text
    second = [*first, {"role": "assistant", "content": hello}, {"role": "user", "content": "More"}]
    more = llm.chat(second, max_new_tokens=6)[0].text
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\r\n\nMore\n/new\nHi"))
    assert run("chat", model, "--system", "Be brief", *SHORT) == (0, f"{hello}\n{more}\n{hello}\n", "")


def test_chat_at_a_terminal_survives_a_message_that_is_too_long(run, model, llm, monkeypatch):
    hello = llm.chat([{"role": "user", "content": "Hi"}], max_new_tokens=6)[0].text
    monkeypatch.setattr(sys, "stdin", io.StringIO("a" * 600 + "\nHi\n"))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    code, out, err = run("chat", model, *SHORT)
    assert (code, out) == (0, f"{hello}\n")
    assert "shorten it to 511" in err


def test_info_names_versions_and_backends(run):
    code, out, _ = run("info")
    assert code == 0
    assert f"torch {torch.__version__}" in out
    assert "hopper    no: it needs an NVIDIA or AMD GPU" in out.split("cpu: ")[1]


def test_version(run):
    assert run("--version") == (0, f"fuselane {fuselane.__version__}\n", "")


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fuselane", "--help"]
    result = subprocess.run(command, cwd=f"{fuselane.__path__[0]}/..", capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in ("generate", "chat", "info", "bench"))
    assert not {line.split()[-1] for line in result.stderr.splitlines()} & {"torch", "transformers", "numpy"}
