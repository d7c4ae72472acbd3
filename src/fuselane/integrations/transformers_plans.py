"""What one of transformers' masks comes to in fuselane's terms. A plan is made once, and serves every layer."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fuselane.ops.options import Window

# A ragged call costs the host one more launch and a dozen views. A GPU wins that back from about this many scores a
# head, unless there are so few queries that the dense call would split the keys among its processors.
_RAGGED_SCORES, _RAGGED_QUERIES = 1 << 22, 17


class Sequences(NamedTuple):
    """Offsets into queries and keys whose batch and length axes are flattened into one."""

    q: Tensor
    k: Tensor
    # Set if all keys between batch rows belong to sequences with no queries: the batch row of each offset in `k`.
    rows: Tensor | None = None
    spread: dict[int, Tensor] | None = None  # `k` again, by the size of a gap between rows

    def flatten(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Keys and values [batch, length, heads, dim] as [tokens, heads, dim], and their offsets.

        A cache is stored as [batch, heads, length, dim], so its rows lie many tokens apart. Those tokens can pass for
        more padding, which saves a copy.
        """
        if self.rows is None or self.spread is None or not (gap := _gap(k, v)):
            return k.flatten(0, 1), v.flatten(0, 1), self.k
        if gap not in self.spread:
            self.spread[gap] = self.k.add(self.rows, alpha=gap)
        tokens = len(k) * (k.shape[1] + gap) - gap
        k, v = (x.as_strided((tokens, *x.shape[2:]), x.stride()[1:]) for x in (k, v))
        return k, v, self.spread[gap]

    def as_mask(self, batch: int, queries: int, keys: int) -> Tensor:
        """[batch, 1, queries, keys], true within a sequence."""

        def owners(offsets: Tensor, length: int) -> Tensor:
            return torch.bucketize(torch.arange(batch * length, device=offsets.device), offsets, right=True)

        return owners(self.q, queries).view(batch, 1, queries, 1) == owners(self.k, keys).view(batch, 1, 1, keys)


class Plan(NamedTuple):
    """If both `mask` and `sequences` are set, they agree on every real token and a call needs only one."""

    causal: bool = False
    window: Window | None = None
    keys: int | None = None  # if set, later keys are unused cache, and the last query lines up with the last of these
    mask: Tensor | None = None
    sequences: Sequences | None = None
    may_be_packed: bool = False  # whole sequences with no padding mask, which position ids may yet divide

    def padded(self, real: Tensor, queries: int) -> "Plan":
        """Hide the keys that are false in `real` [batch, keys]. This waits for a GPU once."""
        batch, keys = real.shape
        large = queries > 1 if real.is_cpu else queries >= _RAGGED_QUERIES and batch * queries * keys >= _RAGGED_SCORES
        # Dropping keys from a row's end moves its diagonal, unless the queries there go too.
        if not large or not keys or (self.window and not self.causal):
            return self if real.all() else self._replace(mask=real[:, None, None])
        flags = real.cpu().numpy()
        if flags.all():
            return self
        return self._replace(mask=real[:, None, None], sequences=_runs(flags, queries, self.causal, real.device))

    def packed(self, starts: np.ndarray, device: torch.device | str) -> "Plan":
        """Begin a sequence with each row, and at each later token that is true in `starts` [batch, length - 1]."""
        if not starts.any():
            return self._replace(may_be_packed=False)
        firsts = np.insert(starts, 0, True, axis=1)
        offsets = _upload(np.append(np.flatnonzero(firsts), firsts.size), device)
        return self._replace(sequences=Sequences(offsets, offsets), may_be_packed=False)


def _runs(real: np.ndarray, queries: int, causal: bool, device: torch.device) -> Sequences | None:
    """Three sequences a row: padded queries alone, padded keys alone, then the real tokens. None if rows have holes."""
    batch, keys = real.shape
    k_starts, counts = real.argmax(1), real.sum(1)
    k_ends = k_starts + counts
    if ((k_ends != keys - real[:, ::-1].argmax(1)) & (counts > 0)).any():
        return None
    rows = np.arange(batch)
    if causal:
        q_starts, q_ends = (np.maximum(x - (keys - queries), 0) + rows * queries for x in (k_starts, k_ends))
    else:  # this may be cross-attention, even at equal lengths, where the keys' padding says nothing of the queries
        q_starts, q_ends = rows * queries, (rows + 1) * queries
    q = np.stack([q_starts, q_starts, q_ends], 1).ravel()[1:]
    k = (np.stack([k_starts, k_ends, k_ends], 1) + rows[:, None] * keys).ravel()[:-1]
    return Sequences(_upload(q, device), _upload(k, device), _upload(rows.repeat(3)[:-1], device), {})


def _gap(k: Tensor, v: Tensor) -> int:
    """How many tokens would fit between one batch row and the next. 0 unless a view can span them in both."""
    # Such a view overlaps itself, so its gradient, or a copy in another dtype, would be many times the size of k.
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not k.stride(1):
        return 0
    if torch.is_autocast_enabled(device := k.device.type) and {k.dtype, v.dtype} != {torch.get_autocast_dtype(device)}:
        return 0
    pitch = k.stride(0) // k.stride(1)
    fits = all(x.stride(0) == pitch * x.stride(1) for x in (k, v)) and len(k) * pitch < 1 << 30
    return max(pitch - k.shape[1], 0) if fits else 0


def _upload(offsets: np.ndarray, device: torch.device | str) -> Tensor:
    return torch.from_numpy(offsets.astype(np.int32)).to(device)
