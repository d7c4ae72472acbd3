"""Whole models through the kernels. Each may be twice as far from fp32 as a plain bf16 run of the same weights."""

import pytest
import torch
import transformers

from fuselane.model import int4
from tests.model.forward import (
    SMOLLM,
    TEXTS,
    distance,
    load,
    logits,
    on_cpu,
    open_or_skip,
    random_rows,
    reference_logits,
)
from tests.tiny import save_tiny

pytestmark = pytest.mark.gpu

# One geometry, as each compiles its own kernels. Between them, the two families have every optional part.
SIZES = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
FAMILIES = {"mistral": {}, "qwen3": {"attention_bias": True}}
# In a real model, rounding mostly shifts all of a token's logits together. That is one draw a token, so take several.
DECODED = 8


def assert_as_close(actual, plain, exact, decoded):
    """Over all, then in the worst row, then in its decoded tokens, so that a few wrong ones cannot hide in a mean."""

    def worst(rows, part):
        return max(distance([row[part]], [expected[part]]) for row, expected in zip(rows, exact, strict=True))

    assert distance(actual, exact) <= 2 * distance(plain, exact)
    for part in slice(None), slice(-decoded, None):
        assert worst(actual, part) <= 2 * worst(plain, part)


def assert_like_the_cpu(model, rows, decoded):
    plain, exact = logits(on_cpu(model, model.dtype), rows), logits(on_cpu(model), rows)
    assert_as_close(logits(model, rows, decoded), plain, exact, decoded)


@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_tiny_model_matches_the_cpu(tmp_path, family, weights):
    save_tiny(tmp_path, family, tokenizer=False, **SIZES, **FAMILIES[family])
    assert_like_the_cpu(load(tmp_path, weights, torch.bfloat16, "cuda"), random_rows(5, 150, 33), 2)


def test_quantizing_on_the_gpu_is_as_good_in_bounded_memory():
    matrix = torch.randn(28672, 4096, dtype=torch.bfloat16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    weight = int4.quantize(matrix, 128)
    assert torch.cuda.max_memory_allocated() - before < 1 << 29
    last = matrix[-64:].cpu()
    on_gpu, expected = weight.dequantize(slice(-64, None)).cpu(), int4.quantize(last, 128).dequantize()
    assert distance([on_gpu.float()], [last.float()]) == pytest.approx(
        distance([expected.float()], [last.float()]), 1e-3
    )


@pytest.mark.hub
def test_a_real_model_in_bf16_is_as_close_as_transformers():
    checkpoint = open_or_skip(SMOLLM)
    rows = checkpoint.tokenizer.encode_batch(TEXTS)
    exact, plain = (
        transformers.AutoModelForCausalLM.from_pretrained(checkpoint.folder.path, dtype=dtype).to(device)
        for dtype, device in [(torch.float32, "cpu"), (torch.bfloat16, "cuda")]
    )
    actual = logits(checkpoint.load(None, torch.bfloat16, "cuda", 128), rows, DECODED)
    assert_as_close(actual, reference_logits(plain, rows), reference_logits(exact, rows), DECODED)


@pytest.mark.hub
def test_a_real_model_in_int4_matches_the_same_weights_on_the_cpu():
    checkpoint = open_or_skip(SMOLLM)
    rows = checkpoint.tokenizer.encode_batch(TEXTS)
    model = checkpoint.load("int4", torch.bfloat16, "cuda", 128)
    assert_like_the_cpu(model, rows, DECODED)
    assert_like_the_cpu(model, rows[:1], DECODED)  # a lone token has kernels of its own

    # The probe ran through the kernels too: what it chose must be about as good as the CPU's choice.
    exact, quantized = (logits(checkpoint.load(weights, torch.float32, "cpu", 128), rows) for weights in (None, "int4"))
    assert distance(logits(on_cpu(model), rows), exact) < 1.5 * distance(quantized, exact)
