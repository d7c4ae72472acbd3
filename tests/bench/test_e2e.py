import pytest
import torch

from fuselane.bench import e2e, reference
from fuselane.bench.e2e import engines
from fuselane.bench.e2e.workloads import Workload
from fuselane.checkpoint import Checkpoint
from tests.packed import save_packed
from tests.tiny import FAMILIES, save_tiny

CPU = torch.device("cpu")
RAGGED = Workload("ragged", (5, 40, 17), (9, 3, 12))


@pytest.fixture
def setup(tmp_path):
    save_tiny(tmp_path, tokenizer=False)
    return engines.Setup(str(tmp_path), Checkpoint.open(tmp_path), torch.float32, CPU)


def assert_reference_agrees(folder, theirs):
    ids = list(range(40))
    model = Checkpoint.open(folder).load(None, torch.float32, CPU, 64)
    expected = theirs(torch.tensor([ids])).logits[0, -5:]
    torch.testing.assert_close(reference.logits(model, ids, 5), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_agrees_with_transformers(tmp_path, family):
    assert_reference_agrees(tmp_path, save_tiny(tmp_path, family, tokenizer=False))


@pytest.mark.parametrize("mixed", [{}, {"apart": ["k_proj", "up_proj"]}, {"skip": ["v_proj", "gate_proj"]}])
def test_the_reference_follows_act_order_and_mixed_formats(tmp_path, mixed):
    assert_reference_agrees(tmp_path, save_packed(tmp_path, "gptq", act_order=True, **mixed))


def test_a_stored_int4_model_is_labelled_so(tmp_path):
    save_packed(tmp_path, "awq")
    setup = engines.Setup(str(tmp_path), Checkpoint.open(tmp_path), torch.float32, CPU)
    assert engines.Fuselane(setup).details["weights"] == "int4"


def test_both_engines_do_the_same_work(setup):
    prompts = RAGGED.prompts(264)
    ours, theirs = (
        load(setup).generate(prompts, RAGGED.new_tokens) for load in (engines.Fuselane, engines.Transformers)
    )
    assert ours == theirs


def test_decode_leaves_out_the_prompt(setup, monkeypatch):
    monkeypatch.setattr(e2e.timing, "once", lambda call: 7 + 0.5 * len(call()[0]))
    rows = list(e2e.run(setup, [Workload("decode", (8, 8, 8), (6, 6, 6), baseline=2)], ["transformers"], 1))
    assert [(row["engine"], row["tokens_per_second"]) for row in rows] == [("fuselane", 6), ("transformers", 6)]


def test_failures_are_recorded_and_the_rest_go_on(setup, monkeypatch):
    class Reversed(engines.Fuselane):
        def generate(self, prompts, new_tokens):
            return super().generate([prompt[::-1] for prompt in prompts], new_tokens)

    monkeypatch.setitem(engines.PEERS, "reversed", Reversed)
    monkeypatch.setitem(engines.PEERS, "absent", lambda setup: 1 / 0)
    rows = e2e.run(setup, [Workload("long", (600,), (1,)), RAGGED], ["reversed", "absent"], 1)
    assert [row.get("error", "").split(":")[0] for row in rows] == [
        *("ArgumentError", "ArgumentError", "ZeroDivisionError"),
        *("", "WrongResultError", "ZeroDivisionError"),
    ]
