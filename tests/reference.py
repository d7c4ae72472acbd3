"""Attention in float64, written for clarity and sharing nothing with the package."""

import torch


def attend(q, k, v, *, causal=False, window=None, scale=None, dtype=torch.float64):
    """One sequence or a batch, [..., length, heads, dim]. Returns the output and the log-sum-exp [..., heads, queries].

    With a 16-bit `dtype` this is PyTorch's own low-precision answer, whose error sets the tolerance.
    """
    queries, heads, dim = q.shape[-3:]
    keys, kv_heads = k.shape[-3:-1]
    k, v = (x.to(dtype).repeat_interleave(heads // kv_heads, -2) for x in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q.to(dtype) * (dim**-0.5 if scale is None else scale), k)
    ahead = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
    left, right = window or (None, None)
    for hidden in (causal and ahead > 0, left is not None and ahead < -left, right is not None and ahead > right):
        if hidden is not False:
            scores = scores.masked_fill(hidden, -torch.inf)
    weights = scores.softmax(-1).nan_to_num(0.0)
    return torch.einsum("...hqk,...khd->...qhd", weights, v), scores.logsumexp(-1)


def assert_attention(out, q, k, v, lse=None, **options):
    """`out` may be twice as far from float64 as PyTorch is in the same dtype, plus its own last rounding."""
    exact, exact_lse = attend(q, k, v, **options)
    assert out.shape == exact.shape
    assert out.dtype == q.dtype
    if exact.numel():
        theirs = (attend(q, k, v, dtype=q.dtype, **options)[0] - exact).abs().max()
        allowed = 2 * theirs + torch.finfo(q.dtype).eps * exact.abs().max() / 2 + 1e-6
        error = (out - exact).abs().max()
        assert error <= allowed, f"off by {error:.3g}, where {allowed:.3g} is allowed"
    if lse is not None:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.double(), exact_lse, atol=1e-4, rtol=1e-5)


def paginate(keys, values, page_size, spare=3):
    """Lay sequences [length, kv_heads, dim] over shuffled pages, with NaN in every unused row.

    Returns k_pages, v_pages, page_table and kv_lens.
    """
    counts = [-(-len(k) // page_size) for k in keys]
    order = torch.randperm(sum(counts) + spare, generator=torch.Generator().manual_seed(0)).tolist()
    pages = keys[0].new_full((2, len(order), page_size, *keys[0].shape[1:]), torch.nan)
    table = torch.full((len(keys), max(*counts, 1)), order.pop(), dtype=torch.int32)
    for i, pair in enumerate(zip(keys, values, strict=True)):
        for j in range(counts[i]):
            table[i, j] = page = order.pop()
            rows = torch.stack([x[j * page_size : (j + 1) * page_size] for x in pair])
            pages[:, page, : rows.shape[1]] = rows
    lens = torch.tensor([len(k) for k in keys], dtype=torch.int32)
    return pages[0], pages[1], table.to(pages.device), lens.to(pages.device)


def offsets(lengths, device="cpu"):
    return torch.tensor([0, *lengths], device=device).cumsum(0, dtype=torch.int32)
