"""Dense pieces of an attention problem: how to cut one out, and what its options add to its scores."""

from typing import NamedTuple

import torch
from torch import Tensor

from fuselane.kernels.problems import Attention

Result = tuple[Tensor, Tensor]  # output [batch, queries, heads, dim]; log-sum-exp [batch, queries, heads]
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


class Block(NamedTuple):
    problem: Attention  # read as dense, whatever its index tensors say
    position: int  # where the first query stands among these keys
    # For dropout, int32 [batch, 3]: each sequence's number, and those of its first query and key in this block.
    origins: Tensor | None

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

    @property
    def band(self) -> tuple[int, int]:
        """Query i sees keys i + low to i + high. A bound that hides nothing is 1 - queries, or keys - 1."""
        problem, position = self.problem, self.position
        low, high = 1 - problem.q.shape[1], problem.k.shape[1] - 1
        return (
            low if problem.left is None else max(low, position - problem.left),
            high if problem.right is None else min(high, position + problem.right),
        )

    @property
    def banded(self) -> bool:
        """Whether the window hides any key from any query."""
        return self.band != (1 - self.problem.q.shape[1], self.problem.k.shape[1] - 1)

    @property
    def bare(self) -> bool:
        """Whether nothing but the window is added to the scores."""
        return self.problem.mask is None and self.problem.bias is None and self.problem.alibi_slopes is None

    @property
    def triangular(self) -> bool:
        """Whether torch's `is_causal` says all there is to add to the scores."""
        queries, keys = self.problem.q.shape[1], self.problem.k.shape[1]
        return self.bare and queries == keys > 1 and self.band == (1 - queries, 0)

    def addend(self) -> Tensor | None:
        """Bias and ALiBi, with -inf where a key is hidden: [batch, heads, queries, keys], where any may be 1."""
        problem, wide, device = self.problem, accumulator(self.problem), self.problem.q.device
        queries, keys, visible = problem.q.shape[1], problem.k.shape[1], problem.mask
        addend = None if problem.bias is None else problem.bias.to(wide)
        if problem.alibi_slopes is not None:
            positions = torch.arange(self.position, self.position + queries, device=device)
            distances = (positions[:, None] - torch.arange(keys, device=device)).abs_().to(wide)
            penalty = problem.alibi_slopes[:, :, None, None] * distances.neg_()
            addend = penalty if addend is None else addend + penalty
        if self.banded:
            low, high = self.band
            band = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=device).triu_(low).tril_(high)
            visible = band if visible is None else visible & band
        if visible is None:
            return addend
        return torch.where(visible, problem.q.new_zeros((), dtype=wide) if addend is None else addend, -torch.inf)


def accumulator(problem: Attention) -> torch.dtype:
    """The dtype of scores and sums."""
    return torch.float64 if problem.q.dtype is torch.float64 else torch.float32


def blank(problem: Attention) -> Result:
    rows = problem.q.shape[:3]
    out = problem.q.new_zeros(*rows, problem.v.shape[3])
    return out, out.new_full(rows, -torch.inf, dtype=accumulator(problem))


def fresh(x: Tensor) -> Tensor:
    """A contiguous, aligned copy."""
    return x.clone(memory_format=torch.contiguous_format)
