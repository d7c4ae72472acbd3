import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fuselane.checkpoint import PRESETS, Checkpoint
from fuselane.kernels.weights import Int4Weight
from fuselane.model import int4


def error(matrix, weight, importance=1):
    return ((weight.double() - matrix.double()).square() * importance).sum().item()


def least_error(matrix, size):
    """By trying every zero point with a fine range of scales."""
    groups = matrix.double().view(-1, size, 1, 1)
    scales = (groups.amax(1, True) - groups.amin(1, True)) / 15 * torch.linspace(0.6, 1.2, 100)[:, None]
    zeros = torch.arange(16)
    rounded = (((groups / scales).round() + zeros).clamp(0, 15) - zeros) * scales
    return (rounded - groups).square().sum(1).amin((1, 2)).sum().item()


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.integers(1, 9),
    st.integers(1, 300),
    st.sampled_from(Int4Weight.GROUP_SIZES),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    st.sampled_from([1e-3, 1, 1e3]),
    st.sampled_from([-5, 0, 5]),
)
def test_each_code_is_the_nearest_on_the_stored_grid(outputs, inputs, size, dtype, spread, mean):
    matrix = ((torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(0)) + mean) * spread).to(dtype)
    weight = int4.quantize(matrix, size)
    assert (weight.shape, weight.group_size, weight.groups.dtype) == ((outputs, inputs), size, dtype)
    scales, zeros = weight.groups.double().permute(2, 1, 0).repeat_interleave(size, 2)[..., :inputs, None]
    assert set(zeros.unique().tolist()) <= set(range(16))
    misses = ((torch.arange(16) - zeros) * scales - matrix.double()[..., None]).abs()
    chosen = misses.gather(2, weight.codes()[:, :inputs, None].long())
    assert (chosen <= misses.amin(2, keepdim=True) + 1e-5 * scales).all()
    assert error(matrix, weight.dequantize()) < 0.02 * matrix.double().square().sum()


@pytest.mark.parametrize("size", Int4Weight.GROUP_SIZES)
def test_the_search_is_within_a_percent_or_two_of_the_best(size):
    matrix = torch.randn(16, 512)
    assert error(matrix, int4.quantize(matrix, size).dequantize()) < 1.02 * least_error(matrix, size)


def test_rows_are_independent_across_chunks():
    matrix = torch.randn(600, 512)
    assert torch.equal(int4.quantize(matrix, 64).dequantize()[250:], int4.quantize(matrix[250:], 64).dequantize())


def test_important_inputs_are_rounded_better():
    matrix, importance = torch.randn(256, 128), torch.ones(128).index_fill(0, torch.tensor([3, 70]), 100)
    weighted, plain = (int4.quantize(matrix, 64, given).dequantize() for given in (importance, None))
    assert error(matrix, weighted, importance) < 0.7 * error(matrix, plain, importance)


@pytest.mark.parametrize("value", [0, 0.375, -7.5])
def test_constant_groups_are_exact(value):
    matrix = torch.full((2, 64), float(value))
    torch.testing.assert_close(int4.quantize(matrix, 32).dequantize(), matrix)


def test_a_nan_is_not_hidden():
    matrix = torch.randn(2, 64)
    matrix[0, 5] = torch.nan
    rounded = int4.quantize(matrix, 32).dequantize()
    assert rounded[0, 5].isnan()
    assert rounded[1].isfinite().all()


@pytest.mark.parametrize(("hidden", "bits"), [(576, 4.5), (960, 4.5), (2048, 4.25), (4096, 4.25)])
def test_bits_a_weight(hidden, bits):
    config = Checkpoint.random(PRESETS["llama-3-8b"] | {"hidden_size": hidden}).config
    assert int4.matrix_bytes(1, hidden, config, torch.bfloat16) * 8 / hidden == bits
    assert int4.matrix_bytes(1, hidden, config, torch.float32) * 8 / hidden <= 5
