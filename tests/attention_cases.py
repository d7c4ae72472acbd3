"""Inputs for the attention tests."""

import pytest
import torch

from tests.interpreter import INTERPRETED

uninterpreted = pytest.mark.skipif(INTERPRETED, reason="too slow for the interpreter")
OPTIONS = ("mask", "bias", "softcap", "alibi_slopes", "sinks", "dropout")
PACKED_OPTIONS = OPTIONS[2:]  # those that ragged and paged batches take too


def compiled(*values):
    """A case that the interpreter skips."""
    return pytest.param(*values, marks=uninterpreted)


def length(rng, most):
    """Often on or beside the edge of a tile."""
    return min(most, rng.choice([rng.randint(1, most), rng.choice([16, 32, 64, 128, 256]) + rng.randint(-1, 1)]))


def draw(rng, layout, most):
    """(queries, keys) of a few sequences."""
    if layout == "decode":
        return [(1, length(rng, 3 * most)) for _ in range(rng.randint(1, 4))]
    queries = [length(rng, most) for _ in range(rng.randint(1, 3))]
    pairs = [(n, rng.choice([n, length(rng, most)])) for n in queries]
    return pairs[:1] * len(pairs) if layout == "dense" else pairs


def options_for(names, sequences):
    """Values that change the result a good deal, and that differ from sequence to sequence where they can."""
    q, k, _ = sequences[0]
    batch, heads, device = len(sequences), q.shape[1], q.device
    makers = {
        "mask": lambda: torch.rand(batch, heads, len(q), len(k), device=device) < 0.7,
        "bias": lambda: torch.randn(batch, heads, len(q), len(k), device=device, dtype=q.dtype),
        "softcap": lambda: 2.0,
        "alibi_slopes": lambda: torch.rand(batch, heads, device=device) ** 3 / 4,
        "sinks": lambda: 3 + torch.randn(heads, device=device, dtype=torch.promote_types(q.dtype, torch.float32)),
        "dropout": lambda: 0.3,
    }
    return {name: makers[name]() for name in names}


def dirty_the_allocator(*likes):
    """Make it likely that the next tensors of these sizes start out as NaN."""
    held = [x.new_full(x.shape, torch.nan) for x in likes for _ in range(3)]
    held.clear()
