"""Measuring and converting the attention of any PyTorch model."""

import json
import math

import pytest
import torch
from torch.testing import assert_close

from fuselane import FuselaneError
from fuselane.nn import ModuleFusedSDPA
from fuselane.quantize import convert, measure
from tests.fp8 import AMD, ENCODINGS, LARGEST, NVIDIA, attend_in_fp8, rounded


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(3, 3))
        self.first, self.rest = ModuleFusedSDPA(), torch.nn.ModuleList([ModuleFusedSDPA()])

    def forward(self, *arguments, **options):
        return self.first(*arguments, **options), self.rest[0](*arguments, **options)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Model()


@pytest.fixture
def qkv():
    return [size * torch.randn(2, heads, 12, 8) for heads, size in [(4, 2), (2, 0.5), (2, 30)]]


def calibrated(model, *arguments, config=None, **options):
    with measure(model, config=config) as calibration:
        model(*arguments, **options)
    return calibration


def write(name, content):
    with open(name, "w", encoding="utf-8-sig") as file:
        json.dump(content, file)
    return name


def in_fp8(qkv, scales, encoding=NVIDIA):
    real = [rounded(x.transpose(1, 2) / s, encoding) * s for x, s in zip(qkv, scales, strict=True)]
    return attend_in_fp8(*real, encoding)[0].transpose(1, 2).float()


def test_maxima_span_all_calls_and_leave_the_model_as_it_was(model, qkv):
    (q, k, v), bias = qkv, torch.randn(12, 12)
    plain, _ = model(*qkv, bias)
    with measure(model) as calibration:
        model(*(x / 500 for x in qkv))
        assert_close(model(*qkv, bias)[0], plain)
        model(*(x / 500 for x in qkv))
    probabilities = (q @ k.repeat_interleave(2, 1).mT / 8**0.5 + bias).softmax(-1)
    expected = pytest.approx([x.abs().max().item() for x in (q, k, v, probabilities, plain)], rel=1e-4)
    assert calibration.maxima == {"first": expected, "rest.0": expected}
    assert model.first.form is None


@pytest.mark.parametrize("hidden_by", ["lengths", "booleans", "floats", "-1e4"])
def test_padding_is_not_measured(model, qkv, hidden_by):
    real = (torch.arange(12) >= torch.tensor([[0], [5]]))[:, None, None]
    qkv[1][1, :, :5] = qkv[2][1, :, :5] = 1e3
    options = {
        "lengths": {"is_causal": True, "valid_sequence_lengths": torch.tensor([12, 7])},
        "booleans": {"attn_mask": real},
        "floats": {"attn_mask": torch.where(real, 0, torch.finfo().min)},
        "-1e4": {"attn_mask": torch.where(real, 0, -1e4).bfloat16()},
    }[hidden_by]
    maxima = calibrated(model, *qkv, **options).maxima["first"]
    assert [maxima.k, maxima.v] == [x[x < 1e3].abs().max() for x in qkv[1:]]


@pytest.mark.parametrize("encoding", ENCODINGS, ids=["nvidia", "amd"])
def test_one_file_serves_both_encodings(model, qkv, encoding):
    qkv[2][0, 0] = qkv[2][1, 0] = 0  # a head with nothing in it
    calibrated(model, *qkv).save("scales.json")
    convert(model, "scales.json", dtype=encoding).half()
    scales = [2 ** math.ceil(math.log2(4 * x.abs().max() / LARGEST[encoding])) for x in qkv]
    assert_close(model(*qkv)[1], in_fp8(qkv, scales, encoding), atol=1e-3, rtol=0)
    assert model(*(1e3 * x for x in qkv))[0].isfinite().all()
    with pytest.raises(FuselaneError, match="no gradients"):
        model(qkv[0].requires_grad_(), *qkv[1:])


@pytest.mark.parametrize("method", ["MAXABS_ARBITRARY", "unit_scale"])
def test_a_config_is_followed(model, qkv, monkeypatch, method):
    common = {"method": "HOOKS", "observer": "maxabs", "dump_stats_path": "./hqt_output/measure"}
    common |= {"whitelist": {"types": [], "names": []}, "blocklist": {"types": ["Linear"], "names": [r"rest\.\d"]}}
    plain, _ = model(*qkv)
    if method != "unit_scale":
        monkeypatch.setenv("QUANT_CONFIG", write("measure.json", common | {"mode": "measure"}))
        calibrated(model, *qkv).save()
    monkeypatch.setenv("QUANT_CONFIG", write("quantize.json", common | {"mode": "QUANTIZE", "scale_method": method}))
    first, rest = convert(model)(*qkv)
    scales = [1 if method == "unit_scale" else x.abs().max() / 112 for x in qkv]
    assert_close(first, in_fp8(qkv, scales), atol=1e-3, rtol=0)
    assert torch.equal(rest, plain)


def test_what_was_left_out_stays_out(model, qkv):
    calibrated(model, *qkv, config=write("m.json", {"mode": "MEASURE", "allowlist": {"names": ["first"]}})).save()
    convert(model, "stats_fuselane.json", dtype=AMD)
    assert (model.first.form.dtype, model.rest[0].form) == (AMD, None)
    with pytest.raises(FuselaneError, match=r"no maxima for 'rest\.0'.*To calibrate"):
        convert(model, write("q.json", {"mode": "QUANTIZE"}))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"mode": "SHAPE"}, "'SHAPE' for mode"),
        ({"mode": "MEASURE"}, "has the mode MEASURE, and this step needs QUANTIZE"),
        ({"observer": "maxabs_per_channel"}, "for observer"),
        ({"scale_method": "maxabs_hw_opt_weight"}, "for scale_method"),
        ({"fp8_config": "E5M2"}, "for fp8_config"),
        ({"fake_quant": True, "hp_dtype": "bf16"}, "sets fake_quant, hp_dtype"),
        ({"allowlist": {"types": ["Linear"]}}, "Linear in allowlist"),
        ({"allowlist": {"names": ["first", "q_proj"]}, "scale_method": "unit_scale"}, "'q_proj' in allowlist"),
        ({"allowlist": ["first"]}, "for allowlist"),
        ({"blocklist": {"names": ["("]}}, "no regular expression"),
        ({"blocklist": {}, "blacklist": {}}, "both blocklist and"),
        ({"blocklist": {"types": ["ModuleFusedSDPA"]}, "scale_method": "unit_scale"}, "leave no attention"),
        ({"dump_stats_path": "absent"}, r"absent_fuselane\.json' does not exist.*To calibrate"),
        ({"Mode": "DynamicRange", "Nodes": {}}, "not a file of fuselane's maxima.*To calibrate"),
    ],
)
def test_other_settings_are_refused_by_name(model, config, message):
    with pytest.raises(FuselaneError, match=message):
        convert(model, write("config.json", config))


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda model, q, k, v: None, "'first' never ran"),
        (lambda model, q, k, v: model(q[:0], k[:0], v[:0]), "'first' never ran"),
        (lambda model, q, k, v: model.first(q, k, v), r"'rest\.0' never ran"),
        (lambda model, q, k, v: model(q, 0 * k, v), r"0\.0 as the maximum of k in 'first'"),
        (lambda model, q, k, v: (model(q, k, v * torch.nan), model(q, k, v)), "nan as the maximum of v"),
    ],
)
def test_a_calibration_that_saw_nothing_real_is_an_error(model, qkv, run, message):
    with pytest.raises(FuselaneError, match=message), measure(model) as calibration:
        run(model, *qkv)
    with pytest.raises(FuselaneError, match="no maxima yet"):
        calibration.save("scales.json")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda file: file["maxima"]["rest.0"].update(k=0), "0 as the maximum of k"),
        (lambda file: file["maxima"]["rest.0"].update(v="1"), "'1' as the maximum of v"),
        (lambda file: file["maxima"]["rest.0"].pop("q"), "damaged"),
        (lambda file: file["maxima"].pop("rest.0"), "no maxima for"),
        (lambda file: file.update(version=2), "version 2"),
    ],
)
def test_a_damaged_file_changes_nothing(model, qkv, tmp_path, damage, message):
    calibrated(model, *qkv).save("scales.json")
    damage(content := json.loads((tmp_path / "scales.json").read_text()))
    with pytest.raises(FuselaneError, match=f"{message}.*To calibrate"):
        convert(model, write("scales.json", content))
    assert model.first.form is None


def test_scales_are_tied_to_the_weights(model, qkv):
    model.weight.data[0, 0] = 1e-6  # float16 keeps fewer of its bits
    calibration = calibrated(model, *qkv)
    for dtype in torch.bfloat16, torch.float16:
        assert convert(model.to(dtype), calibration).first.form is not None
    with pytest.raises(FuselaneError, match="all its weights on the meta device"):
        calibrated(Model().to("meta"), *qkv)
    with pytest.raises(FuselaneError, match=r"another model.*To calibrate"):
        convert(Model(), calibration)
    with pytest.raises(FuselaneError, match=r"needs scales.*To calibrate"):
        convert(model)
    with pytest.raises(FuselaneError, match=r"holds no fuselane\.nn\.ModuleFusedSDPA"):
        convert(torch.nn.Linear(2, 2), calibration)
