from dataclasses import replace

import pytest
import torch

from fuselane.bench import attention
from fuselane.bench.attention import cases, engines
from fuselane.errors import ArgumentError

CPU = torch.device("cpu")
SMALL = {"heads": 4, "kv_heads": 2, "dim": 64}
CASES = [
    cases.parse("2x140").changed(**SMALL),
    cases.parse("70,3x9").changed(**SMALL),
    cases.parse("2x140").changed(layout="decode", **SMALL),
    cases.parse("70,3x9").changed(layout="decode", **SMALL),
    cases.parse("70,3x9").changed(window=20, **SMALL),
    cases.parse("2x140").changed(causal=False, **SMALL),
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_every_engine_passes_its_check_and_is_timed(device):
    device = torch.device(device)
    everyone = [engines.ours(None), *engines.peers(device).values()]
    # On a GPU, small inputs would need hundreds of copies to overflow L2.
    chosen = CASES if device == CPU else [replace(case, lengths=case.lengths * 64) for case in CASES[:3]]
    rows = list(attention.run(chosen, everyone, torch.float32 if device == CPU else torch.float16, device))
    assert [row.get("error") for row in rows] == [None] * len(rows)
    assert {row["engine"] for row in rows} == {engine.name for engine in everyone}
    assert all(row["tflops"] > 0 and row["torch"] == torch.__version__ for row in rows)


@pytest.mark.parametrize("case", [CASES[0], CASES[1], CASES[4]], ids=lambda case: case.name)
def test_a_wrong_engine_is_recorded_and_the_rest_go_on(case):
    right = engines.ours(None)
    wrong = engines.Engine("unmasked", lambda case, x: right.prepare(replace(case, causal=False, window=None), x))
    failed, timed = attention.run([case], [wrong, right], torch.float32, CPU)
    assert failed["error"].startswith("WrongResultError")
    assert "seconds" not in failed
    assert timed["backend"] == "torch"


def test_work_is_counted_by_the_usual_convention():
    case = cases.parse("2x8192")
    assert case.flops == 4 * 2 * 32 * 8192**2 * 128 / 2
    assert case.changed(causal=False).flops == 2 * case.flops
    assert case.changed(window=8192).flops == case.flops
    assert case.changed(layout="decode").elements == 2 * 2 * 128 * (32 + 8192 * 8)


def test_lengths():
    assert cases.parse("8192, 3x32").lengths == (8192, 32, 32, 32)
    for text in "", "2x", "0x4", "-3", "1.5", "999999999x8":
        with pytest.raises(ArgumentError, match="lengths is"):
            cases.parse(text)
