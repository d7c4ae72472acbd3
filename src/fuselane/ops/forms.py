"""What a quantizer puts in the place of a model's attention: a form that measures it, or one that runs it in FP8.

Both stand in for `operators.run`. The engine takes only the scales of the second, and rounds as it fills its cache.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fuselane.kernels.problems import Attention
from fuselane.ops.casts import narrow
from fuselane.ops.dispatch import Results
from fuselane.ops.operators import run

# No kernel reports a row's top score, but lse(scores * n) / n exceeds it by log(keys) / n at most.
_SHARPNESS = 2.0**14
_HIDING = -9984  # additive masks use -1e4, which bfloat16 rounds to this, or less


class Maxima(NamedTuple):
    """Largest magnitudes. They are raw, so they hold for any encoding and any way of choosing scales."""

    q: float
    k: float
    v: float
    probabilities: float
    output: float


class Measuring:
    """Attention as it was, which keeps the maxima of all its calls on the device. NaN is kept too."""

    def __init__(self) -> None:
        self._peaks: Tensor | None = None

    def maxima(self) -> Maxima | None:
        """None if no call has had a query and a key."""
        return None if self._peaks is None else Maxima(*self._peaks.tolist())

    def __call__(self, problem: Attention) -> Results:
        out, lse = run(problem._replace(return_lse=True))
        assert lse is not None
        if out.numel() and problem.k.numel():
            with torch.no_grad():
                k, v = (_magnitudes_in_sight(problem, x) for x in (problem.k, problem.v))
                parts = problem.q, k, v, _top_probabilities(problem, lse), out
                peaks = torch.stack([x.abs().amax().float() for x in parts])
                self._peaks = peaks if self._peaks is None else peaks.maximum(self._peaks.to(peaks.device))
        return out, lse if problem.return_lse else None


class Fp8:
    """Attention over keys and values in FP8. With `products`, its queries and probabilities are FP8 too."""

    def __init__(self, scales: tuple[float, float, float], dtype: torch.dtype, products: bool, device: torch.device):
        self.dtype = dtype
        q, k, v = torch.tensor(scales, dtype=torch.float32, device=device).split(1)
        self._scales = q if products else None, k, v

    def __call__(self, problem: Attention) -> Results:
        q_scale, k_scale, v_scale = self.scales_on(problem.q.device)
        if q_scale is not None:
            q = narrow(problem.q, q_scale, self.dtype)
            problem = problem._replace(q=q, q_scale=q_scale, out_dtype=problem.q.dtype)
        k, v = narrow(problem.k, k_scale, self.dtype), narrow(problem.v, v_scale, self.dtype)
        return run(problem._replace(k=k, v=v, k_scale=k_scale, v_scale=v_scale))

    def scales_on(self, device: torch.device) -> tuple[Tensor | None, Tensor, Tensor]:
        """Those of q, k and v follow the inputs. As a module's buffers they would also follow it into 16 bits."""
        q, k, v = self._scales
        if k.device != device:
            self._scales = None if q is None else q.to(device), k.to(device), v.to(device)
        return self._scales


Form = Measuring | Fp8


def _magnitudes_in_sight(problem: Attention, x: Tensor) -> Tensor:
    """The largest of each key or value. A cache's unused rows, and keys hidden from every query, count as 0."""
    if problem.page_table is not None and problem.kv_lens is not None:
        rows = x[problem.page_table.clamp(0, len(x) - 1)].flatten(1, 2).abs().amax((2, 3))
        return rows.where(torch.arange(rows.shape[1], device=x.device) < problem.kv_lens[:, None], 0)
    rows = x.abs().amax((2, 3))
    if problem.mask is not None:
        rows = rows.where(problem.mask.any((1, 2)), 0)
    if problem.bias is not None:
        rows = rows.where(problem.bias.amax((1, 2)) > _HIDING, 0)
    return rows


def _top_probabilities(problem: Attention, lse: Tensor) -> Tensor:
    """Each row's, and 0 where it sees nothing. For scores with no cap, slopes or sinks."""
    bias = None if problem.bias is None else problem.bias.float() * _SHARPNESS
    sharp = problem._replace(scale=problem.scale * _SHARPNESS, bias=bias, dropout=0.0, seed=None, return_lse=True)
    _, top = run(sharp)
    assert top is not None
    return (top / _SHARPNESS - lse).exp_().nan_to_num_(0).clamp_(max=1)
