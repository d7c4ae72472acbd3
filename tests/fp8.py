"""FP8 in float64, from the definition of its bits. It shares nothing with the package, nor with torch's casts."""

import torch

from tests.reference import attend, offsets, paginate

NVIDIA, AMD = ENCODINGS = torch.float8_e4m3fn, torch.float8_e4m3fnuz
LARGEST, EXPONENT_BIAS, GAIN = {NVIDIA: 448, AMD: 240}, {NVIDIA: 7, AMD: 8}, {NVIDIA: 256, AMD: 128}


def rounded(x, encoding):
    """To the nearest number with three bits after its leading one, ties to even."""
    x = x.double().clamp(-LARGEST[encoding], LARGEST[encoding])
    leading = (x.view(torch.int64) & 0x7FF << 52).view(torch.float64)  # a GPU's powers are inexact
    step = leading.clamp(min=2.0 ** (1 - EXPONENT_BIAS[encoding])) / 8
    return (x / step).round() * step


def by_token(x):
    """Each row rounded, with the scale that makes its largest element 448."""
    scale = x.double().abs().amax(-1, keepdim=True) / 448
    return (rounded(x / scale, NVIDIA) * scale).to(x.dtype)


def attend_in_fp8(q, k, v, encoding, **options):
    """For q, k and v that are rounded already: the output with its weights rounded, and the log-sum-exp."""
    eye = torch.eye(k.shape[-3], device=k.device)[:, None].expand(*k.shape[:-1], -1)
    weights, lse = attend(q, k, eye, **options)  # [..., queries, heads, keys]
    unit = weights.amax(-1, keepdim=True).clamp(min=1e-300) / GAIN[encoding]
    v = v.double().repeat_interleave(q.shape[-2] // k.shape[-2], -2)
    return torch.einsum("...qhk,...khd->...qhd", rounded(weights / unit, encoding) * unit, v), lse


def run(on, layout, sequences, dtypes, page_size=16, **options):
    """Sequences of numbers that `dtypes` hold, laid out. Returns (out, lse) for each."""
    (qs, ks, vs), options = zip(*sequences, strict=True), options | {"return_lse": True}
    q_lens, join = [len(q) for q in qs], torch.stack if layout == "dense" else torch.cat
    q, k, v = join(qs).to(dtypes[0]), join(ks).to(dtypes[1]), join(vs).to(dtypes[1])
    if layout == "dense":
        return zip(*on.dense(q, k, v, **options), strict=True)
    cu_q, cu_k = offsets(q_lens, on.device), offsets([len(k) for k in ks], on.device)
    if layout == "ragged":
        out, lse = on.ragged(q, k, v, cu_q, cu_k, **options)
    else:
        k, v, *indices = paginate(ks, vs, page_size)  # with NaN in every unused row
        cu_q = None if layout == "decode" else cu_q
        out, lse = on.paged(q, k.to(dtypes[1]), v.to(dtypes[1]), *indices, cu_seqlens_q=cu_q, **options)
    return zip(out.split(q_lens), lse.split(q_lens, 1), strict=True)
