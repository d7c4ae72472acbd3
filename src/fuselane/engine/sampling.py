"""Choosing each row's next token on the device. A GPU sorts nothing and reads nothing back, so a graph can hold it.

torch gives a whole row of a reduction to one block of threads, which is slow for a vocabulary. Everything here goes in
two stages instead: within blocks of tokens, then across them.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.engine.scheduler import Step
from fuselane.ops.tokens import first_largest

CONTROLS = ("temperature", "counters", "top_k", "top_p", "greedy")

_BLOCK = 128
_FP32 = np.finfo(np.float32)
_GOLDEN, _MIX_1, _MIX_2 = np.array(
    [0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64
).view(np.int64).tolist()  # fmt: skip


def controls(step: Step) -> dict[str, np.ndarray]:
    """The keyword arguments of `sample`, a value a row. One that no row needs is left out, and so costs nothing."""
    settings = [sequence.sampling for sequence in step.sequences]
    temperature, top_k, top_p, keys = zip(*settings, strict=True)
    if not any(temperature):
        return {}

    def floats(values: list[float] | tuple[float, ...]) -> np.ndarray:
        return np.array(values).clip(1e-30, _FP32.max).astype(np.float32)

    # A position starts 2^32 draws after the one before it.
    counters = np.array(keys, np.uint64).view(np.int64) + (step.kv_lens.astype(np.int64) << 32) * _GOLDEN
    arrays = {"temperature": floats(temperature), "counters": counters}
    if any(top_k):
        arrays["top_k"] = floats([k or np.inf for k in top_k])
    if any(top_p):
        arrays["top_p"] = floats([p or np.inf for p in top_p])
    if not all(temperature):
        arrays["greedy"] = np.array([not t for t in temperature], np.int32)
    return arrays


def sample(
    logits: Tensor,
    out: Tensor,
    *,
    temperature: Tensor | None = None,
    counters: Tensor | None = None,
    top_k: Tensor | None = None,
    top_p: Tensor | None = None,
    greedy: Tensor | None = None,
) -> None:
    """Write to `out` [rows] a token for each row of `logits` [rows, vocabulary]."""
    if temperature is None or counters is None:
        first_largest(logits, out)
        return
    logits = _whole_blocks(logits)
    peak = logits.unflatten(1, (-1, _BLOCK)).amax(2).amax(1, keepdim=True)
    weights = (logits - peak.float()).div_(temperature[:, None]).exp_()
    if top_k is not None or top_p is not None:
        (_cut_by_sorting if logits.is_cpu else _cut_by_histogram)(weights, logits, top_k, top_p)
    _draw(weights.unflatten(1, (-1, _BLOCK)), counters, out)
    if greedy is not None:
        out.copy_(torch.where(greedy.bool(), first_largest(logits, torch.empty_like(out)), out))


def _whole_blocks(logits: Tensor) -> Tensor:
    missing = -logits.shape[1] % _BLOCK
    return F.pad(logits, (0, missing), value=-torch.inf) if missing else logits


def _cut_by_sorting(weights: Tensor, logits: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> None:
    """Zero the `weights` of the tokens that top-k and top-p leave out. Only those that could stay are sorted."""
    ks, ps = ([np.inf] * len(logits) if limit is None else limit.tolist() for limit in (top_k, top_p))
    for mass, scores, k, p in zip(weights.numpy(), logits.float().numpy(), ks, ps, strict=True):
        if k < len(scores):
            mass *= scores >= np.partition(scores, -int(k))[-int(k)]
        if p < 1 and (total := float(mass.sum())) > 0:  # not so for NaN
            # The others weigh under 1 - p in all. Weights rise with scores, so the two sorts pair up.
            likely = np.flatnonzero(mass >= (1 - p) * total / (2 * len(mass)))
            running = np.sort(mass[likely])[::-1].cumsum(dtype=np.float64)
            mass *= scores >= np.sort(scores[likely])[-1 - running[:-1].searchsorted(p * total)]


def _cut_by_histogram(weights: Tensor, logits: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> None:
    """The same, in shapes that no value changes."""
    ranks = _ranks(logits)
    if top_k is not None:
        weights *= _leading(ranks, weights.new_ones(()).expand_as(weights), top_k[:, None])
    if top_p is not None:
        total = weights.unflatten(1, (-1, _BLOCK)).sum(2).sum(1, keepdim=True)
        weights *= _leading(ranks, weights, top_p[:, None] * total)


def _ranks(logits: Tensor) -> list[Tensor]:
    """Whole numbers that rise as logits fall, in 16-bit digits: one for a 16-bit float, and two for fp32."""
    bits = logits.view(torch.int16 if logits.itemsize == 2 else torch.int32)
    limits = torch.iinfo(bits.dtype)
    ranks = torch.where(bits < 0, bits & limits.max, ~bits).long().sub_(limits.min)
    return [ranks] if logits.itemsize == 2 else [ranks >> 16, ranks & 0xFFFF]


def _leading(ranks: list[Tensor], mass: Tensor, needed: Tensor) -> Tensor:
    """Whether a token is among the fewest best ones whose mass reaches `needed`, or ties with one of them.

    This is a radix selection: a histogram of the mass over one digit finds the digit at which it is reached.
    """
    digit, *finer = ranks
    running = mass.new_zeros(len(mass), 1 << 16).scatter_add_(1, digit, mass).view(-1, 256, 256).cumsum(2)
    running[:, 1:] += running[:, :-1, -1].cumsum(1)[..., None]
    edge = torch.searchsorted(running.flatten(1), needed)
    if not finer:
        return digit <= edge
    ahead, tied = digit < edge, digit == edge
    return ahead | tied & _leading(finer, mass * tied, needed - (mass * ahead).sum(1, keepdim=True))


def _draw(weights: Tensor, counters: Tensor, out: Tensor) -> None:
    """Draw a block of `weights` [rows, blocks, _BLOCK], then a token in it.

    Each is a race, won by the largest weight over an exponential variate. Unlike a search of the running sum, a race
    seldom changes its winner when the logits are rounded differently, as they are in another batch.
    """
    blocks = weights.shape[1]
    for_block, for_token = _uniform(counters, blocks + _BLOCK).log_().split([blocks, _BLOCK], 1)  # all negative
    block = (weights.sum(2) / for_block).argmin(1)
    tokens = weights.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0]
    torch.add((tokens / for_token).argmin(1), block, alpha=_BLOCK, out=out)


def _uniform(counters: Tensor, count: int) -> Tensor:
    """[rows, count] in (0, 1), by SplitMix64 with signed shifts. It has no state, so rows cannot affect each other."""
    x = torch.add(counters[:, None], torch.arange(count, device=counters.device), alpha=_GOLDEN)
    x = (x ^ x >> 30) * _MIX_1
    x = (x ^ x >> 27) * _MIX_2
    return (x >> 41).float().add_(2**22 + 0.5).mul_(2**-23)
