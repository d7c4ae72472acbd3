"""Masks, biases, soft caps, ALiBi, sinks and dropout against float64, in both directions.

Kernels are compiled apart for a mask or bias whose rows are aligned. Most lengths here are odd, so few are compiled.
"""

import itertools
import random

import pytest
import torch

from tests.attention_cases import OPTIONS, PACKED_OPTIONS, compiled, draw, length, options_for, uninterpreted

SMOOTH = PACKED_OPTIONS[:-1]  # all but dropout


def batch(on, layout, **geometry):
    """Several tiles each way, and for decoding several splits."""
    n, m = (19, 37) if on.interpreted else (131, 259)
    pairs = {"dense": [(n, m)] * 2, "decode": [(1, 8 * m), (1, 0), (1, 5)]}.get(layout, [(n, m), (3, 0), (m, n)])
    return [on.qkv(*pair, **geometry) for pair in pairs]


@pytest.mark.parametrize(
    ("layout", "name"),
    [*(("dense", name) for name in OPTIONS), *(compiled("decode", x) for x in SMOOTH), compiled("ragged", "dropout")],
)
@pytest.mark.parametrize("causal", [compiled(False), True])
def test_each_option_alone(on, layout, name, causal):
    sequences = batch(on, layout)
    on.check_gradients(layout, sequences, causal=causal, **options_for([name], sequences))


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("layout", "names"),
    [
        ("dense", OPTIONS),
        ("ragged", SMOOTH),
        ("ragged", PACKED_OPTIONS),
        ("paged", SMOOTH),
        ("paged", PACKED_OPTIONS),
        ("decode", SMOOTH),
        ("decode", PACKED_OPTIONS),
    ],
    ids=lambda x: x if isinstance(x, str) else len(x),
)
def test_options_together_at_random_lengths(on, layout, names, seed):
    if on.device.type == "cpu" and seed >= (1 if on.interpreted else 3):
        pytest.skip("sized for a GPU")
    rng = random.Random(f"{layout} {len(names)} {seed}")
    pairs = draw(rng, layout, 50 if on.interpreted else 300 if on.device.type == "cpu" else 700)
    if layout == "dense":
        pairs = [(max(n, 9) | 1, max(m, 3) | 1) for n, m in pairs[:1] * 2]
    left, right = length(rng, 200), length(rng, 200)
    sight = [{"window": (left, right)}, {"causal": True}, {"scale": 0.2}, {"causal": True, "window": (left, None)}]
    sequences = [on.qkv(*pair) for pair in pairs]
    on.check_gradients(layout, sequences, through_lse=True, **sight[seed % 4], **options_for(names, sequences))


@uninterpreted
def test_options_together_in_fp32(on):
    sequences = batch(on, "dense", dtype=torch.float32)
    on.check_gradients("dense", sequences, causal=True, **options_for(OPTIONS, sequences))


@uninterpreted
def test_options_together_with_few_queries(on):
    sequences = [on.qkv(3, 901) for _ in range(2)]
    on.check_gradients("dense", sequences, through_lse=True, causal=True, **options_for(OPTIONS, sequences))


@pytest.mark.parametrize("axes", list(itertools.product([0, 1], repeat=4)), ids=lambda axes: "".join(map(str, axes)))
def test_a_bias_broadcasts_and_its_gradient_is_summed(on, axes):
    """A bias that is the same for all keys moves only the log-sum-exp."""
    if on.interpreted and axes != (0, 1, 0, 1):
        pytest.skip("too slow for the interpreter")
    n, m = (24, 40) if on.interpreted else (72, 136)
    bias = on.randn(*(size if full else 1 for size, full in zip((2, 4, n, m), axes, strict=True)))
    sequences = [on.qkv(n, m) for _ in range(2)]
    on.check_gradients("dense", sequences, bias=bias, causal=sum(axes) % 2 == 1, through_lse=not axes[3])


@pytest.mark.parametrize("shape", [(2, 1, 1, 144), (2, 1, 80, 144), (1, 4, 80, 144), (80, 144)], ids=str)
@uninterpreted
def test_a_mask_broadcasts(on, shape):
    mask = torch.rand(shape, device=on.device) < 0.5
    on.check_gradients("dense", [on.qkv(80, 144) for _ in range(2)], mask=mask)


@uninterpreted
def test_a_mask_and_a_bias_with_any_strides(on):
    sequences = batch(on, "dense")
    n, m = (len(x) for x in sequences[0][:2])
    mask = (torch.rand(2, 1, m, n, device=on.device) < 0.7).mT.expand(2, 4, n, m)
    on.check_gradients("dense", sequences, mask=mask, bias=on.randn(4, n, 2 * m)[..., 1::2].expand(2, 4, n, m))


@pytest.mark.parametrize("layout", ["dense", "decode"])
@uninterpreted
def test_slopes_shared_by_the_batch(on, layout):
    on.check(layout, batch(on, layout), alibi_slopes=torch.tensor([0.5, 0.1, 0, 0.02], device=on.device))


def hiding(on, way, visible):
    return {way: visible if way == "mask" else visible.to(on.dtype).log()}


@pytest.mark.parametrize("way", ["mask", compiled("bias")])
def test_a_hidden_row_gives_zeros_and_early_hidden_blocks_do_no_harm(on, way):
    sequences = [on.qkv(19, 67 if on.interpreted else 257) for _ in range(2)]
    visible = options_for(["mask"], sequences)["mask"]
    visible[:, :, :3] = False
    visible[:, :, 1, -1] = visible[:, :, 2, 0] = True
    found = on.gradients("dense", sequences, [on.randn(19, 4, 64) for _ in sequences], **hiding(on, way, visible))
    for out, lse, d_q, (_, _, v) in zip(found["out"], found.pop("lse"), found["d_q"], sequences, strict=True):
        assert not out[0].any()
        assert not d_q[0].any()
        assert (lse[:, 0] == -torch.inf).all()
        torch.testing.assert_close(out[1:3], v[[-1, 0]].repeat_interleave(2, 1))
    assert all(x.isfinite().all() for tensors in found.values() for x in tensors)


@uninterpreted
@pytest.mark.parametrize("way", ["mask", "bias"])
def test_whole_blocks_and_whole_sequences_may_be_hidden(on, way):
    sequences = batch(on, "dense")
    visible = options_for(["mask"], sequences)["mask"]
    visible[0] = visible[1, :, :70, :200] = visible[1, :, 100:, 30:] = False
    on.check_gradients("dense", sequences, **hiding(on, way, visible))


def test_a_row_filled_with_the_lowest_float_is_uniform(on):
    """The fill swallows the scores, and log(keys) too, so the log-sum-exp cannot restore the weights."""
    sequences = batch(on, "dense")
    n, m = (len(x) for x in sequences[0][:2])
    bias = torch.zeros(2, 1, n, m, device=on.device)
    bias[0, :, :5] = bias[1, :, :, : m // 2] = torch.finfo(torch.float32).min
    (out, _), _ = on.run("dense", sequences, bias=bias)
    mean = sequences[0][2].float().mean(0).repeat_interleave(2, 0)
    torch.testing.assert_close(out[:5].float(), mean.expand(5, -1, -1), atol=1e-3, rtol=0)
    on.check_gradients("dense", sequences, bias=bias)


@pytest.mark.parametrize("layout", ["dense", "decode"])
def test_a_sink_takes_its_share(on, layout):
    q, k, v = on.qkv(1 if layout == "decode" else 19, 1)
    sinks = torch.tensor([0, 0, -torch.inf, 200], device=on.device)
    [(out, lse)] = on.run(layout, [(q.zero_(), k, v.fill_(1))], sinks=sinks)
    torch.testing.assert_close(out, out.new_tensor([0.5, 0.5, 1, 0])[:, None].expand_as(out))
    torch.testing.assert_close(lse, lse.new_tensor([2, 2, 1, 1]).log().add(sinks.relu())[:, None].expand_as(lse))


@pytest.mark.parametrize("layout", ["dense", "decode"])
def test_a_soft_cap_bounds_a_huge_score(on, layout):
    q, k, v = (x.zero_() for x in on.qkv(1 if layout == "decode" else 19, 2))
    q[..., 0], k[0, :, 0], v[0] = 10, 10, 1
    [(out, _)] = on.run(layout, [(q, k, v)], scale=1.0, softcap=1.0)
    torch.testing.assert_close(out, torch.ones_like(out).sigmoid())


@uninterpreted
def test_a_wide_soft_cap_keeps_small_scores_accurate(on):
    on.check_gradients("dense", batch(on, "dense"), softcap=50.0)


@pytest.mark.parametrize(("queries", "keys"), [(3, 0), (0, 3)])
def test_options_on_empty_tensors(on, queries, keys):
    sequences = [on.qkv(queries, keys) for _ in range(2)]
    on.check_gradients("dense", sequences, through_lse=True, **options_for(OPTIONS, sequences))


def test_rows_outside_every_sequence_see_only_their_sink(on):
    sequence = on.qkv(60, 60)
    options = options_for(SMOOTH, [sequence])
    out, lse = on.ragged(*sequence, on.ints([10, 30]), return_lse=True, **options)
    for rows in slice(0, 10), slice(30, 60):
        assert not out[rows].any()
        torch.testing.assert_close(lse[:, rows], options["sinks"][:, None].expand_as(lse[:, rows]))
