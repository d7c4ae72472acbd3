import pytest
import torch

from fuselane.bench import reference
from fuselane.checkpoint import Checkpoint
from tests.packed import save_packed
from tests.tiny import FAMILIES, save_tiny

CPU = torch.device("cpu")


def assert_reference_agrees(folder, theirs):
    ids = list(range(40))
    model = Checkpoint.open(folder).load(None, torch.float32, CPU, 64)
    expected = theirs(torch.tensor([ids])).logits[0, -5:]
    torch.testing.assert_close(reference.logits(model, ids, 5), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_agrees_with_transformers(tmp_path, family):
    assert_reference_agrees(tmp_path, save_tiny(tmp_path, family, tokenizer=False))


def test_long_texts_are_attended_in_pieces_and_only_where_it_counts(tmp_path, monkeypatch):
    sizes, attend = [], reference.attend
    monkeypatch.setattr(reference, "_MOST_SCORES", 4 * 16 * 40)
    monkeypatch.setattr(reference, "attend", lambda q, k, *rest: sizes.append((len(q), len(k))) or attend(q, k, *rest))
    assert_reference_agrees(tmp_path, save_tiny(tmp_path, "mistral", tokenizer=False))
    assert sizes == [(16, 16), (16, 32), (8, 40), (5, 40)]


@pytest.mark.parametrize("mixed", [{}, {"apart": ["k_proj", "up_proj"]}, {"skip": ["v_proj", "gate_proj"]}])
def test_the_reference_follows_act_order_and_mixed_formats(tmp_path, mixed):
    assert_reference_agrees(tmp_path, save_packed(tmp_path, "gptq", act_order=True, **mixed))
