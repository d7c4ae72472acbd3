"""Kernels that are compiled side by side. Each test has a geometry of its own, which nothing has compiled yet."""

import subprocess
import sys
import threading
import warnings

import pytest
import torch

from tests.interpreter import INTERPRETED

if INTERPRETED:
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)
pytest.importorskip("triton")


import triton

import fuselane
from fuselane.kernels.problems import Attention
from fuselane.kernels.rehearsal import rehearse
from fuselane.kernels.toolchain import H100, compiling_for
from fuselane.ops import backends, replays
from tests.tiny import save_tiny

CPU = torch.device("cpu")


@pytest.fixture
def compiles(monkeypatch):
    """Each kernel that is compiled or read from disk, and whether the test's own thread waited for it alone."""
    seen, own = [], threading.current_thread()

    def listen(src, **_):
        seen.append((src.name, threading.current_thread() is own))

    monkeypatch.setattr(triton.knobs.compilation, "listener", listen)
    return seen


def test_other_threads_compile_what_the_launches_need(compiles, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    q, k, offsets = torch.empty(1, 300, 16, 48).half(), torch.empty(1, 300, 1, 48).half(), torch.empty(3).int()
    problem, hopper = Attention(q, k, k, offsets, offsets), backends.load("hopper", "attention")
    before = warnings.filters.copy()
    with compiling_for(H100) as launched:
        rehearse(lambda: [hopper.forward(problem) for _ in range(3)], CPU)
        assert launched == []
        hopper.forward(problem)
    assert compiles.count(("_forward", False)) == 1
    assert not any(alone for _, alone in compiles)
    assert b"release 13" not in launched[-1].asm["cubin"]  # the launch's choice of assembler held there too
    assert warnings.filters == before


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_launches_are_real_again_after_an_error(error):
    take_rows = backends.load("portable", "tokens").take_rows

    def work():
        take_rows(torch.empty(9, 70), torch.empty(3).int())
        raise error

    with compiling_for(H100) as launched:
        with pytest.raises(error):
            rehearse(work, CPU)
        take_rows(torch.empty(9, 70), torch.empty(3).int())
    assert [type(kernel) for kernel in launched] == [triton.compiler.CompiledKernel]


@pytest.mark.gpu
def test_a_thread_that_outlives_the_main_one_can_generate(tmp_path):
    save_tiny(tmp_path, tokenizer=False)
    code = (
        "import sys, threading, fuselane\n"
        "llm = fuselane.LLM(sys.argv[1], device='cuda', dtype='bfloat16', cache_tokens=256)\n"
        "def late():\n"
        "    threading.main_thread().join()\n"
        "    print(len(llm.generate([[1]], max_new_tokens=3, ignore_eos=True)[0].token_ids))\n"
        "threading.Thread(target=late).start()"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "3\n"


@pytest.mark.gpu
def test_a_rehearsed_call_leaves_no_replay():
    q = torch.randn(2, 77, 3, 64, dtype=torch.float16, device="cuda")
    replays.known.clear()
    rehearse(lambda: fuselane.attention(q, q, q), q.device)
    expected = torch.nn.functional.scaled_dot_product_attention(*[q.double().transpose(1, 2)] * 3).transpose(1, 2)
    for _ in range(2):
        torch.testing.assert_close(fuselane.attention(q, q, q).double(), expected, atol=4e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "dim"), [(20, 48), (1100, 112)], ids=["graph", "eager"])
def test_a_models_first_steps_wait_for_no_large_kernel_alone(compiles, tmp_path, length, dim):
    save_tiny(tmp_path, tokenizer=False, hidden_size=256, head_dim=dim, max_position_embeddings=2048)
    llm = fuselane.LLM(tmp_path, device="cuda", dtype="bfloat16", cache_tokens=2048)
    llm.generate([[1] * length], max_new_tokens=3, ignore_eos=True)
    assert ("_forward", False) in compiles
    assert {name for name, alone in compiles if alone} <= {"_first_largest"}
