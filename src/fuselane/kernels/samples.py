"""Calls that stand for what users ask of the kernels. They are only compiled, so their tensors are empty."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor, bfloat16, float16, float32

from fuselane.kernels.problems import Attention, Backward, NewTokens, Norm, Product, Rotation
from fuselane.kernels.toolchain import gpu_of
from fuselane.kernels.weights import Fp8Weight, Int4Weight, Weight


class Sample(NamedTuple):
    name: str
    launch: Callable[[str], None]  # on a backend; it launches nothing if that one declines
    dtype: torch.dtype


def representative() -> list[Sample]:
    """Each portable kernel at least once, and each of the common head sizes."""
    return [
        _attention("forward", 256, float16),
        _attention("ragged", 128, bfloat16),
        _attention("paged decode", 128, bfloat16),
        _attention("backward", 128, bfloat16),
        _attention("forward", 64, float16, options=True),
        _attention("backward", 64, float16, options=True),
        _attention("FP8 forward", 128, bfloat16),
        _attention("FP8 decode", 128, bfloat16),
        _product("INT4", 1, bfloat16),
        _product("INT4", 2048, float16),
        _product("NF4", 1, bfloat16),
        _product("FP8", 1, bfloat16),
        Sample("new token, bf16", _launch_new_token, bfloat16),
        Sample("pointwise, bf16", _launch_pointwise, bfloat16),
        Sample("screened head, bf16", _launch_screen, bfloat16),
    ]


def complete() -> list[Sample]:
    """Every entry of the launch tables, and the calls that need the most shared memory."""
    samples = [*representative(), *_table_entries()]
    for weights in "INT4", "NF4", "FP8":
        samples += [_product(weights, *call) for call in ((64, bfloat16), (2048, bfloat16), (64, float32))]
    for dtype in bfloat16, float32:
        samples += [_attention("forward", 512, dtype, options=True), _attention("backward", 256, dtype, options=True)]
    return list({sample.name: sample for sample in samples}.values())


def _table_entries() -> Iterator[Sample]:
    for dtype, dims in (bfloat16, (64, 128, 256, 512)), (float32, (64, 128, 256, 512)):
        for dim in dims:
            yield from (_attention(call, dim, dtype) for call in ("forward", "paged decode"))
            if dim <= 256:
                yield _attention("backward", dim, dtype)
    yield _attention("backward", 128, bfloat16, options=True)


_DTYPES = {float16: "fp16", bfloat16: "bf16", float32: "fp32"}


def _attention(call: str, dim: int, dtype: torch.dtype, options: bool = False) -> Sample:
    name = f"{call}, dim {dim}, {_DTYPES[dtype]}" + ", options" * options
    return Sample(name, partial(_launch_attention, call, dim, dtype, options), dtype)


def _product(weights: str, tokens: int, dtype: torch.dtype) -> Sample:
    name = f"{weights}, batch {tokens}, {_DTYPES[dtype]}"
    return Sample(name, partial(_launch_product, weights, tokens, dtype), dtype)


def _empty(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


_ints, _floats = partial(_empty, torch.int32), partial(_empty, float32)


def _load(backend: str, part: str) -> Any:
    return import_module(f"fuselane.kernels.{backend}.{part}")


def _launch_attention(call: str, dim: int, dtype: torch.dtype, options: bool, backend: str) -> None:
    q, k, kernels = _empty(dtype, 2, 512, 8, dim), _empty(dtype, 2, 512, 2, dim), _load(backend, "attention")
    problem = Attention(q, k, k, right=0, return_lse=True)
    if call == "ragged":
        problem = Attention(q[:1], k[:1], k[:1], _ints(3), _ints(3), left=255, right=0)
    elif call.endswith("decode"):
        problem = Attention(q[:, :1], k[:, :64], k[:, :64], page_table=_ints(2, 9), kv_lens=_ints(2), right=0)
    if call.startswith("FP8"):
        fp8 = gpu_of(q.device).fp8 or torch.float8_e4m3fn
        cache = _empty(fp8, *problem.k.shape)
        problem = problem._replace(k=cache, v=cache, k_scale=_floats(1), v_scale=_floats(1))
        if not problem.decoding:
            problem = problem._replace(q=_empty(fp8, *q.shape), q_scale=_floats(1), out_dtype=dtype)
    if options:
        problem = problem._replace(softcap=30.0, alibi_slopes=_floats(1, 8), sinks=_floats(8), seed=_ints(1))
        problem = problem._replace(dropout=0.1, mask=_empty(torch.bool, 2, 1, 512, 512), bias=_floats(1, 8, 512, 512))
    if call != "backward":
        if not kernels.refusals(problem):
            kernels.forward(problem)
    elif not kernels.backward_refusals(problem):
        kernels.backward(problem, Backward(q, _floats(2, 8, 512), q, bias_gradient=options))


def _launch_product(weights: str, tokens: int, dtype: torch.dtype, backend: str) -> None:
    """With all of a product's steps, and so few outputs that the inputs of a small batch are split."""
    x, layers = _empty(dtype, tokens, 4096), _load(backend, "layers")
    formats: dict[str, Weight] = {
        "INT4": Int4Weight(_ints(4096, 4096 // 8), _empty(dtype, 4096 // 128, 4096, 2), 4096),
        "NF4": Int4Weight(_ints(4096, 4096 // 8), _floats(4096 // 64, 4096, 1), 4096, "nf4"),
        "FP8": Fp8Weight(_empty(Fp8Weight.DTYPE, 4096, 4096), _floats(1, 4096), 4096),
    }
    product = Product(x, formats[weights], x[0], Norm(x[0], 1e-5), gated=True, residual=_empty(dtype, tokens, 2048))
    if not layers.linear_refusals(product):
        layers.linear(product)


def _launch_new_token(backend: str) -> None:
    if backend == "hopper":
        qkv, pages = _empty(bfloat16, 2, 48, 128), _empty(bfloat16, 2, 64, 8, 128)
        problem = Attention(qkv[:, None, :32], pages, pages, page_table=_ints(2, 9), kv_lens=_ints(2), right=0)
        _load(backend, "layers").attend(Rotation(qkv, _floats(2, 128), _ints(2), pages, pages), problem)


def _launch_pointwise(backend: str) -> None:
    if backend == "portable":  # every GPU runs these ones
        steps, tokens, halves = _load(backend, "pointwise"), _load(backend, "tokens"), partial(_empty, bfloat16)
        norm, pages = Norm(halves(128), 1e-5), halves(2, 64, 8, 128)
        steps.rotate(Rotation(halves(3, 48, 128), _floats(3, 128), _ints(3), pages, pages, norm, norm))
        cache, scale = _empty(torch.float8_e4m3fn, *pages.shape), _floats(1)
        steps.rotate(Rotation(halves(3, 48, 128), _floats(3, 128), _ints(3), cache, cache, None, None, *[scale] * 3))
        steps.to_fp8(pages, scale, cache.dtype)
        steps.apply_gate(halves(3, 8192), None)
        tokens.take_rows(halves(9, 4096), _ints(3))
        tokens.first_largest(halves(3, 128256), _ints(3))
        new, x = _load(backend, "new_tokens"), halves(3, 1, 8, 128)
        turned = NewTokens(x, halves(128, 64), halves(128, 64), _ints(3))
        new.rotate(turned._replace(interleaved=True, cu_seqlens=_ints(4)))
        new.append(turned._replace(k=x, v=x, k_pages=pages, v_pages=pages, page_table=_ints(3, 2), padding=_ints(3)))


def _launch_screen(backend: str) -> None:
    if backend == "portable":
        screen, head = _load(backend, "screen"), _empty(bfloat16, 32000, 4096)
        _, slack = screen.coarsen(head)
        x, lengths = screen.normalize_twice(head[:3], Norm(head[0], 1e-5))
        screen.choose(head, x, _empty(bfloat16, 3, 32000), lengths, slack, _ints(3))
