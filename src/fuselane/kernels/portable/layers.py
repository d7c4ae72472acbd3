"""Linear layers in plain Triton: our kernel for INT4 weights, and the vendor's BLAS for the rest."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fuselane.kernels.parts.arrival import sum_splits
from fuselane.kernels.parts.int4 import dequantize, weight_unit
from fuselane.kernels.parts.products import add_bias, deliver, destination, gate, split_scratch
from fuselane.kernels.portable.pointwise import apply_gate, normalize, rotate
from fuselane.kernels.portable.settings import Settings, vendor_options
from fuselane.kernels.problems import Int4Weight, Product
from fuselane.kernels.toolchain import admit_next_kernel, await_inputs, dot, gpu_of, launch, settle

__all__ = ["linear", "linear_refusals", "rotate"]


def linear_refusals(product: Product) -> list[str]:
    known = product.x.dtype in (torch.float16, torch.bfloat16, torch.float32)
    return product.kernel_limits() if known else [f"it takes float16, bfloat16 or float32, not {product.x.dtype}"]


def linear(product: Product) -> Tensor:
    x, weight, residual = normalize(product.x, product.norm), product.weight, product.residual
    if isinstance(weight, Int4Weight):
        return _int4_linear(x, weight, product)
    assert isinstance(weight, Tensor)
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


def _int4_linear(x: Tensor, weight: Int4Weight, product: Product) -> Tensor:
    tokens, outputs = x.shape[0], weight.shape[0]
    tile_tokens, (rows, chunk, warps, stages) = _tile(x)
    tiles = -(-tokens // tile_tokens) * -(-outputs // rows)
    # With few tiles, programs split the inputs until every processor has some, but keep a few chunks each.
    wanted = min(4 * gpu_of(x.device).processors // tiles, weight.inputs // chunk // 4, 8) if tokens <= 64 else 1
    splits = 1 << max(wanted, 1).bit_length() - 1
    out = product.new_result()
    launch(
        _int4_product,
        tiles * splits,
        x.device,
        *(x, weight.words, weight.packed_groups(), product.bias, product.residual, out),
        *(split_scratch(tiles, splits, rows * tile_tokens, x.device), tokens),
        *(weight.inputs, outputs, weight.group_size, product.gated, tile_tokens, rows, chunk, splits),
        num_warps=warps,
        num_stages=stages,
        **vendor_options(x.device),
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _int4_product(
    x: tl.tensor,
    words: tl.tensor,
    groups: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    scratch: tl.tuple,
    tokens: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Weights are the left operand, which tensor cores take from registers, so the sums come out transposed."""
    admit_next_kernel()
    await_inputs()
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    SPAN: tl.constexpr = min(GROUP, CHUNK)  # inputs of a chunk that share a scale
    tile, token_tiles = tl.program_id(0) // SPLITS, tl.cdiv(tokens, TOKENS)
    token, first_row = tile % token_tiles * TOKENS + tl.arange(0, TOKENS), tile // token_tiles * ROWS
    output = first_row + tl.arange(0, ROWS)
    row = tl.minimum(output, OUTPUTS - 1).to(tl.int64)[:, None, None]
    x_rows = x + tl.minimum(token, tokens - 1).to(tl.int64)[None, :] * INPUTS

    y = tl.zeros([ROWS, TOKENS], tl.float32)
    for chunk in range(tl.program_id(0) % SPLITS, tl.cdiv(INPUTS, CHUNK), SPLITS):
        first = chunk * CHUNK + tl.arange(0, CHUNK // SPAN)[None, :, None] * SPAN
        word = chunk * (CHUNK // 8) + tl.arange(0, CHUNK // 8)[None, :]
        packed = tl.load(words + row.reshape([ROWS, 1]) * (GROUPS * GROUP // 8) + word, word < GROUPS * GROUP // 8, 0)
        scales = tl.load(groups + first // GROUP * OUTPUTS + row, first < INPUTS, 0)
        weights = dequantize(packed.reshape([ROWS, CHUNK // SPAN, SPAN // 8]), scales, x.dtype.element_ty)
        column = chunk * CHUNK + tl.arange(0, CHUNK)[:, None]
        y = settle(dot(weights, tl.load(x_rows + column, column < INPUTS, 0), y))

    if SPLITS > 1:
        place = tl.arange(0, ROWS)[:, None] * TOKENS + tl.arange(0, TOKENS)
        last, y = sum_splits(y, place, scratch, tile, tl.program_id(0) % SPLITS, SPLITS)
        if not last:
            return
    result = add_bias(y.T * (1 / weight_unit(x.dtype.element_ty)), bias, output[None, :], OUTPUTS)
    if GATED:
        result, output = gate(result), first_row // 2 + tl.arange(0, ROWS // 2)
    deliver(result, destination(out, residual, token, output, tokens, OUTPUTS // 2 if GATED else OUTPUTS))
