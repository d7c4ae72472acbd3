"""Dense pieces of an attention problem: how to cut one out, and what its options add to its scores."""

from typing import NamedTuple

import torch
from torch import Tensor

from fuselane.kernels.problems import Attention

# The output [batch, queries, heads, dim] and, if the problem asks, the log-sum-exp [batch, queries, heads].
Result = tuple[Tensor, Tensor | None]
Triple = tuple[Tensor, Tensor, Tensor]  # the gradients of q, k and v


class Cut(NamedTuple):
    sequences: slice
    queries: slice
    keys: slice

    def of_queries(self, x: Tensor) -> Tensor:
        return x[self.sequences, self.queries]

    def of_keys(self, x: Tensor) -> Tensor:
        return x[self.sequences, self.keys]

    def of_scores(self, x: Tensor | None) -> Tensor | None:
        """From [batch, heads, queries, keys]. An axis of size 1 is broadcast, so it stays."""
        if x is None:
            return None
        axes = zip((self.sequences, slice(None), self.queries, self.keys), x.shape, strict=True)
        return x[tuple(slice(None) if size == 1 else part for part, size in axes)]


class Upstream(NamedTuple):
    """What the backward pass is given for each query. Every tensor starts with the axes [batch, queries, heads]."""

    out: Tensor
    d_out: Tensor
    lse: Tensor
    d_lse: Tensor | None

    def cut(self, cut: Cut) -> "Upstream":
        out, d_out, lse = map(cut.of_queries, self[:3])
        return Upstream(out, d_out, lse, None if self.d_lse is None else cut.of_queries(self.d_lse))


class Block:
    """A problem that is read as dense, whatever its index tensors say.

    The first query stands at `position` among these keys. Dropout needs `origins`, int32 [batch, 3]: each sequence's
    number, and those of its first query and key in this block.
    """

    def __init__(self, problem: Attention, position: int, origins: Tensor | None):
        self.problem, self.position, self.origins = problem, position, origins
        self.batch, self.queries, self.heads, dim = problem.q.shape
        _, self.keys, self.kv_heads, value_dim = problem.v.shape
        self.widest = max(dim, value_dim)
        # Query i sees keys i + low to i + high.
        first, last = 1 - self.queries, self.keys - 1
        self.low = first if problem.left is None else max(first, position - problem.left)
        self.high = last if problem.right is None else min(last, position + problem.right)
        self.banded = self.low > first or self.high < last  # the window hides something
        # Whether there is nothing to add to the scores, or only the triangle that torch's `is_causal` stands for.
        self.plain = (
            problem.mask is None
            and problem.bias is None
            and problem.alibi_slopes is None
            and (not self.banded or (self.low == first and self.high == 0 and self.queries == self.keys))
        )

    @classmethod
    def whole(cls, problem: Attention) -> "Block":
        origins = None
        if problem.seed is not None:
            origins = problem.seed.new_zeros(len(problem.q), 3)
            origins[:, 0] = torch.arange(len(origins), device=origins.device)
        return cls(problem, problem.k.shape[1] - problem.q.shape[1], origins)

    def cut(self, cut: Cut) -> "Block":
        problem, slopes, origins = self.problem, self.problem.alibi_slopes, None
        if self.origins is not None and problem.seed is not None:
            origins = self.origins[cut.sequences].clone()
            origins[:, 1].add_(cut.queries.start)
            origins[:, 2].add_(cut.keys.start)
        part = problem._replace(
            q=cut.of_queries(problem.q),
            k=cut.of_keys(problem.k),
            v=cut.of_keys(problem.v),
            mask=cut.of_scores(problem.mask),
            bias=cut.of_scores(problem.bias),
            alibi_slopes=slopes if slopes is None or len(slopes) == 1 else slopes[cut.sequences],
        )
        return Block(part, self.position + cut.queries.start - cut.keys.start, origins)

    def addend(self) -> Tensor | None:
        """Bias and ALiBi, with -inf where a key is hidden: [batch, heads, queries, keys], where any may be 1."""
        problem, wide, device = self.problem, accumulator(self.problem), self.problem.q.device
        queries, keys, visible = self.queries, self.keys, problem.mask
        addend = None if problem.bias is None else problem.bias.to(wide)
        if problem.alibi_slopes is not None:
            positions = torch.arange(self.position, self.position + queries, device=device)
            distances = (positions[:, None] - torch.arange(keys, device=device)).abs_().to(wide)
            penalty = problem.alibi_slopes[:, :, None, None] * distances.neg_()
            addend = penalty if addend is None else addend + penalty
        if self.banded:
            band = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device).triu_(self.low).tril_(self.high)
            visible = band if visible is None else visible & band
        if visible is None:
            return addend
        return torch.where(visible, problem.q.new_zeros((), dtype=wide) if addend is None else addend, -torch.inf)


def accumulator(problem: Attention) -> torch.dtype:
    """The dtype of scores and sums."""
    return torch.float64 if problem.q.dtype is torch.float64 else torch.float32


def blank(problem: Attention) -> Result:
    rows = problem.q.shape[:3]
    out = problem.q.new_zeros(*rows, problem.v.shape[3], dtype=problem.out_dtype)
    return out, out.new_full(rows, -torch.inf, dtype=accumulator(problem)) if problem.return_lse else None


def fresh(x: Tensor) -> Tensor:
    """A contiguous, aligned copy."""
    return x.clone(memory_format=torch.contiguous_format)
