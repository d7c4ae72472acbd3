from dataclasses import replace

import pytest
import torch

from fuselane.bench import attention, floor, memory, timing
from fuselane.bench.attention import cases, engines, peers, suites
from fuselane.errors import ArgumentError

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
OURS = engines.ours(None)


def small(lengths, **changes):
    return replace(cases.parse(lengths, torch.float32).changed(**changes), heads=4, kv_heads=2, dim=64)


PLAIN = [
    small("2x140"),
    small("70,3x9"),
    small("2x140", layout="decode"),
    small("2x140", measure="backward"),
    small("2x128", causal=False, bias=True),
    small("2x140", measure="host"),
]
OTHERS = [
    small("70,3x9", layout="decode"),
    small("70,3x9", layout="decode", window=20),
    small("70,3x9", window=20),
    small("2x140", causal=False),
    small("1,70,3x9", measure="backward", window=20),
    small("2x40", measure="backward", bias=True),
    small("2x40", measure="backward", dropout=0.2),
]


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(timing, "eager", lambda call, device: 1.0)


def assert_all_pass(chosen, device):
    everyone = [OURS, *(engine for engine in peers.present(device).values() if engine.name != "flex")]
    rows = list(attention.run(chosen, everyone, device))
    assert [(row["case"], row["engine"], row["error"]) for row in rows if "error" in row] == []
    assert len(rows) == sum(engine.takes(case) for case in chosen for engine in everyone) >= 3 * len(chosen)
    assert all(row["seconds"] > 0 and row["peak_megabytes"] > 0 and row["torch"] == torch.__version__ for row in rows)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_engine_passes_its_check(untimed, dtype):
    assert_all_pass([replace(case, dtype=dtype) for case in PLAIN + OTHERS], CPU)


@pytest.mark.gpu
def test_every_engine_passes_its_check_and_is_timed_on_a_gpu():
    # Small inputs would need hundreds of copies to overflow the cache.
    more = {"dense": 1, "ragged": 64, "decode": 64}
    assert_all_pass([replace(c, lengths=c.lengths * more[c.layout], dtype=torch.float16) for c in PLAIN], GPU)


@pytest.mark.parametrize(
    ("case", "slip"),
    [(PLAIN[0], {"causal": False}), (PLAIN[1], {"causal": False}), (OTHERS[2], {"window": 21}), (PLAIN[4], {})],
)
def test_a_wrong_engine_is_recorded_and_the_rest_go_on(case, slip):
    wrong = engines.Engine("wrong", lambda case, x: OURS.prepare(replace(case, **slip), x._replace(bias=None)))
    failed, timed = attention.run([case], [wrong, OURS], CPU)
    assert failed["error"].startswith("WrongResultError")
    assert "seconds" not in failed
    assert timed["backend"] == "torch"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", "qkv")
def test_a_wrong_gradient_is_caught(name, dtype):
    def prepare(case, inputs):
        prepared = OURS.prepare(case, inputs)
        prepared.qkv["qkv".index(name)].register_hook(lambda gradient: gradient * 1.2)
        return prepared

    (row,) = attention.run([replace(PLAIN[3], dtype=dtype)], [engines.Engine("wrong", prepare)], CPU)
    assert f"a row of {name}'s gradient is off" in row["error"]


def test_backward_times_the_gradient_call_alone_and_with_its_dropout(monkeypatch):
    forwards = []

    def prepare(case, inputs):
        prepared = OURS.prepare(case, inputs)
        return prepared._replace(function=lambda *qkv: forwards.append(case.dropout) or prepared.function(*qkv))

    monkeypatch.setattr(timing, "eager", lambda call, device: sum(len(call()) for _ in range(5)))
    (row,) = attention.run([OTHERS[-1]], [engines.Engine("counted", prepare)], CPU)
    assert (row["seconds"], forwards) == (15, [0.0, 0.2])


def test_a_case_too_large_for_memory_is_a_failed_row():
    (row,) = attention.run([small("1000x999999999")], [OURS], CPU)
    assert row["error"].startswith("OutOfMemoryError: it needs")


def test_peak_memory_counts_what_is_held_at_once():
    def call():
        torch.ones(1000)
        return torch.ones(600) + torch.ones(600)

    assert memory.peak(call, CPU) == 3 * 600 * 4


def test_work_is_counted_by_the_usual_convention():
    case = cases.parse("2x8192", torch.bfloat16)
    assert case.flops == 4 * 2 * 32 * 8192**2 * 128 / 2
    assert case.changed(causal=False).flops == 2 * case.flops
    assert case.changed(window=8192).flops == case.flops
    assert case.changed(measure="backward").flops == 2.5 * case.flops
    assert case.changed(layout="decode").nbytes == 2 * 2 * 2 * 128 * (32 + 8192 * 8)
    assert case.changed(causal=False, bias=True).nbytes == case.nbytes + 2 * 32 * 8192**2


@pytest.mark.parametrize(
    ("name", "microseconds"), [("ragged-mixed", 235), ("ragged-skewed", 690), ("decode-1x8192", 11.2)]
)
def test_floors_on_an_h100(name, microseconds):
    case, peak = suites.suite("built-in", GPU)[name], floor.peak("NVIDIA H100 80GB HBM3", True, None, None)
    assert peak.floor(case.flops, case.nbytes) * 1e6 == pytest.approx(microseconds, rel=0.01)


def test_peak_figures_that_are_given_replace_the_known_ones():
    assert floor.peak("AMD Instinct MI300X VF", True, 700, None) == (700, 5.3)
    assert floor.peak("AMD Instinct MI300X", False, None, None) is None
    assert floor.peak("Another card", True, None, None) is None
    assert floor.peak("Another card", True, 100, 1) == (100, 1)


@pytest.mark.parametrize(
    ("hip", "has_flash", "expected"),
    [(None, True, ["fa2", "cudnn"]), ("7.2", True, ["fa2"]), ("7.2", False, ["sdpa"])],
)
def test_the_usual_peers_follow_the_card(monkeypatch, hip, has_flash, expected):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(peers, "can_use_flash_attention", lambda problem: has_flash)
    monkeypatch.setattr(peers, "can_use_cudnn_attention", lambda problem: True)
    monkeypatch.setattr(peers, "find_spec", lambda name: None)
    usual, known = peers.usual(torch.device("meta")), suites.suite("built-in", GPU)
    assert [engine.name for engine in usual if engine.takes(known["backward-8x2048-d128-causal"])] == expected
    assert usual[-1].takes(known["bias-4x4096-d128"])
    assert usual[-1].takes(known["host-1x128-d128-causal"])


def test_the_flash_sweep():
    sweep = suites.suite("flash", GPU).values()
    assert len(sweep) == 2 * 24
    assert {(sum(case.lengths), case.heads * case.dim, case.dtype) for case in sweep} == {(16384, 2048, torch.float16)}


def test_the_seeded_sweep():
    sweep = list(suites.suite("seeded", GPU).values())
    assert len(sweep) == 40
    assert sweep == list(suites.suite("seeded", CPU).values())
    assert all(case.lengths[0] % 8 and case.dtype == torch.float16 for case in sweep)
    kinds = {(case.dim, case.heads // case.kv_heads, case.causal) for case in sweep}
    assert {kind[:2] for kind in kinds} == {(dim, ratio) for dim in (40, 80, 96, 192) for ratio in (1, 3, 7, 8)}
    assert len({kind[::2] for kind in kinds}) == len({kind[1:] for kind in kinds}) == 8


def test_lengths():
    assert cases.parse("8192, 3x32", torch.float16).lengths == (8192, 32, 32, 32)
    for text in "", "2x", "0x4", "-3", "1.5", "999999999x8":
        with pytest.raises(ArgumentError, match="lengths is"):
            cases.parse(text, torch.float16)
