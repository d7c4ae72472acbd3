"""Attention in float64, written for clarity and sharing nothing with the package."""

import torch


def attend(
    q,
    k,
    v,
    *,
    causal=False,
    window=None,
    scale=None,
    mask=None,
    bias=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    dropout=0.0,
    kept=None,
    dtype=torch.float64,
):
    """One sequence or a batch, [..., length, heads, dim]. Returns the output and the log-sum-exp [..., heads, queries].

    Dropout keeps the weights where `kept` is true. Autograd gives the gradients, and an empty row adds nothing to them.
    With a 16-bit `dtype` this is PyTorch's own low-precision answer, whose error sets the tolerance.
    """
    queries, heads, dim = q.shape[-3:]
    keys, kv_heads = k.shape[-3:-1]
    k, v = (x.to(dtype).repeat_interleave(heads // kv_heads, -2) for x in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q.to(dtype) * (dim**-0.5 if scale is None else scale), k)
    ahead = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.double()[..., None, None] * ahead.abs()).to(dtype)
    left, right = window or (None, None)
    for hidden in (
        causal and ahead > 0,
        left is not None and ahead < -left,
        right is not None and ahead > right,
        mask is not None and ~mask,
    ):
        if hidden is not False:
            scores = scores.masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(dtype)[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)[..., :keys].to(dtype)
    if dropout:
        weights = weights * kept * (1 / (1 - dropout) if dropout < 1 else 0)
    lse = scores.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)
    return torch.einsum("...hqk,...khd->...qhd", weights, v), lse


def survivors(seed, sequence, heads, queries, keys, dropout, device):
    """The weights [heads, queries, keys] that dropout keeps: a 32-bit hash of each one's place, against a threshold."""

    def mix(x):
        x = x % 2**32
        for shift, factor in (16, 0x7FEB352D), (15, 0x846CA68B):
            x = x ^ (x >> shift)
            x = (x * (factor % 2**16) + x * (factor // 2**16) % 2**16 * 2**16) % 2**32  # by halves, to stay in int64
        return x

    head, query, key = (torch.arange(n, device=device) for n in (heads, queries, keys))
    stream = mix(mix(seed + sequence) + head)
    return mix(stream[:, None, None] + query[:, None] * 0x85EBCA6B + key * 0x9E3779B9) // 2 >= round(dropout * 2**31)


def attend_each(sequences, *, seed=None, **options):
    """`attend` on each (q, k, v), with its own part of the options that have an axis for the batch."""
    results = []
    for i, (q, k, v) in enumerate(sequences):
        own = dict(options)
        for name, axes in ("mask", 4), ("bias", 4), ("alibi_slopes", 2):
            if (x := own.get(name)) is not None and x.ndim == axes:
                own[name] = x[i if len(x) > 1 else 0]
        if own.get("dropout"):
            own["kept"] = survivors(seed, i, q.shape[1], len(q), len(k), own["dropout"], q.device)
        results.append(attend(q, k, v, **own))
    return results


def differentiate(compute, sequences, d_outs, d_lses=None, *, wide=False, before_backward=None, **options):
    """The results of `compute(sequences, **options)` and their gradients, by name. `wide` makes the leaves float64.

    Each is a list: "out", "lse", "d_q", "d_k" and "d_v" by sequence, and "d_bias" and "d_sinks" of one tensor.
    """

    def leaf(x):
        return (x.double() if wide else x).detach().requires_grad_()

    sequences = [[leaf(x) for x in sequence] for sequence in sequences]
    learned = {name: leaf(options[name]) for name in ("bias", "sinks") if name in options}
    outs, lses = zip(*compute(sequences, **options | learned), strict=True)
    leaves = dict(zip(("d_q", "d_k", "d_v"), zip(*sequences, strict=True), strict=True))
    leaves |= {f"d_{name}": [x] for name, x in learned.items()}
    if before_backward:
        before_backward()
    results, upstream = ([*outs, *lses], [*d_outs, *d_lses]) if d_lses else (outs, d_outs)
    gradients = iter(torch.autograd.grad(results, [x for group in leaves.values() for x in group], upstream))
    found = {name: [next(gradients) for _ in group] for name, group in leaves.items()}
    return {"out": [x.detach() for x in outs], "lse": [x.detach() for x in lses], **found}


def assert_near(name, ours, exact, theirs, times=2, floor=1e-6):
    """`ours` may be `times` as far from float64 as PyTorch's own result, plus its own last rounding."""
    assert ours.shape == exact.shape, name
    if exact.numel():
        rounding = torch.finfo(ours.dtype).eps * exact.abs().max() / 2
        allowed, error = times * (theirs - exact).abs().max() + rounding + floor, (ours - exact).abs().max()
        assert error <= allowed, f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed"


def assert_gradient(name, ours, exact, theirs, noise=0):
    """Gradients are long sums, and in fp32 their order alone moves the last three bits of the largest."""
    assert_near(name, ours, exact, theirs, 3, noise + 1e-6 * max(exact.abs().max(), 1) if exact.numel() else 0)


def noise_of_sinks(exact, d_outs, sinks):
    """What the last rounding of the outputs may add to the sinks' gradient, at about five standard deviations.

    That gradient is one number for each head, too few for PyTorch's error to be a steady measure.
    """
    out, d_out, lse = torch.cat(exact["out"]), torch.cat(d_outs), torch.cat(exact["lse"], 1)
    terms = (sinks - lse.T).exp()[..., None] * out * d_out
    return torch.finfo(d_out.dtype).eps * terms.norm(dim=(0, 2)).max()


def assert_lse(lse, exact, atol=1e-4):
    assert lse.dtype == torch.float32
    torch.testing.assert_close(lse.double(), exact, atol=atol, rtol=1e-5)


def assert_attention(out, q, k, v, lse=None, **options):
    exact, exact_lse = attend(q, k, v, **options)
    assert out.dtype == q.dtype
    assert_near("out", out, exact, attend(q, k, v, dtype=q.dtype, **options)[0])
    if lse is not None:
        assert_lse(lse, exact_lse)


def paginate(keys, values, page_size, spare=3):
    """Lay sequences [length, kv_heads, dim] over shuffled pages, with NaN in every unused row.

    Returns k_pages, v_pages, page_table and kv_lens. Gradients flow back through it.
    """
    counts, device = [-(-len(k) // page_size) for k in keys], keys[0].device
    order = torch.randperm(sum(counts) + spare, generator=torch.Generator().manual_seed(0)).flip(0)
    table, slots = torch.full((len(keys), max(*counts, 1)), order[0]), []
    for row, pages, k in zip(table, order[1 : 1 + sum(counts)].split(counts), keys, strict=True):
        row[: len(pages)] = pages
        slots.append((pages[:, None] * page_size + torch.arange(page_size)).flatten()[: len(k)])

    def lay(sequences):
        rows = sequences[0].new_full((len(order) * page_size, *sequences[0].shape[1:]), torch.nan)
        return rows.index_copy(0, torch.cat(slots).to(device), torch.cat(sequences)).unflatten(0, (-1, page_size))

    lens = torch.tensor([len(k) for k in keys], dtype=torch.int32, device=device)
    return lay(keys), lay(values), table.to(device, torch.int32), lens


def offsets(lengths, device="cpu"):
    return torch.tensor([0, *lengths], device=device).cumsum(0, dtype=torch.int32)
