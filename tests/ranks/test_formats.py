"""Two and four ranks give one process's logits and tokens, whatever the format of the weights."""

import json
from collections import defaultdict
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fuselane import LLM
from fuselane.checkpoint import Checkpoint
from fuselane.checkpoint.stored import Contents
from fuselane.errors import UnsupportedError
from fuselane.model.shard import Shard
from fuselane.quantize import calibrate
from tests.makers import fp8_group, save_bitsandbytes, save_compressed
from tests.model.forward import TEXTS, distance, tensors
from tests.packed import save_packed
from tests.ranks import jobs
from tests.ranks.launch import results
from tests.tiny import save_tiny

# Four ranks share each KV head by twos, cut the heads inside a group of 128, and get unequal parts of the MLP.
SIZES = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 640}
BIASED = {"attention_bias": True, "mlp_bias": True}
STORED = {
    "float": partial(save_tiny, **BIASED),
    "qwen3": partial(save_tiny, family="qwen3"),
    "gptq": partial(save_packed, method="gptq", size=128, **BIASED),
    "awq": partial(save_packed, method="awq", size=64),
    "whole-rows": partial(save_packed, method="compressed-tensors", size=-1),
    "act-order": partial(save_packed, method="gptq", act_order=True, apart=["k_proj"], **BIASED),
    "partly": partial(save_packed, method="compressed-tensors", act_order=True, skip=["v_proj", "up_proj", "0.mlp"]),
}
if find_spec("bitsandbytes"):
    STORED["nf4"] = partial(save_bitsandbytes, options={"compress_statistics": True, "blocksize": 128})
    STORED["fp4"] = partial(save_bitsandbytes, options={"quant_type": "fp4", "quant_storage": torch.bfloat16})
if find_spec("compressed_tensors"):
    BLOCKS = fp8_group(strategy="block", block_structure=[128, 128])
    STORED["fp8"] = lambda folder, **sizes: save_compressed(folder, fp8_group(), **sizes)
    STORED["fp8-blocks"] = lambda folder, **sizes: save_compressed(folder, BLOCKS, **sizes)
OPTIONS = {f"to-{name}": {"weights": name} for name in ("int4", "nf4", "fp8")}
OPTIONS |= {f"fp8-{name}": {name: "fp8"} for name in ("kv_cache", "attention")}
# These round what depends on sums, whose order can tip a value over a border. That is little beside the rounding.
ROUNDS_SUMS = "to-int4", "fp8-kv_cache", "fp8-attention"
RANDOM = {"random": None, "random-int4": "int4"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {name: tmp_path_factory.mktemp(name) for name in STORED}
    with torch.random.fork_rng(devices=[]):
        for name, save in STORED.items():
            save(made[name], **SIZES)
    return made


@pytest.fixture(scope="module")
def cases(folders, tmp_path_factory):
    plain, scratch = folders["float"], tmp_path_factory.mktemp("scales")
    (scratch / "text").write_text(" ".join(TEXTS * 4))
    calibrate(plain, scratch / "scales.json", text=scratch / "text", tokens=256, device="cpu")
    made = {name: partial(LLM, folder) for name, folder in folders.items()}
    for name, options in OPTIONS.items():
        made[name] = partial(LLM, plain, **options, scales=None if "weights" in options else scratch / "scales.json")
    return made | {name: partial(LLM.random, plain, weights=weights) for name, weights in RANDOM.items()}


@pytest.fixture(scope="module")
def alone(cases):
    return jobs.survey(cases)


@pytest.fixture(scope="module", params=[2, 4])
def together(request, cases):
    return results(request.param, jobs.survey, cases)


def test_ranks_equal_one_process(alone, together, subtests):
    for name, expected in alone.items():
        with subtests.test(name):
            found = [rank[name] for rank in together]
            assert sum(each["mlp_size"] for each in found) == expected["mlp_size"]
            for each in found:
                assert (each["tokens"], each["contiguous"]) == (expected["tokens"], True)
                if name in ROUNDS_SUMS:
                    cost = distance([expected["logits"]], [alone["float"]["logits"]])
                    assert distance([each["logits"]], [expected["logits"]]) < cost / 50
                else:
                    torch.testing.assert_close(each["logits"], expected["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", sorted(STORED.keys() & {"float", "gptq", "awq", "whole-rows", "nf4", "fp8-blocks"}))
def test_a_rank_reads_only_its_part_and_plans_for_it(folders, monkeypatch, name):
    checkpoint, shard = Checkpoint.open(folders[name]), Shard(1, 2)
    mapped, read, fetch = {}, defaultdict(set), Contents.__getitem__

    def watched(self, name):
        tensor = fetch(self, name)
        mapped[tensor.untyped_storage().data_ptr()] = name, tensor
        return tensor

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            if not operator.is_view and isinstance(x := arguments[0], torch.Tensor):
                read[mapped.get(x.untyped_storage().data_ptr(), [None])[0]].add((x.data_ptr(), x.nbytes))
            return operator(*arguments, **options or {})

    monkeypatch.setattr(Contents, "__getitem__", watched)
    with Reads():
        model = checkpoint.load(None, torch.float32, "cpu", 16, shard)
    codes = {name: x.nbytes for name, x in mapped.values() if name.endswith(("proj.weight", "qweight", "_packed"))}
    assert len(codes) == 14
    for name, size in codes.items():
        assert 0 < sum(nbytes for _, nbytes in read[name]) <= size / 2, name
    assert checkpoint.weight_bytes(None, torch.float32, shard) == sum(x.nbytes for x in tensors(model))


@pytest.mark.parametrize("preset", ["llama-2-7b", "llama-2-13b", "llama-3-70b"])
def test_eight_ranks_hold_all_of_a_real_model_in_whole_groups(preset):
    config = Checkpoint.random(preset).config
    for part, size in (Shard.mlp, config.mlp_size), (Shard.queries, config.hidden_size):
        spans = [part(Shard(rank, 8), config) for rank in range(8)]
        assert [0, *(span.stop for span in spans)] == [*(span.start for span in spans), size]
        widths = {span.stop - span.start for span in spans}
        assert max(widths) - min(widths) <= 128
        assert not any(width % 128 for width in widths)


@pytest.mark.parametrize(("heads", "kv_heads", "count", "possible"), [(4, 2, 3, "1, 2, 4"), (12, 3, 4, "1, 3, 6, 12")])
def test_an_impossible_split_is_refused_by_name(tiny, heads, kv_heads, count, possible):
    fields = json.loads((tiny / "config.json").read_text())
    checkpoint = Checkpoint.random(fields | {"num_attention_heads": heads, "num_key_value_heads": kv_heads})
    with pytest.raises(UnsupportedError, match=f"{count} ranks .*num_key_value_heads {kv_heads} .* are {possible}$"):
        checkpoint.weight_bytes(None, torch.float32, Shard(0, count))


def test_a_cut_that_no_group_size_fits_is_refused(tmp_path):
    save_packed(tmp_path, "gptq", head_dim=24)
    with pytest.raises(UnsupportedError, match="at input 48, inside a group of 32"):
        Checkpoint.open(tmp_path).weight_bytes(None, torch.float32, Shard(1, 2))
