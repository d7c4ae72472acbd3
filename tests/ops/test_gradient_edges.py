"""Inputs on which backward kernels are known to go wrong: rows that take no part, stale memory, strides, overflow."""

import pytest
import torch

from tests.attention_cases import compiled, dirty_the_allocator, uninterpreted
from tests.reference import assert_gradient, attend_each, differentiate

LAYOUTS = [compiled("dense"), "ragged"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_queries_that_see_nothing_get_zeros(on, layout):
    found = on.gradients(layout, [on.qkv(150, 10)], [on.randn(150, 4, 64)], causal=True)
    assert not found["d_q"][0][:140].any()
    assert all(found[name][0].isfinite().all() for name in ("d_q", "d_k", "d_v"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_keys_that_nothing_sees_get_zeros(on, layout):
    found = on.gradients(layout, [on.qkv(10, 300)], [on.randn(10, 4, 64)], window=(20, 0))
    for [gradient] in found["d_k"], found["d_v"]:
        assert not gradient[:270].any()
        assert gradient[270:].isfinite().all()


@uninterpreted
def test_a_lone_key_passes_the_gradient_to_its_value(on):
    """Its weight is 1 whatever its score."""
    d_out = on.randn(70, 4, 64)
    found = on.gradients("dense", [on.qkv(70, 70)], [d_out], window=(0, 0))
    torch.testing.assert_close(found["d_v"][0], d_out.unflatten(1, (2, 2)).sum(2))
    assert max(found[name][0].abs().max() for name in ("d_q", "d_k")) < 1e-4


@pytest.mark.parametrize(
    "pairs", [compiled([(0, 3), (2, 2)]), [(30, 0), (0, 0), (20, 40), (0, 150), (5, 0)], [(4, 0)], [(0, 4)]], ids=str
)
def test_empty_sequences_get_zeros(on, pairs):
    sequences = [on.qkv(*pair) for pair in pairs]
    found = on.gradients("ragged", sequences, [torch.randn_like(q) for q, _, _ in sequences])
    for i in (i for i, pair in enumerate(pairs) if 0 in pair):
        assert not any(found[name][i].any() for name in ("d_q", "d_k", "d_v"))
    on.check_gradients("ragged", sequences)


@uninterpreted
def test_one_token_after_empty_sequences(on):
    sequences = [on.qkv(n, n, heads=(28, 4), dim=120, dtype=torch.bfloat16) for n in (0, 0, 0, 1)]
    found = on.gradients("ragged", sequences, [torch.ones_like(q) for q, _, _ in sequences], causal=True)
    assert (found["d_v"][-1] == 7).all()
    assert max(found[name][-1].abs().max() for name in ("d_q", "d_k")) < 1e-4


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_empty_dense_tensors_get_zeros(on, batch, queries, keys):
    tensors = [x.requires_grad_() for x in on.qkv(queries, keys, batch=[batch])]
    gradients = torch.autograd.grad(on.dense(*tensors).sum(), tensors)
    assert all(torch.equal(gradient, torch.zeros_like(x)) for gradient, x in zip(gradients, tensors, strict=True))


@pytest.mark.parametrize("cuts", [compiled([0, 30, 50]), [10, 30, 50], [0]], ids=str)
def test_rows_outside_every_sequence_get_zeros(on, cuts):
    *tensors, d_out = [*on.qkv(200, 200), on.randn(200, 4, 64)]
    outside = torch.ones(200, dtype=torch.bool, device=on.device)
    outside[cuts[0] : cuts[-1]] = False
    for x in (*tensors, d_out):
        x[outside] = torch.nan
    out = on.ragged(*(x.requires_grad_() for x in tensors), on.ints(cuts), max_seqlen_q=2, max_seqlen_k=2)
    dirty_the_allocator(*tensors)
    gradients = torch.autograd.grad(out, tensors, d_out)
    assert not any(gradient[outside].any() for gradient in gradients)
    for rows in map(slice, cuts, cuts[1:]):
        assert_gradients([x[rows] for x in gradients], [x[rows] for x in tensors], d_out[rows])


def assert_gradients(gradients, sequence, d_out):
    exact = differentiate(attend_each, [sequence], [d_out], wide=True)
    theirs = differentiate(attend_each, [sequence], [d_out], dtype=d_out.dtype)
    for name, ours in zip(("d_q", "d_k", "d_v"), gradients, strict=True):
        assert_gradient(name, ours, exact[name][0], theirs[name][0])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nan_stays_in_its_own_sequence(on, layout):
    sequence, d_out = on.qkv(21, 21), on.randn(21, 4, 64)
    spoilt = [x * torch.nan for x in (sequence if layout == "dense" else on.qkv(25, 23))]
    found = on.gradients(layout, [spoilt, sequence, spoilt], [spoilt[0], d_out, spoilt[0]])
    assert_gradients([found[name][1] for name in ("d_q", "d_k", "d_v")], sequence, d_out)


@pytest.mark.parametrize("layout", [compiled("fused"), compiled("mixed"), compiled("broadcast"), "unaligned"])
def test_strides(on, layout):
    """The gradient of the output is as a concatenation, a transposition, a mean over queries or a sum leaves it."""
    q, k, v, d_out = on.randn(2, 40, 12, 64).split([4, 2, 2, 4], 2)
    if layout == "mixed":
        k, v = on.randn(2, 80, 2, 64)[:, ::2], on.randn(2, 2, 40, 64).transpose(1, 2)
        d_out = on.randn(2, 4, 40, 64).transpose(1, 2)
    elif layout == "broadcast":
        k, v, d_out = k[:1].expand_as(k), v[:, :, :1].expand_as(v), d_out[:, :1].expand_as(q)
    elif layout == "unaligned":
        q, k = on.randn(2, 40, 4, 128)[..., ::2], on.randn(2, 40, 2, 67)[..., 1:65]
        v, d_out = on.randn(2, 64, 2, 40).transpose(1, 3), on.randn(2, 40, 4, 65)[..., 1:]
    on.check_gradients(on.dense, [(q, k, v)], d_outs=[d_out], causal=True)


def test_the_gradient_of_a_sum_has_no_strides(on):
    q, k, v = on.qkv(40, 50, batch=[1])
    on.check_gradients(on.dense, [(q, k, v)], d_outs=[q.new_ones(()).expand_as(q)])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_very_negative_scores_with_a_partial_block_of_keys(on, layout):
    """Every score is near -128. The padding of a block scores 0, and exp(0 - lse) overflows fp32."""
    q, k, v = on.qkv(40, 70)
    q[..., :4], k[..., :4] = 16, -16
    d_out = torch.randn_like(q)
    found = on.gradients(layout, [(q, k, v)], [d_out])
    exact = differentiate(attend_each, [(q, k, v)], [d_out], wide=True)
    for name in "d_q", "d_k", "d_v":  # in 16 bits, PyTorch's own scores are too coarse to set a tolerance
        torch.testing.assert_close(found[name][0].double(), exact[name][0], atol=0.02, rtol=0.01)


def test_scores_beyond_the_range_of_fp16(on):
    q, k, v = on.qkv(20, 20, dtype=torch.float16)
    found = on.gradients("dense", [(q.fill_(32), k.fill_(32), v.fill_(1))], [torch.ones_like(q)])
    torch.testing.assert_close(found["d_v"][0], torch.full_like(v, 2), atol=0.01, rtol=0)
    assert all(found[name][0].isfinite().all() for name in ("d_q", "d_k"))


@pytest.mark.usefixtures("returned_memory")
@pytest.mark.parametrize("layout", LAYOUTS)
@uninterpreted
def test_more_sequences_than_a_grid_axis_holds(on, layout):
    def at_the_end(*tensors, **options):
        q, k, v = (torch.cat([x.new_zeros(66_000, *x.shape[1:]), x]) for x in tensors)
        if layout == "dense":
            out, lse = on.dense(q, k, v, **options)
        else:
            steps = torch.arange(len(q) + 1, device=on.device)
            out, lse = on.ragged(*(x.flatten(0, 1) for x in (q, k, v)), steps * 9, steps * 3, **options)
            out, lse = out.view_as(q), lse.unflatten(1, (-1, 9)).transpose(0, 1)
        return out[66_000:], lse[66_000:]

    geometry = {"heads": (1, 1), "dim": 4} if on.device.type == "cpu" else {}
    on.check_gradients(at_the_end, [on.qkv(9, 3, batch=[50], **geometry)])


@pytest.mark.usefixtures("returned_memory")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_past_int32(on, layout):
    """The last row along the first axis starts at element 2^31. The memory between is never touched."""
    memory = torch.empty(2**31 + 2**15, dtype=torch.float16, device=on.device)
    rows, step = ((3, 20), 2**30) if layout == "dense" else ((17,), 2**27)

    def spread(heads, start):
        x = on.randn(*rows, heads, 64)
        return memory.as_strided(x.shape, (step, *x.stride()[1:]), start * 2**13).copy_(x)

    def ragged(*tensors, **options):
        return on.ragged(*tensors, on.ints([0, 17]), **options)

    q, k, v, d_out = map(spread, (4, 2, 2, 4), range(4))
    on.check_gradients(on.dense if layout == "dense" else ragged, [(q, k, v)], d_outs=[d_out])


@pytest.mark.usefixtures("returned_memory")
def test_results_past_int32(on_gpu_kernels):
    """One sequence, repeated until the output and the queries' gradient have over 2^31 elements."""
    on = on_gpu_kernels
    if torch.cuda.mem_get_info()[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free memory")
    sequence, d_out = on.qkv(1024, 20), on.randn(1024, 4, 64)
    tensors = [x.expand(8200, *x.shape).requires_grad_() for x in sequence]
    out = on.dense(*tensors)
    gradients = torch.autograd.grad(out, tensors, d_out.expand_as(out))
    assert torch.equal(out[-1], out[0])
    assert_gradients([x[-1] for x in gradients], sequence, d_out)


@pytest.mark.parametrize("cuts", [[0, 50, 30], [0, 90], [-5, 40], [2**31 - 1, -(2**31), 20]], ids=str)
@pytest.mark.parametrize("wrong", ["both", "queries", "keys"])
def test_kernels_stay_inside_the_tensors_whatever_the_offsets(on_gpu_kernels, cuts, wrong):
    """Around the tensors lies NaN, which any stray read would bring in."""
    on = on_gpu_kernels
    *tensors, d_out = (
        torch.cat([x * torch.nan, x, x * torch.nan])[80:160] for x in [*on.qkv(80, 80), on.randn(80, 4, 64)]
    )
    right = [0, 40, 80][: len(cuts)]
    cu_q, cu_k = on.ints(right if wrong == "keys" else cuts), on.ints(right if wrong == "queries" else cuts)
    out = on.ragged(*(x.requires_grad_() for x in tensors), cu_q, cu_k)
    dirty_the_allocator(*tensors)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(out, tensors, d_out))


def test_tensors_on_another_gpu_than_the_current_one(on_gpu_kernels):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    on = on_gpu_kernels
    on.device = torch.device("cuda", 1)
    on.check_gradients("dense", [on.qkv(70, 90)], causal=True)
    assert torch.cuda.current_device() == 0


def test_whatever_comes_back_for_a_log_sum_exp_of_minus_infinity_is_dropped(on):
    """torch.logaddexp of two such rows has a gradient of NaN."""
    tensors = [x.requires_grad_() for x in on.qkv(30, 10, batch=[1])]
    _, lse = on.dense(*tensors, causal=True, return_lse=True)
    expected = torch.autograd.grad(lse, tensors, lse.isfinite().float(), retain_graph=True)
    found = torch.autograd.grad(lse, tensors, torch.where(lse.isfinite(), 1.0, torch.nan))
    torch.testing.assert_close(found, expected)
