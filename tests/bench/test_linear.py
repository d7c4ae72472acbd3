from types import SimpleNamespace

import pytest
import torch

from fuselane.bench import linear
from fuselane.bench.floor import Peak
from fuselane.bench.linear import engines
from fuselane.checkpoint import PRESETS, Checkpoint

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL = Checkpoint.random(PRESETS["llama-3-8b"] | SIZES).config


@pytest.mark.gpu
def test_every_engine_passes_its_check_on_a_gpu():
    device, config = torch.device("cuda", 0), Checkpoint.random("llama-3.2-1b").config
    rows = list(linear.run(config, [1], engines.OURS | engines.peers(device), torch.bfloat16, device))
    assert [row.get("error") for row in rows] == [None] * (len(engines.OURS) + len(engines.peers(device)))


@pytest.mark.parametrize(
    ("hip", "architecture", "expected"),
    [
        (None, "NVIDIA H100", ["cublas", "tinygemm", "humming"]),
        ("7.2", "gfx942:sramecc+:xnack-", ["hipblas", "tinygemm"]),
        ("7.2", "gfx908:sramecc+:xnack-", ["hipblas"]),
        ("7.2", "gfx1100", ["hipblas"]),
    ],
)
def test_the_peers_are_those_that_the_card_runs(monkeypatch, hip, architecture, expected):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(engines, "find_spec", {"humming": object()}.get)
    card = SimpleNamespace(gcnArchName=architecture, major=9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    assert list(engines.peers(torch.device("cuda", 0))) == expected


def test_a_wrong_engine_is_recorded_and_the_rest_go_on():
    chosen = {"scaled": lambda weight: engines.Prepared(lambda x: x @ weight.dequantize().T * 1.01, 1)} | engines.OURS
    rows = list(linear.run(SMALL, [3], chosen, torch.float32, torch.device("cpu")))
    assert [row.get("error", "").split(":")[0] for row in rows] == ["WrongResultError", "", "", "", ""]
    weights = 64 * (128 + 64 + 256 + 128)
    assert rows[2]["tflops"] * rows[2]["seconds"] * 1e12 == pytest.approx(2 * 3 * weights)


def test_bitsandbytes_is_checked_against_its_own_rounding_and_has_its_own_floor():
    pytest.importorskip("bitsandbytes")
    cpu = torch.device("cpu")
    [row] = linear.run(
        SMALL, [3], {"nf4": engines.peers(cpu)["bitsandbytes"]}, torch.float32, cpu, peak=Peak(1e9, 1e-6)
    )
    assert (row.get("error"), row["weights"]) == (None, "nf4")
    assert 8 * row["floor_microseconds"] / (64 * 576) == pytest.approx(4.127, abs=0.01)  # bits a weight
