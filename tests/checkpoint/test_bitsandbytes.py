"""NF4 and FP4, stored and made while loading, against bitsandbytes itself."""

import json

import pytest
import torch
import transformers

from fuselane import LLM
from fuselane.checkpoint import Checkpoint
from fuselane.checkpoint.packed import Bitsandbytes
from fuselane.checkpoint.part import Part
from fuselane.errors import CheckpointError, UnsupportedError
from fuselane.kernels.codebooks import CODEBOOKS, levels
from fuselane.model.codebook import quantize_nf4
from fuselane.model.linear import Linear, Unfused
from tests.checkpoint.conftest import UP, Saved, assert_holds, loaded_as_reference
from tests.makers import bitsandbytes_tensors, save_bitsandbytes
from tests.model.forward import load, tensors
from tests.tiny import save_tiny

bnb = pytest.importorskip("bitsandbytes.functional")
STATE = f"{UP}.weight.quant_state.bitsandbytes__nf4"


def stored(folder, **options):
    return Saved(folder, save_bitsandbytes(folder, **options))


@pytest.fixture
def bf16_by_default():
    torch.set_default_dtype(torch.bfloat16)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", CODEBOOKS)
def test_the_tables_are_the_makers(name):
    assert torch.equal(levels(name, torch.device("cpu")), bnb.get_4bit_type(name, "cpu"))


@pytest.mark.parametrize("storage", [torch.uint8, torch.int8, torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", CODEBOOKS)
def test_every_storage_variant_gives_the_makers_weights(request, name, nested, storage):
    options = {"quant_type": name, "compress_statistics": nested, "quant_storage": storage}
    parts, expected = bitsandbytes_tensors(torch.randn(128, 256), **options)
    request.getfixturevalue("bf16_by_default")
    weight, _ = Bitsandbytes({}).read("module", parts, Part.whole(128, 256), torch.bfloat16, torch.device("cpu"))
    assert (weight.format, weight.group_size, weight.groups.dtype) == (name, 64, torch.float32)
    assert torch.equal(weight.dequantize(), expected)
    assert torch.equal(weight.packed_groups().view(torch.float32), weight.groups[..., 0])


@pytest.mark.parametrize(
    ("options", "held"),
    [
        ({"blocksize": 32, "quant_type": "fp4"}, (32, 32)),
        ({"blocksize": 64, "compress_statistics": True, "quant_storage": torch.bfloat16}, (64, 32)),
        ({"blocksize": 128, "compress_statistics": True, "quant_type": "fp4"}, (128, 32)),
        ({"blocksize": 4096, "quant_storage": torch.float32}, (128, 32)),
    ],
)
def test_blocks_of_any_size_run_on_from_row_to_row(tmp_path, options, held):
    saved = stored(tmp_path, options=options, hidden_size=128, attention_bias=True, mlp_bias=True)
    model = loaded_as_reference(saved)
    assert_holds(model, saved.reference)
    assert (model.layers[0].gate_up.weight.group_size, model.layers[0].down.weight.group_size) == held
    assert Checkpoint.open(tmp_path).weight_bytes(None, torch.float32) == sum(x.nbytes for x in tensors(model))


def test_each_module_keeps_the_format_of_its_tensors(tmp_path):
    own = {"layers.1.mlp": None, "2.self_attn.k_proj": None, "3.mlp.up": {"quant_type": "fp4"}}
    layers = loaded_as_reference(stored(tmp_path, own=own, num_hidden_layers=11)).layers
    assert (type(layers[1].down.weight), layers[10].down.weight.format) == (torch.Tensor, "nf4")
    assert (type(layers[1].qkv), type(layers[2].qkv), type(layers[3].gate_up)) == (Linear, Unfused, Unfused)


@pytest.mark.parametrize(("name", "storage"), [("nf4", "uint8"), ("fp4", "bfloat16")])
def test_what_transformers_saves_is_read(tmp_path, name, storage):
    pytest.importorskip("accelerate")
    reference = save_tiny(tmp_path / "float", tokenizer=False)
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=name,
        bnb_4bit_quant_storage=storage,
        bnb_4bit_use_double_quant=name == "nf4",
        llm_int8_skip_modules=["lm_head", "model.layers.1.mlp.down_proj"],
    )
    made = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "float", quantization_config=settings, device_map={"": "cpu"}
    )
    made.save_pretrained(tmp_path / "made")
    for module_name, module in made.named_modules():
        if state := getattr(module, "quant_state", None):
            reference.get_submodule(module_name).weight.data = bnb.dequantize_4bit(module.weight.data, state)
    model = loaded_as_reference(Saved(tmp_path / "made", reference))
    assert (model.layers[0].down.weight.format, type(model.layers[1].down.weight)) == (name, torch.Tensor)
    assert Checkpoint.open(tmp_path / "made").format(None) == name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_nf4_gives_the_makers_codes_and_scales(dtype):
    matrix = (torch.randn(1000, 288) * torch.randn(1000, 1).exp()).to(dtype)
    matrix[:2], matrix[2:4] = 0, 1e-7
    table = bnb.get_4bit_type("nf4", "cpu")
    matrix[4, :16] = torch.cat([(table[1:] + table[:-1]) / 2, table[-1:]]) * 1024  # on every border
    pairs, state = bnb.quantize_4bit(matrix, blocksize=64, quant_type="nf4")
    weight = quantize_nf4(matrix)
    assert torch.equal(weight.codes(), torch.cat([pairs >> 4, pairs & 15], 1).view(matrix.shape))
    assert torch.equal(weight.groups[..., 0].T.flatten(), state.absmax.repeat_interleave(2))


@pytest.mark.parametrize("hidden", [64, 96])
def test_weights_nf4_is_the_model_that_the_maker_would_store(tmp_path, hidden):
    save_tiny(tmp_path / "float", tokenizer=False, hidden_size=hidden)
    assert_holds(load(tmp_path / "float", "nf4"), save_bitsandbytes(tmp_path / "made", hidden_size=hidden))


def test_rows_that_no_group_divides_are_refused_before_loading(tmp_path):
    save_tiny(tmp_path / "float", tokenizer=False, intermediate_size=104)
    save_bitsandbytes(tmp_path / "made", intermediate_size=104)
    for folder, weights in ("float", "nf4"), ("made", None):
        with pytest.raises(UnsupportedError, match="multiples of 32, and this model has rows of 104"):
            Checkpoint.open(tmp_path / folder).weight_bytes(weights, torch.float32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"shape": [64, 96]}, CheckpointError, r"is \(64, 96\), but config.json implies \(96, 64\)"),
        ({"blocksize": 16}, UnsupportedError, "blocks of 16"),
        ({"blocksize": 128}, CheckpointError, r"absmax.*implies \(48,\)"),
        ({"blocksize": "64"}, CheckpointError, "damaged: its block sizes"),
        ({"quant_type": "fp4"}, CheckpointError, "damaged: its quant_type is 'fp4'"),
        ({"nested_offset": None}, CheckpointError, "damaged: it lacks 'nested_offset'"),
        ({"nested_dtype": "bfloat16"}, UnsupportedError, "nested_dtype 'bfloat16'"),
    ],
)
def test_a_state_that_cannot_be_followed_is_named(tmp_path, change, error, message):
    saved = stored(tmp_path, options={"compress_statistics": True})
    state = json.loads(bytes(saved.tensors()[STATE].tolist())) | change
    text = json.dumps({name: value for name, value in state.items() if value is not None})
    saved.store({STATE: torch.tensor(list(text.encode()), dtype=torch.uint8)})
    with pytest.raises(error, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({STATE: None}, CheckpointError, "up_proj must have one of"),
        ({STATE: torch.full((9,), 255, dtype=torch.uint8)}, CheckpointError, "is damaged"),
        ({f"{UP}.weight.absmax": None}, CheckpointError, "lacks.*absmax"),
        ({f"{UP}.weight.absmax": torch.full((96,), torch.nan)}, CheckpointError, "scales of.*not finite"),
        ({f"{UP}.weight.nested_absmax": torch.ones(1)}, CheckpointError, "nested_absmax, for which"),
        ({f"{UP}.weight.quant_map": torch.linspace(-1, 1, 16)}, UnsupportedError, "not the table of nf4"),
        ({f"{UP}.weight": torch.ones(3072, 1)}, CheckpointError, r"implies \(768, 1\)"),  # cast, and not reinterpreted
        ({"lm_head.weight.absmax": torch.ones(1)}, UnsupportedError, "lm_head is quantized"),
    ],
)
def test_tensors_that_contradict_the_state_are_named(tmp_path, change, error, message):
    stored(tmp_path).store(change)
    with pytest.raises(error, match=message):
        LLM(tmp_path, device="cpu")
