import shutil
from unittest import mock

import huggingface_hub
import pytest
import torch

from fuselane.checkpoint import Checkpoint, stored
from fuselane.checkpoint.layout import EMBEDDING, HEAD
from fuselane.errors import (
    ArgumentError,
    ArgumentTypeError,
    CheckpointError,
    NotFoundError,
    OutOfMemoryError,
    UnsupportedError,
)
from tests.model.forward import load, logits, random_rows, reference_logits
from tests.tiny import END_OF_TURN, EOS

ROWS = random_rows(9)
UP = "model.layers.1.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"


def assert_intact(saved, model=None):
    torch.testing.assert_close(logits(model or load(saved.path), ROWS), reference_logits(saved.reference, ROWS))


def test_shards_load_like_one_file(saved):
    assert len(saved.shard()) > 2
    assert_intact(saved)


def test_files_saved_on_windows_load(saved):
    saved.shard()
    for file in [*saved.path.glob("*.json"), saved.path / "chat_template.jinja"]:
        file.write_text(file.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert_intact(saved)
    assert Checkpoint.open(saved.path).tokenizer.encode_chat([{"role": "a", "content": ""}])[:2] == [256, ord("a")]


def test_old_rope_tables_are_passed_over(saved):
    saved.store({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert_intact(saved)


def test_the_model_outlives_its_files(saved):
    model, file = load(saved.path), saved.path / "model.safetensors"
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert_intact(saved, model)


def test_dtype_comes_from_the_config_or_else_the_tensors(saved):
    saved.store({name: tensor.half() for name, tensor in saved.tensors().items()})
    saved.edit(without=["dtype"])
    assert Checkpoint.open(saved.path).dtype == torch.float16
    saved.edit(torch_dtype="bfloat16")
    assert Checkpoint.open(saved.path).dtype == torch.bfloat16


def test_end_tokens_come_from_every_file(saved):
    saved.edit(eos_token_id=7)
    saved.edit("generation_config.json", eos_token_id=[8, END_OF_TURN])
    assert Checkpoint.open(saved.path).end_tokens == {7, 8, END_OF_TURN, EOS}


@pytest.mark.parametrize("stored", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_head_shares_the_embedding(saved, stored):
    embedding = saved.tensors()[EMBEDDING]
    saved.edit(tie_word_embeddings=True)
    saved.store({name: embedding.clone() if name in stored else None for name in (EMBEDDING, HEAD)})
    model = load(saved.path)
    assert model.head.weight is model.embedding
    assert torch.equal(model.embedding, embedding)


def test_a_tied_head_that_differs_is_used_with_a_warning(saved):
    saved.edit(tie_word_embeddings=True)
    with pytest.warns(UserWarning, match=HEAD):
        assert_intact(saved)


def test_an_untied_head_may_equal_the_embedding(saved):
    saved.store({HEAD: saved.tensors()[EMBEDDING]})
    model = load(saved.path)
    assert torch.equal(model.head.weight, model.embedding)


@pytest.mark.parametrize(
    ("tensors", "fields", "error", "message"),
    [
        ({HEAD: None}, {}, CheckpointError, f"lacks {HEAD}"),
        ({UP: None}, {}, CheckpointError, f"lacks {UP}"),
        ({UP: torch.ones(64, 96)}, {}, CheckpointError, r"up_proj.*\(64, 96\).*\(96, 64\)"),
        ({UP: torch.ones(96, 64, dtype=torch.int8)}, {}, UnsupportedError, "up_proj.*I8"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, {}, CheckpointError, "holds.*q_proj.bias"),
        ({}, {"num_hidden_layers": 1}, CheckpointError, r"holds model\.layers\.1"),
        ({}, {"num_hidden_layers": 3}, CheckpointError, r"lacks model\.layers\.2"),
        ({}, {"vocab_size": 1 << 24, "hidden_size": 1 << 17, "head_dim": 16}, OutOfMemoryError, "need 17,59.*int4"),
    ],
)
def test_tensors_must_agree_with_the_config(saved, tensors, fields, error, message):
    saved.store(tensors)
    saved.edit(**fields)
    with pytest.raises(error, match=message):
        load(saved.path)


@pytest.mark.parametrize("kept", [0, 0.001, 0.9])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json"])
def test_a_cut_file_is_named(saved, name, kept):
    content = (saved.path / name).read_bytes()
    (saved.path / name).write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(CheckpointError, match=name):
        load(saved.path)


def test_a_missing_file_is_named(saved):
    for file in saved.shard()[1], saved.path / "config.json":
        file.unlink()
        with pytest.raises(NotFoundError, match=file.name):
            load(saved.path)


def test_pickles_are_not_read(saved):
    (saved.path / "model.safetensors").rename(saved.path / "pytorch_model.bin")
    with pytest.raises(NotFoundError, match="only safetensors"):
        load(saved.path)


def test_a_tensor_in_two_shards_is_refused(saved):
    first, second, *_ = saved.shard()
    shutil.copy(first, second)
    with pytest.raises(CheckpointError, match="repeats"):
        load(saved.path)


def test_an_index_cannot_leave_its_folder(saved):
    outside = (saved.path / "model.safetensors").rename(saved.path.parent / "model.safetensors")
    (saved.path / INDEX).write_text("{}")
    for name in "../model.safetensors", str(outside), "pytorch_model.bin", 3:
        saved.edit(INDEX, weight_map={UP: name})
        with pytest.raises(CheckpointError, match=INDEX):
            load(saved.path)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("int3", torch.float32, "cpu", 8), ArgumentError, "'int4'.*'int3'"),
        ((None, torch.int8, "cpu", 8), ArgumentTypeError, "dtype"),
        ((None, torch.float32, "cpu", 513), ArgumentError, "max_context.*512.*513"),
    ],
)
def test_bad_options_are_refused(saved, arguments, error, message):
    with pytest.raises(error, match=message):
        Checkpoint.open(saved.path).load(*arguments)


@pytest.fixture
def hub(monkeypatch, saved):
    """A stand-in hub with one model, which lists the requests that it gets."""
    requests = []

    def snapshot_download(name, allow_patterns, **_):
        requests.append(name)
        assert not any(pattern.endswith((".safetensors", ".bin", ".py", "*")) for pattern in allow_patterns)
        if name != "maker/tiny":
            raise OSError("404 Client Error.\nRepository Not Found")
        return str(saved.path)

    def hf_hub_download(name, file, revision):
        requests.append((file, revision))
        return str(saved.path / file)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    return requests


def test_hub_weights_come_at_load_and_from_the_same_commit(saved, hub):
    shards = saved.shard()
    checkpoint = Checkpoint.open("maker/tiny")
    assert hub == ["maker/tiny"]
    assert_intact(saved, checkpoint.load(None, torch.float32, "cpu", 16))
    assert hub[1:] == [(shard.name, saved.path.name) for shard in shards]


def test_an_endless_timeout_is_one_that_a_socket_can_wait_for(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    Checkpoint.open("maker/tiny")
    assert 3600 < huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT < 2**31 / 1000


def test_an_unknown_name_is_not_found(hub):
    with pytest.raises(NotFoundError, match=r"'maker/other' is not a folder.*Repository Not Found"):
        Checkpoint.open("maker/other")


def test_a_wrong_path_is_never_sent_to_the_hub(saved, hub):
    for path in saved.path / "absent", str(saved.path / "absent"), "./absent", str(saved.path / "config.json"):
        with pytest.raises(NotFoundError, match="folder"):
            Checkpoint.open(path)
    assert hub == []


@pytest.mark.parametrize(("most_mapped", "opened"), [(1 << 28, 2), (200_000, 3)])
def test_a_file_is_opened_by_the_bytes_read_and_not_for_each_tensor(saved, monkeypatch, most_mapped, opened):
    monkeypatch.setattr(stored, "_MOST_MAPPED", most_mapped)
    monkeypatch.setattr(stored, "safe_open", spy := mock.Mock(side_effect=stored.safe_open))
    assert_intact(saved, load(saved.path))
    assert spy.call_count == opened
