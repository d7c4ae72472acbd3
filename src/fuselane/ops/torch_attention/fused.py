"""A block's attention by torch's own flash kernels. The CPU's take an addend, and a GPU's only `is_causal`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.ops.torch_attention.blocks import Block, Result, Triple, Upstream, fresh

# The backward kernels take exp(score - lse) for a weight. Past this, the rounding of an fp32 lse shows in it.
_LARGEST_LSE = 2**10
_LARGEST_GPU_DIM, _LARGEST_GPU_BACKWARD_DIM = 256, 192


def takes(block: Block) -> bool:
    problem, q = block.problem, block.problem.q
    if problem.softcap is not None or problem.seed is not None or problem.q_scale is not None:
        return False
    if q.is_cpu:
        return True
    dim = _dim(block)
    if not (q.is_cuda and dim <= _LARGEST_GPU_DIM and block.plain):
        return False
    cuda, query, key = torch.backends.cuda, q.new_empty(1, block.heads, 1, dim), q.new_empty(1, block.kv_heads, 1, dim)
    return cuda.can_use_flash_attention(cuda.SDPAParams(query, key, key, None, 0.0, False, True))


def takes_backward(block: Block, upstream: Upstream) -> bool:
    problem = block.problem
    if problem.q.dtype is torch.float64 or not takes(block):
        return False
    if problem.q.is_cuda:  # there the kernel adds with atomics, and looking at values would wait for it
        return upstream.d_lse is None and not problem.deterministic and _dim(block) <= _LARGEST_GPU_BACKWARD_DIM
    if upstream.d_lse is not None and upstream.d_lse.any():
        return False
    return not (upstream.lse.nan_to_num(neginf=0).abs_() > _LARGEST_LSE).any()


def forward(block: Block) -> Result:
    """The result without sinks."""
    problem, causal = block.problem, block.plain and block.banded
    q, k, v = _operand(block, problem.q), _operand(block, problem.k), _operand(block, problem.v)
    if q.is_cuda:
        out, lse, *_ = torch._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=problem.scale)
    else:
        addend = _addend(block)
        out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, causal, attn_mask=addend, scale=problem.scale
        )
        if problem.return_lse and addend is not None and not lse.all():  # the kernel gives an empty row 0
            lse.masked_fill_(addend.amax(-1) == -torch.inf, -torch.inf)
    out = _queries_first(block, _trimmed(out, problem.v))
    return out, _queries_first(block, lse[..., None])[..., 0] if problem.return_lse else None


def backward(block: Block, upstream: Upstream) -> Triple:
    """The given output and lse include any sinks, which is all that the gradients need of them."""
    problem, causal, aten = block.problem, block.plain and block.banded, torch.ops.aten
    tensors = [upstream.d_out, problem.q, problem.k, problem.v, upstream.out]
    lse = _heads_first(block, upstream.lse[..., None])[..., 0]
    lse = lse.masked_fill(lse == -torch.inf, torch.inf).contiguous()  # so that every weight of an empty row is 0
    if problem.q.is_cuda:
        operands = [_operand(block, x) for x in tensors]
        lengths, unused_seed = (operands[1].shape[2], operands[2].shape[2]), lse.new_empty(2, dtype=torch.uint64)
        d_q, d_k, d_v = aten._scaled_dot_product_flash_attention_backward(
            *operands, lse, None, None, *lengths, 0.0, causal, unused_seed, unused_seed[0], scale=problem.scale
        )
    else:
        operands = [_operand(block, x.float()) for x in tensors]  # the kernel sums gradients in its inputs' dtype
        d_q, d_k, d_v = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *operands, lse, 0.0, causal, attn_mask=_addend(block), scale=problem.scale
        )
    d_q, d_k, d_v = _trimmed(d_q, problem.q), _trimmed(d_k, problem.k), _trimmed(d_v, problem.v)
    return _queries_first(block, d_q), d_k.transpose(1, 2), d_v.transpose(1, 2)


def _dim(block: Block) -> int:
    """The kernels take one size for keys and values, and on a GPU a multiple of 8."""
    return block.widest if block.problem.q.is_cpu else block.widest + -block.widest % 8


def _operand(block: Block, x: Tensor) -> Tensor:
    if missing := _dim(block) - x.shape[3]:
        x = F.pad(x, (0, missing))
    # Without checking, the kernels assume that a row is the innermost axis, and on a GPU that it is aligned.
    if (strides := x.stride())[3] != 1 or 1 in strides[:3] or x.is_cuda:
        x = fresh(x)
    return _heads_first(block, x)


def _trimmed(x: Tensor, like: Tensor) -> Tensor:
    return x if x.shape[3] == (dim := like.shape[3]) else x[..., :dim]


def _addend(block: Block) -> Tensor | None:
    addend = None if block.plain else block.addend()
    if addend is None or block.queries > 1 or addend.shape[1] == 1:
        return addend
    return _heads_first(block, addend.transpose(1, 2))


def _heads_first(block: Block, x: Tensor) -> Tensor:
    """From [batch, length, heads, dim]. A lone token's heads stand in for queries, so a group reads each key once."""
    batch, length, _, dim = x.shape
    return x.view(batch, block.kv_heads, -1, dim) if length == 1 else x.transpose(1, 2)


def _queries_first(block: Block, x: Tensor) -> Tensor:
    return x.reshape(block.batch, 1, block.heads, -1) if block.queries == 1 else x.transpose(1, 2)
