"""Attention in plain Triton, for every NVIDIA and AMD target: what it takes, and its two passes."""

import torch

from fuselane.kernels.portable.backward import backward
from fuselane.kernels.portable.forward import forward
from fuselane.kernels.problems import FP8_GAINS, Attention

__all__ = ["backward", "backward_refusals", "forward", "refusals"]


def refusals(problem: Attention) -> list[str]:
    reasons = problem.kernel_limits()
    if problem.q.dtype not in (torch.float16, torch.bfloat16, torch.float32, *FP8_GAINS):
        reasons.append(f"it takes FP8, float16, bfloat16 or float32, not {problem.q.dtype}")
    if problem.widest > 512:
        reasons.append(f"it takes head sizes up to 512, not {problem.widest}")
    return reasons


def backward_refusals(problem: Attention) -> list[str]:
    reasons = refusals(problem)
    if problem.widest > 256:
        reasons.append(f"its backward pass takes head sizes up to 256, not {problem.widest}")
    if problem.page_table is not None:
        reasons.append("it has no backward pass for a paged cache")
    return reasons
