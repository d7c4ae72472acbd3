"""Linear layers in plain Triton: our kernel for quantized weights, and the vendor's BLAS for the rest."""

from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor

from fuselane.kernels.parts.arrival import sum_splits
from fuselane.kernels.parts.fp8 import legible, widen
from fuselane.kernels.parts.int4 import dequantize, weight_unit
from fuselane.kernels.parts.products import add_bias, deliver, destination, gate, split_scratch
from fuselane.kernels.portable.pointwise import apply_gate, normalize, rotate, to_fp8
from fuselane.kernels.portable.settings import Settings, vendor_options
from fuselane.kernels.problems import Product
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, dot, gpu_of, launch, settle
from fuselane.kernels.weights import Fp8Weight, Int4Weight

__all__ = ["linear", "linear_refusals", "rotate", "to_fp8"]


def linear_refusals(product: Product) -> list[str]:
    known = product.x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    return [] if known else [f"it takes float16, bfloat16 or float32, not {product.x.dtype}"]


def linear(product: Product) -> Tensor:
    x, weight, residual = normalize(product.x, product.norm), product.weight, product.residual
    if not isinstance(weight, Tensor):
        return _quantized_linear(x, weight, product)
    if product.gated:
        return apply_gate(torch.nn.functional.linear(x, weight, product.bias), residual)
    if residual is None:
        return torch.nn.functional.linear(x, weight, product.bias)
    return (residual if product.bias is None else residual.add_(product.bias)).addmm_(x, weight.T)


def _tile(x: Tensor) -> tuple[int, Settings]:
    """A program's tokens, and its settings: its rows are outputs, and it steps through the inputs."""
    amd = gpu_of(x.device).target.backend == "hip"  # which loads ahead through registers, and may have only 64 KB
    stages = 2 if amd else 3
    if x.dtype == torch.float32:
        return 16, Settings(32, 32, 4, stages)
    if len(x) <= 256:
        return 16 if len(x) <= 16 else 64, Settings(64, 128, 4, stages)
    return 128, Settings(64, 64, 4, stages) if amd else Settings(128, 64, 8, stages)


def _quantized_linear(x: Tensor, weight: Int4Weight | Fp8Weight, product: Product) -> Tensor:
    tokens, (outputs, inputs) = x.shape[0], weight.shape
    tile_tokens, (rows, chunk, warps, stages) = _tile(x)
    tiles = -(-tokens // tile_tokens) * -(-outputs // rows)
    # With few tiles, programs split the inputs until every processor has some, but keep a few chunks each.
    wanted = min(4 * gpu_of(x.device).processors // tiles, inputs // chunk // 4, 8) if tokens <= 64 else 1
    splits = 1 << max(wanted, 1).bit_length() - 1
    if isinstance(weight, Int4Weight):
        matrix, groups, codebook, size = weight.words, weight.packed_groups(), weight.codebook, weight.group_size
    else:
        matrix, groups, codebook, size = legible(weight.values), weight.scales, None, weight.group_size
        size += -size % chunk * weight.by_row
    out = product.new_result()
    launch(
        _quantized_product,
        tiles * splits,
        x.device,
        *(x, matrix, groups, product.bias, product.residual, out),
        *(split_scratch(tiles, splits, rows * tile_tokens, x.device), tokens),
        *(inputs, outputs, size, gcd(size, chunk), codebook, product.gated, tile_tokens, rows, chunk, splits),
        num_warps=warps,
        num_stages=stages,
        **vendor_options(x.device),
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _quantized_product(
    x: tl.tensor,
    matrix: tl.tensor,
    groups: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    scratch: tl.tuple,
    tokens: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,  # inputs of a chunk that share a scale
    CODEBOOK: tl.constexpr,
    GATED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Weights are the left operand, which tensor cores take from registers, so the sums come out transposed."""
    admit_next_kernel()
    await_inputs()
    CODED: tl.constexpr = matrix.dtype.element_ty == tl.int32
    WIDTH: tl.constexpr = (INPUTS + GROUP - 1) // GROUP * GROUP // 8 if CODED else INPUTS  # of the matrix
    STEP: tl.constexpr = CHUNK // 8 if CODED else CHUNK
    dtype: tl.constexpr = x.dtype.element_ty
    tile, token_tiles = tl.program_id(0) // SPLITS, tl.cdiv(tokens, TOKENS)
    token, first_row = tile % token_tiles * TOKENS + tl.arange(0, TOKENS), tile // token_tiles * ROWS
    output = first_row + tl.arange(0, ROWS)
    row = tl.minimum(output, OUTPUTS - 1).to(tl.int64)[:, None, None]
    x_rows = x + tl.minimum(token, tokens - 1).to(tl.int64)[None, :] * INPUTS

    y = tl.zeros([ROWS, TOKENS], tl.float32)
    for chunk in range(tl.program_id(0) % SPLITS, tl.cdiv(INPUTS, CHUNK), SPLITS):
        first = chunk * CHUNK + tl.arange(0, CHUNK // SPAN)[None, :, None] * SPAN
        at = chunk * STEP + tl.arange(0, STEP)[None, :]
        stored = tl.load(matrix + row.reshape([ROWS, 1]) * WIDTH + at, at < WIDTH, 0.0)
        stored = stored.reshape([ROWS, CHUNK // SPAN, STEP * SPAN // CHUNK])
        scales = tl.load(groups + first // GROUP * OUTPUTS + row, first < INPUTS, 0)
        if CODED:
            weights = dequantize(stored, scales, dtype, CODEBOOK)
        else:
            weights = (widen(stored, tl.float32) * scales).to(dtype).reshape([ROWS, CHUNK])
        column = chunk * CHUNK + tl.arange(0, CHUNK)[:, None]
        y = settle(dot(weights, tl.load(x_rows + column, column < INPUTS, 0), y))

    if SPLITS > 1:
        place = tl.arange(0, ROWS)[:, None] * TOKENS + tl.arange(0, TOKENS)
        last, y = sum_splits(y, place, scratch, tile, tl.program_id(0) % SPLITS, SPLITS)
        if not last:
            return
    result = add_bias(y.T * (1 / weight_unit(dtype, CODEBOOK) if CODED else 1.0), bias, output[None, :], OUTPUTS)
    if GATED:
        result, output = gate(result), first_row // 2 + tl.arange(0, ROWS // 2)
    deliver(result, destination(out, residual, token, output, tokens, OUTPUTS // 2 if GATED else OUTPUTS))
