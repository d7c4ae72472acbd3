"""FP8 in float64, from the definition of its bits. It shares nothing with the package, nor with torch's casts."""

import torch

from tests.reference import attend

NVIDIA, AMD = ENCODINGS = torch.float8_e4m3fn, torch.float8_e4m3fnuz
LARGEST, EXPONENT_BIAS, GAIN = {NVIDIA: 448, AMD: 240}, {NVIDIA: 7, AMD: 8}, {NVIDIA: 256, AMD: 128}


def rounded(x, encoding):
    """To the nearest number with three bits after its leading one, ties to even."""
    x = x.double().clamp(-LARGEST[encoding], LARGEST[encoding])
    step = 2 ** (x.abs().log2().floor().clamp(min=1 - EXPONENT_BIAS[encoding]) - 3)
    return (x / step).round() * step


def attend_in_fp8(q, k, v, encoding, **options):
    """For q, k and v that are rounded already: the output with its weights rounded, and the log-sum-exp."""
    eye = torch.eye(k.shape[-3], device=k.device)[:, None].expand(*k.shape[:-1], -1)
    weights, lse = attend(q, k, eye, **options)  # [..., queries, heads, keys]
    unit = weights.amax(-1, keepdim=True).clamp(min=1e-300) / GAIN[encoding]
    v = v.double().repeat_interleave(q.shape[-2] // k.shape[-2], -2)
    return torch.einsum("...qhk,...khd->...qhd", rounded(weights / unit, encoding) * unit, v), lse
