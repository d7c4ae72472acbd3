import re
import sys
from dataclasses import replace

import pytest

pytest.importorskip("triton")

from fuselane import kernels
from fuselane.cli import main
from fuselane.kernels import samples, survey
from fuselane.kernels.targets import TARGETS


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["compile", *arguments])
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def one_sample(monkeypatch):
    chosen = [sample for sample in samples.representative() if sample.name == "INT4, batch 1, bf16"]
    monkeypatch.setattr(samples, "representative", lambda: chosen)


@pytest.mark.usefixtures("one_sample")
def test_it_prints_what_each_kernel_uses(run):
    code, out, err = run("--target", "gfx942", "--target", "gfx942")
    assert (code, err, out.count("gfx942: 64 KB of shared memory")) == (0, "", 1)
    assert re.search(r"portable +INT4, batch 1, bf16 +quantized_product +\d+ +0 +\d+\.\d +\d+ MFMA", out)


@pytest.mark.usefixtures("one_sample")
def test_a_fault_fails_the_command_after_the_other_targets(run, monkeypatch):
    monkeypatch.setattr(survey, "examine_all", lambda jobs: map(survey.examine, jobs))  # where the patch is seen
    monkeypatch.setitem(TARGETS, "gfx90a", replace(TARGETS["gfx90a"], shared_bytes=1024))
    code, out, err = run("--target", "gfx90a", "--target", "gfx942")
    assert code == 1
    assert re.search(r"gfx90a: .* failed .*gfx942: .* MFMA", out, re.DOTALL)
    assert re.fullmatch(r"error: gfx90a, portable, INT4, batch 1, bf16: a kernel does not fit: .*\n", err)


def test_all_is_every_target_and_only_sm90_has_both_backends():
    jobs = survey.plan(["sm80", "all"], samples.representative())
    assert {job[:2] for job in jobs} == {("sm90", "hopper"), *((target, "portable") for target in TARGETS)}


@pytest.mark.parametrize("target", ["sm75", "gfx906", "", "H100"])
def test_an_unknown_target_is_refused_with_the_known_ones(run, target):
    expected = f"error: target is {target!r}; use 'all' or one of {', '.join(TARGETS)}\n"
    assert run("--target", "sm80", "--target", target) == (1, "", expected)


def test_the_interpreter_is_refused(run, monkeypatch):
    monkeypatch.setattr(survey, "INTERPRETED", True)
    code, _, err = run("--target", "sm80")
    assert (code, err.startswith("error: TRITON_INTERPRET is set")) == (1, True)


def test_missing_triton_is_explained(run, monkeypatch):
    monkeypatch.delattr(kernels, "survey")
    monkeypatch.delitem(sys.modules, survey.__name__)
    for name in [name for name in sys.modules if name.partition(".")[0] == "triton"]:
        monkeypatch.setitem(sys.modules, name, None)
    code, out, err = run("--target", "sm80")
    assert (code, out, err.startswith("error: compiling needs Triton")) == (1, "", True)
