"""Attention on Hopper: what it takes, and which kernel runs it."""

import torch

from fuselane.kernels.hopper import decode, prefill
from fuselane.kernels.hopper.backward import backward
from fuselane.kernels.hopper.rows import addressable
from fuselane.kernels.problems import Attention

__all__ = ["backward", "backward_refusals", "forward", "refusals"]


def forward(problem: Attention) -> tuple[torch.Tensor, torch.Tensor | None]:
    return (decode if problem.decoding else prefill).forward(problem)


def refusals(problem: Attention) -> list[str]:
    copied = problem[1:3] if problem.decoding else problem[:3]  # decode reads q by pointer
    reasons = _limits(problem, 256 if problem.k_scale is None else 128, copied)
    # The longest sequence decides whether a table is one page wide, and must not decide the others' bits.
    page = problem.k.shape[1] if problem.deterministic and problem.page else problem.page
    if page is not None and page not in (16, 32, 64) and page % 128:
        reasons.append(f"it takes pages of 16, 32, 64 or a multiple of 128, not {page}")
    return reasons + (decode.refusals(problem) if problem.decoding else [])


def backward_refusals(problem: Attention) -> list[str]:
    reasons = _limits(problem, 128, problem[:3])
    if problem.page_table is not None:
        reasons.append("it has no backward pass for a paged cache")
    if problem.deterministic:
        reasons.append("its backward pass adds up the queries' gradients in no fixed order")
    return reasons


def _limits(problem: Attention, widest: int, copied: tuple) -> list[str]:
    q, v, reasons = problem.q, problem.v, problem.kernel_limits()
    if (dtype := problem.out_dtype or q.dtype) not in (torch.float16, torch.bfloat16):
        reasons.append(f"it takes float16 or bfloat16, not {dtype}")
    if v.dtype is torch.float8_e4m3fnuz:
        reasons.append(f"it takes float8_e4m3fn, not {v.dtype}")
    if sizes := [size for size in (q.shape[3], v.shape[3]) if size > widest or size % 8]:
        reasons.append(f"it takes head sizes that are multiples of 8 up to {widest}, not {sizes[0]}")
    if not all(map(addressable, copied)):
        reasons.append("it takes contiguous heads on 16-byte boundaries, and batches a whole number of rows apart")
    if problem.mask is not None or problem.bias is not None:
        reasons.append("it takes no mask or bias")
    return reasons
