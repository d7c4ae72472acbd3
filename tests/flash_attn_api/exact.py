"""flash-attn's conventions in float64, sharing nothing with the package."""

import torch


def attend(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, softmax_scale=None):
    """[..., length, heads, dim]. Returns the output and the log-sum-exp, which is +inf for a row that sees no key."""
    (queries, heads, dim), (keys, kv_heads) = q.shape[-3:], k.shape[-3:-1]
    k, v = (x.double().repeat_interleave(heads // kv_heads, -2) for x in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q.double(), k) * (softmax_scale or dim**-0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    ahead = (torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]).to(q.device)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * ahead.abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    weights = scores.masked_fill(hidden, -1e30).softmax(-1).masked_fill(hidden, 0)
    lse = scores.masked_fill(hidden, -torch.inf).logsumexp(-1).masked_fill(hidden.all(-1), torch.inf)
    return torch.einsum("...hqk,...khd->...qhd", weights, v), lse


def tables(length, pairs, like):
    angles = torch.rand(length, pairs) * 7
    return angles.cos().to(like), angles.sin().to(like)


def rotate(x, cos, sin, positions, interleaved):
    """x [..., heads, dim] as complex numbers, each multiplied by that of its token's position [...]."""
    pairs, out = cos.shape[1], x.double().clone()
    real = torch.arange(pairs) * (2 if interleaved else 1)
    imaginary = real + (1 if interleaved else pairs)
    turn = torch.complex(cos.double(), sin.double())[positions][..., None, :]
    turned = torch.complex(out[..., real], out[..., imaginary]) * turn
    out[..., real], out[..., imaginary] = turned.real, turned.imag
    return out


def assert_near(found, exact, roundings=4):
    """Within some roundings of the largest value. fp32 gets more of them, since its sums are no wider than it."""
    eps = torch.finfo(found.dtype).eps * (4 if found.dtype == torch.float32 and roundings > 1 else 1)
    largest = exact.detach().abs().max().item() if exact.numel() else 0
    torch.testing.assert_close(found.double(), exact.double(), rtol=0, atol=roundings * eps * largest)


def assert_lse(found, exact):
    assert found.dtype == torch.float32
    torch.testing.assert_close(found.double(), exact, rtol=0, atol=2e-3 if found.is_cuda else 1e-5)
