import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fuselane import LLM
from fuselane.checkpoint import Checkpoint
from fuselane.checkpoint.packed import Awq, CompressedTensors, Gptq
from fuselane.checkpoint.part import Part
from fuselane.errors import ArgumentError, CheckpointError, UnsupportedError
from fuselane.kernels.weights import Int4Weight
from fuselane.model.linear import Linear, Unfused
from tests.checkpoint.conftest import UP, Saved, loaded_as_reference
from tests.model.forward import distance, load, logits, on_cpu, random_rows, reference_logits, tensors
from tests.packed import METHODS, save_packed, settings_of, tensors_of, words

BIASED = {"attention_bias": True, "mlp_bias": True}
MAKERS = Path(__file__).parents[3] / "shared" / "checkpoints"


def packed(folder, method, **options):
    return Saved(folder, save_packed(folder, method, **options))


def matrix(scheme, inputs, dtype=torch.float32, **stored):
    outputs = stored["scales"].shape[1] if "scales" in stored else len(stored["weight_scale"])
    weight, order = scheme.read("module", stored, Part.whole(outputs, inputs), dtype, torch.device("cpu"))
    return weight.dequantize() if order is None else weight.dequantize()[:, order.argsort()]


def filled(rows, columns, word):
    return torch.full((rows, columns), word).int()


@pytest.mark.parametrize(("size", "held"), [(32, 32), (64, 64), (96, 32), (256, 128), (-1, 128)])
@pytest.mark.parametrize("method", METHODS)
def test_any_group_size_is_held_exactly(tmp_path, method, size, held):
    model = loaded_as_reference(packed(tmp_path, method, size=size, intermediate_size=352, symmetric=size == 64))
    assert model.layers[0].gate_up.weight.group_size == model.layers[0].down.weight.group_size == held
    assert Checkpoint.open(tmp_path).weight_bytes(None, torch.float32) == sum(x.nbytes for x in tensors(model))


@pytest.mark.parametrize(
    ("method", "size", "act_order"), [("gptq", 16, True), ("awq", 16, False), ("compressed-tensors", 24, False)]
)
def test_groups_that_do_not_fill_words_are_held_in_floats(tmp_path, method, size, act_order):
    model = loaded_as_reference(packed(tmp_path, method, size=size, act_order=act_order))
    assert isinstance(model.layers[0].down.weight, torch.Tensor)
    held = sum(x.nbytes for x in tensors(model) if x.is_floating_point())
    assert Checkpoint.open(tmp_path).weight_bytes(None, torch.float32) == pytest.approx(held, rel=0.01 * act_order)


@pytest.mark.parametrize("method", ["gptq", "compressed-tensors"])
def test_act_order_stays_fused_and_costs_down_nothing(tmp_path, method):
    layer = loaded_as_reference(packed(tmp_path, method, act_order=True, intermediate_size=104, **BIASED)).layers[0]
    assert [x.order is None for x in (layer.qkv, layer.output, layer.gate_up, layer.down)] == [False] * 3 + [True]


def test_unlike_orders_are_not_fused(tmp_path):
    layer = loaded_as_reference(packed(tmp_path, "gptq", act_order=True, apart=["q_proj", "up"], **BIASED)).layers[0]
    assert (type(layer.qkv), type(layer.qkv.rest), type(layer.gate_up)) == (Unfused, Linear, Unfused)


@pytest.mark.parametrize("method", ["gptq", "awq", "compressed-tensors"])
def test_each_module_keeps_the_format_of_its_tensors(tmp_path, method):
    skip = ["layers.1.mlp", "2.self_attn.k_proj", "3.mlp.gate", "3.mlp.up", "4.mlp.up"]
    saved = packed(tmp_path, method, skip=skip, act_order=method != "awq", num_hidden_layers=11)
    layers = loaded_as_reference(saved).layers
    assert (type(layers[1].down.weight), type(layers[10].down.weight)) == (torch.Tensor, Int4Weight)
    assert (type(layers[1].qkv), type(layers[2].qkv)) == (Linear, Unfused)


@pytest.mark.parametrize(("method", "word"), [("gptq", 0x77777777), ("gptq_v2", 0x88888888)])
def test_gptq_zero_points_by_version(method, word):
    stored = {"qweight": filled(4, 8, 0x88888888), "qzeros": filled(1, 1, word), "scales": torch.ones(1, 8)}
    assert not matrix(Gptq(settings_of(method, symmetric=True)), 32, **stored).any()
    other = "gptq_v2" if method == "gptq" else "gptq"
    with pytest.raises(CheckpointError, match=f"mislabelled.*checkpoint_format '{method}'"):
        matrix(Gptq(settings_of(other, symmetric=True)), 32, **stored)


@pytest.mark.parametrize(("writer", "word"), [("other:1", 0x4444444F), ("gptqmodel:7.6.0", 0x55555550 - 0x11111111)])
def test_a_zero_point_of_0_survives_version_1(writer, word):
    scheme = Gptq(settings_of("gptq") | {"meta": {"quantizer": [writer]}})
    weight = matrix(scheme, 32, qweight=filled(4, 8, 0x33333333), qzeros=filled(1, 1, word), scales=torch.ones(1, 8))
    assert weight[:, 0].tolist() == [3] + [-2] * 7


def test_g_idx_is_obeyed_whatever_the_config_says():
    stored = {"qweight": filled(8, 8, 0x11111111), "qzeros": filled(2, 1, 0), "scales": torch.tensor([[1.0], [10]])}
    stored["scales"], scheme = stored["scales"].repeat(1, 8), Gptq(settings_of("gptq_v2", act_order=False))
    assert matrix(scheme, 64, **stored, g_idx=torch.arange(64) % 2)[0].tolist() == [1, 10] * 32
    for broken in torch.arange(64) % 3, torch.zeros(64), torch.full((64,), -1):
        with pytest.raises(CheckpointError, match=r"g_idx of module.*groups of 32"):
            matrix(scheme, 64, **stored, g_idx=broken)


def test_awq_interleaves_codes_and_zero_points():
    scheme, scales = Awq(settings_of("awq")), torch.ones(1, 8)
    codes = matrix(scheme, 32, qweight=filled(32, 1, 0x75316420), qzeros=filled(1, 1, 0), scales=scales)
    zeros = matrix(scheme, 32, qweight=filled(32, 1, 0), qzeros=filled(1, 1, 0x75316420), scales=scales)
    assert codes[:, 5].tolist() == (-zeros[:, 5]).tolist() == list(range(8))


@pytest.mark.parametrize("outputs", [16, 20])
def test_compressed_tensors_agrees_with_its_makers_packing(outputs):
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")
    values, zeros = (torch.randint(-8, 8, (outputs, width), dtype=torch.int8) for width in (256, 2))
    scales = torch.rand(outputs, 2)
    stored = {"weight_packed": helpers.pack_to_int32(values, 4), "weight_scale": scales}
    stored["weight_zero_point"] = helpers.pack_to_int32(zeros, 4, packed_dim=0)
    expected = (values - zeros.repeat_interleave(128, 1)) * scales.repeat_interleave(128, 1)
    assert torch.equal(matrix(CompressedTensors(settings_of("compressed-tensors", 128)), 256, **stored), expected)


def test_scales_take_the_activations_dtype_by_value():
    codes, zeros, scales = torch.full((8, 32), 9), torch.full((8, 1), 8), torch.rand(8, 1).half()
    scheme, stored = Awq(settings_of("awq")), tensors_of("awq", codes, scales, zeros, None, False, False)
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        assert torch.equal(matrix(scheme, 32, dtype, **stored), scales.to(dtype).expand(8, 32))
    with pytest.raises(CheckpointError, match=r"scales of module are not finite in torch\.float16"):
        matrix(scheme, 32, torch.float16, **stored | {"scales": torch.full((1, 8), 1e6)})


@pytest.mark.parametrize("method", ["gptq", "compressed-tensors"])
def test_a_module_may_have_settings_of_its_own(tmp_path, method):
    saved = packed(tmp_path, method, size=64)
    codes, scales, g_idx = torch.randint(16, (96, 64)), torch.rand(96, 2) / 50, torch.arange(64) // 32
    saved.reference.get_submodule(UP).weight.data = (codes - 8) * scales[:, g_idx]
    own = tensors_of(method, codes, scales, torch.full((96, 2), 8), g_idx, True, False)
    saved.store({f"{UP}.weight_zero_point": None} | {f"{UP}.{name}": x.contiguous() for name, x in own.items()})
    settings = settings_of(method, 64)
    if method == "gptq":
        settings["dynamic"] = {"-:.*lm_head": {}, r"+:.*\.1\..*up_proj": {"group_size": 32, "sym": True}}
    else:
        group = settings_of(method, 32, symmetric=True)["config_groups"]["group_0"]
        settings["config_groups"]["group_1"] = group | {"targets": [r"re:.*\.1\..*up_proj"]}
    saved.edit(quantization_config=settings)
    assert isinstance(loaded_as_reference(saved).layers[1].gate_up, Unfused)


@pytest.mark.parametrize(
    ("method", "file", "settings"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False, "sym": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}),
    ],
)
def test_older_checkpoints_have_a_file_of_settings_and_idle_biases(tmp_path, method, file, settings):
    saved = packed(tmp_path, method)
    saved.edit(without=["quantization_config"])
    (tmp_path / file).write_text(json.dumps(settings))
    saved.store({f"{UP}.bias": torch.zeros(96)})
    loaded_as_reference(saved)
    saved.store({f"{UP}.bias": torch.ones(96)})
    with pytest.raises(CheckpointError, match=r"up_proj\.bias, for which config\.json has no place"):
        load(tmp_path)


def compressed(weights=None, **group):
    settings = settings_of("compressed-tensors")
    settings["config_groups"]["group_0"]["weights"] |= weights or {}
    settings["config_groups"]["group_0"] |= group
    return settings


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "af4"}, "bnb_4bit_quant_type 'af4'"),
        ({"load_in_8bit": True}, "load_in_8bit"),
        ({"quant_method": "fbgemm_fp8"}, "fbgemm_fp8"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "fp8", "scale_fmt": "ue8m0"}, "scale_fmt 'ue8m0'"),
        ({"quant_method": "fp8", "kv_cache_scheme": "static"}, "kv_cache_scheme"),
        (settings_of("gptq") | {"bits": 3}, "bits 3"),
        (settings_of("gptq") | {"dynamic": {".*mlp": {"bits": 8}}}, "bits 8"),
        (settings_of("gptq", 0), "group_size 0"),
        (settings_of("gptq") | {"checkpoint_format": "marlin"}, "marlin"),
        (settings_of("gptq") | {"rotation": "hadamard"}, "rotation"),
        (settings_of("awq") | {"version": "GEMV"}, "version 'gemv'"),
        (compressed() | {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        (compressed() | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (compressed({"num_bits": 8}), "num_bits 8"),
        (compressed({"type": "float"}), "type 'float'"),
        (compressed({"strategy": "block"}), "strategy 'block'"),
        (compressed(input_activations={"num_bits": 8}), "input_activations"),
    ],
)
def test_other_variants_are_refused_by_name(saved, settings, named):
    saved.edit(quantization_config=settings)
    with pytest.raises(UnsupportedError, match=named):
        Checkpoint.open(saved.path)


@pytest.mark.parametrize(
    ("method", "change", "error", "message"),
    [
        ("compressed-tensors", {f"{UP}.weight_zero_point": None}, CheckpointError, "lacks.*weight_zero_point"),
        ("compressed-tensors", {f"{UP}.weight_g_idx": None}, CheckpointError, "lacks.*weight_g_idx"),
        ("gptq", {f"{UP}.g_idx": None}, CheckpointError, "lacks.*g_idx"),
        ("gptq", {f"{UP}.scales": torch.ones(1, 96)}, CheckpointError, r"scales.*implies \(2, 96\)"),
        ("gptq", {f"{UP}.weight": torch.ones(96, 64)}, CheckpointError, "no place"),
        ("gptq", {"lm_head.qweight": words(torch.ones(8, 8))}, UnsupportedError, "lm_head is quantized"),
    ],
)
def test_tensors_that_contradict_the_settings_are_named(tmp_path, method, change, error, message):
    packed(tmp_path, method, act_order=True).store(change)
    with pytest.raises(error, match=message):
        load(tmp_path)


def test_a_quantized_model_is_not_quantized_again(tmp_path):
    packed(tmp_path, "awq")
    with pytest.raises(ArgumentError, match="already quantized"):
        LLM(tmp_path, weights="int4", device="cpu")


@pytest.mark.skipif(not MAKERS.is_dir(), reason="needs the makers' checkpoints in ../shared")
@pytest.mark.parametrize(
    ("name", "allowed"),
    # The last ran in bf16.
    [("bnb_nf4_dq", 1e-5), ("ct_w4a16_gptq", 1e-5), ("awq_gemm_autoawq", 1e-5), ("gptq_sym_g128", 0.02)],
)
def test_the_makers_own_checkpoints_give_their_logits(name, allowed):
    reference = load_file(MAKERS / name / "reference_logits.st")
    actual = torch.stack(LLM(MAKERS / name, device="cpu").logits(reference["input_ids"]))
    assert (actual - reference["logits"]).norm() < allowed * reference["logits"].norm()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("method", "dtype", "options"),
    [
        ("gptq", "bfloat16", {"size": 128, "act_order": True}),
        ("gptq_v2", "bfloat16", {"size": 64, "act_order": True, "apart": ["q_proj"], "skip": ["1.mlp.up"]}),
        ("awq", "float16", {"size": 32}),
        ("compressed-tensors", "bfloat16", {"size": -1, "symmetric": True}),
    ],
)
def test_stored_formats_run_on_the_kernels(tmp_path, method, dtype, options):
    """Against the float model, and allowing twice the error of PyTorch's path in the same dtype."""
    reference = save_packed(tmp_path, method, hidden_size=256, intermediate_size=384, head_dim=64, **options)
    llm, rows = LLM(tmp_path, dtype=dtype, device="cuda", cache_tokens=2048), random_rows(5, 150, 33)
    exact = reference_logits(reference, rows)
    actual, plain = logits(llm.model, rows, 2), logits(on_cpu(llm.model, llm.dtype), rows)
    assert distance(actual, exact) <= 2 * distance(plain, exact) < 0.1
    for row, completion in zip(rows, llm.generate(rows, max_new_tokens=6, ignore_eos=True), strict=True):
        [scores] = reference_logits(reference, [row + completion.token_ids[:-1]])
        scores = scores[len(row) - 1 :]
        shortfall = scores.amax(1) - scores[range(6), completion.token_ids]
        assert shortfall.max() < 12 * distance(plain, exact)  # each token from a graph is the best, or all but tied
