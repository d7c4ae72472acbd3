from types import SimpleNamespace

import pytest
import torch

from fuselane.bench import linear
from fuselane.checkpoint import PRESETS, Checkpoint


@pytest.mark.gpu
def test_every_engine_passes_its_check_on_a_gpu():
    device, config = torch.device("cuda", 0), Checkpoint.random("llama-3.2-1b").config
    rows = list(linear.run(config, [1], linear.OURS | linear.peers(device), torch.bfloat16, device))
    assert [row.get("error") for row in rows] == [None] * (2 + len(linear.peers(device)))


@pytest.mark.parametrize(
    ("hip", "architecture", "expected"),
    [
        (None, "NVIDIA H100", ["cublas", "tinygemm"]),
        ("7.2", "gfx942:sramecc+:xnack-", ["hipblas", "tinygemm"]),
        ("7.2", "gfx908:sramecc+:xnack-", ["hipblas"]),
        ("7.2", "gfx1100", ["hipblas"]),
    ],
)
def test_the_peers_are_those_that_the_card_runs(monkeypatch, hip, architecture, expected):
    monkeypatch.setattr(torch.version, "hip", hip)
    card = SimpleNamespace(gcnArchName=architecture, major=9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    assert list(linear.peers(torch.device("cuda", 0))) == expected


def test_a_wrong_engine_is_recorded_and_the_rest_go_on():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = Checkpoint.random(PRESETS["llama-3-8b"] | sizes).config
    engines = {"scaled": lambda weight: linear.Prepared(lambda x: x @ weight.dequantize().T * 1.01, 1)} | linear.OURS
    rows = list(linear.run(config, [3], engines, torch.float32, torch.device("cpu")))
    assert [row.get("error", "").split(":")[0] for row in rows] == ["WrongResultError", "", ""]
    weights = 64 * (128 + 64 + 192 + 96)
    assert rows[2]["tflops"] * rows[2]["seconds"] * 1e12 == pytest.approx(2 * 3 * weights)
