"""Launch settings for other GPUs than the H100, and the survey that judges them. `make test-targets` runs it whole."""

import re
from types import SimpleNamespace

import pytest
import torch

from tests.interpreter import INTERPRETED

if INTERPRETED:
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)
pytest.importorskip("triton")

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from fuselane.kernels import samples, survey, toolchain
from fuselane.kernels.portable.settings import settings_for
from fuselane.kernels.portable.tokens import first_largest
from fuselane.kernels.problems import Attention
from fuselane.kernels.targets import TARGETS, family


def card(arch, shared_kib, lanes=32):
    return toolchain.Gpu(GPUTarget("cuda" if isinstance(arch, int) else "hip", arch, lanes), 8, shared_kib * 1024)


@pytest.mark.parametrize(
    ("gpu", "like"),
    [
        (card(87, 163), "sm80"),
        (card(103, 227), "sm100"),
        (card(110, 227), "sm80"),
        (card(121, 99), "sm120"),
        (card("gfx1151", 64), "gfx1100"),
        (card("gfx1200", 64), "gfx1201"),
    ],
)
def test_an_unlisted_card_joins_the_nearest_family(gpu, like):
    assert family(gpu) == family(TARGETS[like])


@pytest.mark.parametrize("target", TARGETS)
def test_every_legal_call_has_settings(target):
    """Decoding needs all of a sequence's rows, up to 16, in one tile."""
    with toolchain.compiling_for(TARGETS[target]):
        for kernel, widest in {"forward": 512, "decode": 512, "queries": 256, "keys": 256, "bias": 256}.items():
            for dtype in torch.float16, torch.float32:
                for dim in 1, 64, 65, 128, 129, widest:
                    q = torch.empty(1, 1, 1, dim, dtype=dtype)
                    for problem in Attention(q, q, q), Attention(q, q, q, bias=q[..., :1]):
                        rows, step, warps, _ = settings_for(kernel, problem)
                        assert min(rows, step) >= 16
                        assert rows.bit_count() == step.bit_count() == warps.bit_count() == 1


@pytest.mark.parametrize("target", ["sm86", "gfx1100"])
def test_the_largest_call_fits_the_smallest_cards(target):
    [largest] = [x for x in samples.complete() if x.name == "forward, dim 512, fp32, options"]
    [finding] = survey.examine(survey.Job(target, "portable", largest))
    assert finding.fault is None
    assert 16 * 512 * 4 <= finding.used.shared_bytes <= TARGETS[target].shared_bytes


@triton.jit
def square(x, SIDE: tl.constexpr):
    at = x + tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    tl.store(at, tl.dot(tl.load(at), tl.load(at)))


def examine_square(monkeypatch, gpu, side=32, dtype=torch.float16, stated=torch.float16):
    x = torch.empty(side, side, dtype=dtype)
    sample = samples.Sample("square", lambda _: toolchain.launch(square, 1, x.device, x, side), stated)
    monkeypatch.setitem(TARGETS, "card", gpu)
    [finding] = survey.examine(survey.Job("card", "portable", sample))
    return finding


@pytest.mark.parametrize(("target", "kind"), [("sm80", "MMA"), ("gfx90a", "MFMA"), ("gfx1201", "WMMA")])
def test_each_kind_of_matrix_instruction_is_found(monkeypatch, target, kind):
    kernel, used, fault = examine_square(monkeypatch, TARGETS[target])
    assert (kernel, used.matrix_kind, used.spilled_bytes, fault) == ("square", kind, 0, None)
    assert 8 <= used.registers <= 128


@pytest.mark.parametrize(("stated", "fault"), [(torch.float16, "has no matrix instructions"), (torch.float32, None)])
def test_only_fp32_may_multiply_without_matrix_instructions(monkeypatch, stated, fault):
    """RDNA has none for fp32, so this is what a 16-bit call would get if its operands were widened."""
    assert examine_square(monkeypatch, TARGETS["gfx1100"], 16, torch.float32, stated).fault == fault


def test_too_little_shared_memory_is_a_fault(monkeypatch):
    fault = examine_square(monkeypatch, card(80, 1)).fault
    assert re.fullmatch(r"does not fit: it needs [\d,]+ of shared memory, and there is 1,024", fault)


def test_an_error_in_compiling_is_a_fault(monkeypatch):
    assert re.fullmatch("does not compile: .*power of 2", examine_square(monkeypatch, TARGETS["sm80"], 24).fault)


def test_on_cdna_every_wave_finishes_its_stores_before_a_program_is_counted():
    with toolchain.compiling_for(TARGETS["gfx942"]) as kernels:
        first_largest(torch.empty(2, 9000), torch.empty(2, dtype=torch.int32))
    before_counting = kernels[0].asm["amdgcn"].partition("_atomic_add")[0]
    since_storing = re.split(r"(?:global|buffer)_store", before_counting)[-1]
    assert re.search(r"s_waitcnt vmcnt\(0\).*s_barrier", since_storing, re.DOTALL)


@pytest.mark.parametrize(
    ("name", "runs"),
    [("gfx90a:sramecc+:xnack-", True), ("gfx1151", True), ("gfx906:xnack-", False), ("gfx1030", False)],
)
def test_an_amd_card_needs_matrix_cores(monkeypatch, name, runs):
    monkeypatch.setenv("CC", "true")
    monkeypatch.setattr(toolchain, "_query", lambda _: TARGETS["gfx90a"])
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))  # what torch says of gfx90a
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=name, name="AMD"))
    device, refusal = torch.device("cuda", 0), f"it needs CDNA, or RDNA 3 or later, not {name.split(':')[0]}"
    assert toolchain.refusals("portable", device) == ([] if runs else [refusal])
    assert toolchain.refusals("hopper", device) == ["it needs a Hopper GPU, not AMD"]
