"""A decoder layer's steps on Hopper. Products have one schedule for a few tokens, and one for more."""

import torch
from torch import Tensor

from fuselane.kernels.hopper import attention, decode
from fuselane.kernels.hopper.dialect import copyable
from fuselane.kernels.hopper.matmul import MOST_FLOAT_TOKENS, matmul
from fuselane.kernels.hopper.matvec import fits, matvec
from fuselane.kernels.hopper.weights import FP8_GROUP, parts_of
from fuselane.kernels.problems import Attention, Product, Rotation
from fuselane.kernels.weights import Fp8Weight


def linear_refusals(product: Product) -> list[str]:
    x, weight = product.x, product.weight
    if x.dtype not in (torch.float16, torch.bfloat16):
        return [f"it takes float16 or bfloat16, not {x.dtype}"]
    if isinstance(weight, Tensor) and len(x) > MOST_FLOAT_TOKENS:
        return ["cuBLAS is faster on 16-bit weights for this many tokens"]
    if isinstance(weight, Fp8Weight) and not (weight.by_row or weight.group_size == FP8_GROUP):
        return [f"it takes FP8 scales by row or in groups of {FP8_GROUP}, not {weight.group_size}"]
    if not all(copyable(part) for part in (x, *parts_of(weight)) if part is not None):
        return ["it takes rows that start on 16-byte boundaries"]
    return []


def linear(product: Product) -> Tensor:
    return matvec(product) if fits(product) else matmul(product)


def can_attend(problem: Attention) -> bool:
    """Whether one kernel can rotate and attend: it takes one new token a sequence, with plain scores."""
    plain = problem.softcap is None and problem.alibi_slopes is None and not problem.dropout
    return plain and problem.decoding and problem.q.shape[1] == 1 and not attention.refusals(problem)


def attend(rotation: Rotation, problem: Attention) -> Tensor:
    return decode.forward(problem, rotation)[0]
