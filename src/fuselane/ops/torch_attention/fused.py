"""A block's attention by torch's own flash kernels. The CPU's take an addend, and a GPU's only `is_causal`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.kernels.problems import Attention
from fuselane.ops.torch_attention.blocks import Block, Result, Triple, Upstream, fresh

# The backward kernels take exp(score - lse) for a weight. Past this, the rounding of an fp32 lse shows in it.
_LARGEST_LSE = 2**10
_LARGEST_GPU_DIM, _LARGEST_GPU_BACKWARD_DIM = 256, 192


def takes(block: Block) -> bool:
    problem, q = block.problem, block.problem.q
    if problem.softcap is not None or problem.seed is not None:
        return False
    if q.is_cpu:
        return True
    dim = _dim(problem)
    if not (q.is_cuda and dim <= _LARGEST_GPU_DIM and (block.triangular or (block.bare and not block.banded))):
        return False
    cuda, sample = torch.backends.cuda, q.new_empty(1, 1, 1, dim)
    return cuda.can_use_flash_attention(cuda.SDPAParams(sample, sample, sample, None, 0.0, False, False))


def takes_backward(block: Block, upstream: Upstream) -> bool:
    problem = block.problem
    if problem.q.dtype is torch.float64 or not takes(block):
        return False
    if problem.q.is_cuda:  # there the kernel adds with atomics, and looking at values would wait for it
        return upstream.d_lse is None and not problem.deterministic and _dim(problem) <= _LARGEST_GPU_BACKWARD_DIM
    if upstream.d_lse is not None and upstream.d_lse.any():
        return False
    return not (upstream.lse.nan_to_num(neginf=0).abs_() > _LARGEST_LSE).any()


def forward(block: Block) -> Result:
    """The result without sinks."""
    problem, causal = block.problem, block.triangular
    q, k, v = (_operand(problem, x) for x in (problem.q, problem.k, problem.v))
    if q.is_cuda:
        out, lse, *_ = torch._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=problem.scale)
    else:
        addend = None if causal else _addend(block)
        out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, causal, attn_mask=addend, scale=problem.scale
        )
        if addend is not None and not lse.all():  # the kernel gives a row that sees nothing an lse of 0
            lse.masked_fill_(addend.amax(-1) == -torch.inf, -torch.inf)
    return _restored(out, problem.q, problem.v.shape[3]), _rows_first(lse, problem.q)


def backward(block: Block, upstream: Upstream) -> Triple:
    """The given output and lse include any sinks, which is all that the gradients need of them."""
    problem, causal, aten = block.problem, block.triangular, torch.ops.aten
    tensors = [upstream.d_out, problem.q, problem.k, problem.v, upstream.out]
    lse = _heads_first(problem, upstream.lse)
    lse = lse.masked_fill(lse == -torch.inf, torch.inf).contiguous()  # so that every weight of an empty row is 0
    if problem.q.is_cuda:
        operands = [_operand(problem, x) for x in tensors]
        lengths, unused_seed = (operands[1].shape[2], operands[2].shape[2]), lse.new_empty(2, dtype=torch.uint64)
        d_q, d_k, d_v = aten._scaled_dot_product_flash_attention_backward(
            *operands, lse, None, None, *lengths, 0.0, causal, unused_seed, unused_seed[0], scale=problem.scale
        )
    else:
        operands = [_operand(problem, x.float()) for x in tensors]  # the kernel sums gradients in its inputs' dtype
        d_q, d_k, d_v = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *operands, lse, 0.0, causal, attn_mask=None if causal else _addend(block), scale=problem.scale
        )
    d_q, d_k, d_v = (_restored(d_x, x, x.shape[3]) for d_x, x in zip((d_q, d_k, d_v), tensors[1:4], strict=True))
    return d_q, d_k, d_v


def _dim(problem: Attention) -> int:
    """The kernels take one size for keys and values, and on a GPU a multiple of 8."""
    dim = max(problem.q.shape[3], problem.v.shape[3])
    return dim if problem.q.is_cpu else dim + -dim % 8


def _operand(problem: Attention, x: Tensor) -> Tensor:
    if missing := _dim(problem) - x.shape[3]:
        x = F.pad(x, (0, missing))
    # Without checking, the kernels assume that a row is the innermost axis, and on a GPU that it is aligned.
    *outer, inner = x.stride()
    if x.is_cuda or inner != 1 or 1 in outer:
        x = fresh(x)
    return _heads_first(problem, x)


def _addend(block: Block) -> Tensor | None:
    addend, problem = block.addend(), block.problem
    if addend is None or problem.q.shape[1] > 1 or addend.shape[1] == 1:
        return addend
    return _heads_first(problem, addend.transpose(1, 2))


def _heads_first(problem: Attention, x: Tensor) -> Tensor:
    """From [batch, length, heads, ...]. A lone token's heads stand in for queries, so a group reads each key once."""
    if x.shape[1] == 1:
        return x.view(x.shape[0], problem.k.shape[2], -1, *x.shape[3:])
    return x.transpose(1, 2)


def _rows_first(x: Tensor, like: Tensor) -> Tensor:
    return x.reshape(x.shape[0], 1, -1, *x.shape[3:]) if like.shape[1] == 1 else x.transpose(1, 2)


def _restored(x: Tensor, like: Tensor, dim: int) -> Tensor:
    return _rows_first(x if x.shape[3] == dim else x[..., :dim], like)
