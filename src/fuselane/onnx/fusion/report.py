"""What `fuse` did."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Outcome:
    """One layer, by the name of its softmax or fused node in the source."""

    name: str
    # The operator that it became, or None if it was skipped.
    operator: str | None
    # Why it was skipped, or why a LLaMA-style layer did not become GroupQueryAttention.
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Comparison:
    """One run of both graphs."""

    name: str
    batch: int
    new: int
    past: int
    # The largest difference at a real token, as a share of the largest value in its output.
    difference: float
    source_seconds: float | None
    fused_seconds: float | None


@dataclass(frozen=True, slots=True)
class Report:
    layers: list[Outcome]
    comparisons: list[Comparison]

    @property
    def found(self) -> int:
        return len(self.layers)

    @property
    def fused(self) -> int:
        return sum(layer.operator is not None for layer in self.layers)
