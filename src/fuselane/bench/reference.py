"""Plain fp32 arithmetic, against which a result is checked before it is timed. None of it goes through `ops`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.errors import FuselaneError
from fuselane.kernels.problems import Norm
from fuselane.model.linear import Linear, Unfused
from fuselane.model.llama import Llama
from fuselane.model.shard import Summed

_MOST_SCORES = 1 << 25  # held at once


class WrongResultError(FuselaneError):
    """An engine's answer differs from the reference, so its speed means nothing."""


def check_rows(
    result: Tensor,
    expected: Tensor,
    what: str = "the result",
    roundings: int = 4,
    least_norm: float = 0.0,
    fp8: bool = False,
) -> None:
    """Each row may be off by a few roundings in the result's dtype, or by one in `fp8`.

    A row counts as no smaller than `least_norm`.
    """
    norms = expected.flatten(1).norm(dim=1).clamp(min=least_norm)
    error = ((result - expected).flatten(1).norm(dim=1) / norms).max().item()
    allowed = max(roundings * torch.finfo(result.dtype).eps, 2**-4 if fp8 else 1e-4)
    if not error <= allowed:
        raise WrongResultError(f"a row of {what} is off by {error:.2g} of its norm, where {allowed:.2g} is allowed")


def check_greedy(tokens: list[int], logits: Tensor, dtype: torch.dtype) -> None:
    """Rounding may swap tokens that nearly tie. A wrong token trails the best by several standard deviations."""
    chosen = logits.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0]
    gap = ((logits.amax(1) - chosen) / logits.std(1)).mean().item()
    if not gap <= (0.01 if dtype == torch.float32 else 0.25):
        raise WrongResultError(f"its tokens trail the reference's best by {gap:.2g} standard deviations on average")


def attend(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None, window: int | None, bias: Tensor | None = None
) -> Tensor:
    """One sequence, [length, heads, dim]. It is causal if the queries have positions. bias: [heads, queries, keys]."""
    q, k, v = q.float().unflatten(1, (k.shape[1], -1)), k.float(), v.float()
    scores = torch.einsum("qhgd,khd->hgqk", q, k) * q.shape[3] ** -0.5
    if bias is not None:
        scores += bias.unflatten(0, (k.shape[1], -1))
    if positions is not None:
        behind = positions[:, None] - torch.arange(len(k), device=k.device)
        scores.masked_fill_((behind < 0) | (behind >= (window or len(k))), -torch.inf)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), v).flatten(1, 2)


def in_pieces(positions: Tensor, heads: int, keys: int) -> tuple[Tensor, ...]:
    """As many queries at a time as `attend` should be given."""
    return positions.split(max(1, _MOST_SCORES // (heads * keys)))


def project(x: Tensor, linear: Linear | Unfused) -> Tensor:
    if isinstance(linear, Unfused):
        first, rest = project(x, linear.first), project(x, linear.rest)
        return F.silu(first) * rest if linear.gated else torch.cat([first, rest], 1)
    if linear.order is not None:
        x = (linear.everyones(x) if isinstance(linear, Summed) else x)[:, linear.order]
    matrix = linear.weight if isinstance(linear.weight, Tensor) else linear.weight.dequantize()
    y = _normalize(x.float(), linear.norm) @ matrix.float().T + (0 if linear.bias is None else linear.bias)
    y = linear.ranks.sum(y) if isinstance(linear, Summed) else y
    return F.silu(y[:, 0::2]) * y[:, 1::2] if linear.gated else y


def logits(model: Llama, token_ids: list[int], last: int) -> Tensor:
    """The last few rows of logits, with no cache. One matrix at a time is widened, so any model that runs fits."""
    config, positions = model.config, torch.arange(len(token_ids), device=model.device)
    cos, sin = model.turns[positions, None].chunk(2, -1)

    def turn(x: Tensor, norm: Norm | None) -> Tensor:
        a, b = _normalize(x, norm).chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    x = model.embedding[token_ids].float()
    for layer in model.layers:
        heads = project(x, layer.qkv).unflatten(1, (-1, config.head_dim))
        q, k, v = heads.split([config.heads, config.kv_heads, config.kv_heads], 1)
        q, k = turn(q, layer.q_norm), turn(k, layer.k_norm)
        first = len(x) - last if layer is model.layers[-1] else 0  # after that layer, no token affects another
        x, end, attended = x[first:], first, []
        for rows in in_pieces(positions[first:], config.heads, len(k)):
            end += len(rows)
            attended.append(attend(q[rows], k[:end], v[:end], rows, layer.window))
        x += project(torch.cat(attended).flatten(1), layer.output)
        x += project(project(x, layer.gate_up), layer.down)
    return project(x, model.head)


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.weight
