"""What only the PyTorch backend does: float64, gradients of a cache, and cutting a problem into blocks."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fuselane
from fuselane.kernels.problems import Attention, Backward
from fuselane.ops import torch_attention
from fuselane.ops.torch_attention import dense
from tests.attention_cases import OPTIONS, PACKED_OPTIONS, options_for
from tests.interpreter import INTERPRETED
from tests.reference import assert_attention, attend_each, differentiate, paginate

pytestmark = pytest.mark.skipif(INTERPRETED, reason="no kernel runs here")

sides = st.none() | st.integers(0, 40)
lengths = st.integers(0, 40) | st.sampled_from([1, 1, 70])


def small_blocks(scores):
    return patch.multiple(dense, _QUERIES=16, _CPU_SCORES=scores, _SEQUENCES=3)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    pairs=st.lists(st.tuples(lengths, lengths), min_size=1, max_size=5),
    layout=st.sampled_from(["dense", "dense", "ragged", "paged", "decode"]),
    group=st.integers(1, 3),
    value_dim=st.sampled_from([8, 8, 5, 11]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    names=st.sets(st.sampled_from(OPTIONS), max_size=3),
    broadcast=st.tuples(*[st.sampled_from([slice(None), slice(1)])] * 4),
    sight=st.fixed_dictionaries({"causal": st.booleans(), "window": st.none() | st.tuples(sides, sides)}),
    running=st.fixed_dictionaries({"deterministic": st.booleans(), "page_size": st.sampled_from([1, 5, 16, 80])}),
    through_lse=st.booleans(),
    scores=st.sampled_from([500, 2**22]),
)
def test_any_batch(
    on_cpu, pairs, layout, group, value_dim, dtype, names, broadcast, sight, running, through_lse, scores
):
    on = on_cpu
    torch.manual_seed(0)
    pairs = {"dense": pairs[:1] * len(pairs), "decode": [(1, m) for _, m in pairs]}.get(layout, pairs)
    sequences = [on.qkv(*pair, heads=(2 * group, 2), dim=8, value_dim=value_dim, dtype=dtype) for pair in pairs]
    options = sight | options_for(
        [x for x in (OPTIONS if layout == "dense" else PACKED_OPTIONS) if x in names], sequences
    )
    options |= {name: options[name][broadcast] for name in ("mask", "bias") if name in options}
    d_outs = [on.randn(n, 2 * group, value_dim, dtype=dtype) for n, _ in pairs]
    d_lses = through_lse and [on.randn(2 * group, n) for n, _ in pairs]
    seed = on.next_seed(options)
    with small_blocks(scores):
        ours = on.gradients(layout, sequences, d_outs, d_lses, **options, **running)
    for name, exact in differentiate(attend_each, sequences, d_outs, d_lses, wide=True, seed=seed, **options).items():
        tolerance = 1e-12 if dtype == torch.float64 and name != "lse" else 2e-5
        torch.testing.assert_close(ours[name], exact, atol=tolerance, rtol=tolerance, check_dtype=False)


@pytest.mark.parametrize(("queries", "keys"), [(1, 50), (50, 50), (20, 50), (50, 20)])
@pytest.mark.parametrize("causal", [False, True])
def test_without_a_log_sum_exp(on_torch, queries, keys, causal):
    q, k, v = on_torch.qkv(queries, keys, batch=[2])
    assert_attention(on_torch.dense(q, k, v, causal=causal), q, k, v, causal=causal)


def test_a_true_log_sum_exp_of_zero_is_not_an_empty_row(on_cpu):
    """torch's fused kernel reports both as 0."""
    q, k, v = (x.zero_() for x in on_cpu.qkv(2, 2, batch=[1]))
    _, lse = on_cpu.dense(q, k, v, mask=torch.tensor([[True, False], [False, False]]), return_lse=True)
    assert lse[0].tolist() == [[0, -torch.inf]] * 4


def test_rows_that_overlap_in_memory(on_cpu):
    """Given such queries, torch's fused kernel would lay out its output in a way that it cannot write."""
    q, k, v = (on_cpu.randn(500).as_strided((1, 20, heads, 8), (0, 9, 1, 1)) for heads in (4, 2, 2))
    on_cpu.check_gradients(on_cpu.dense, [(q, k, v)])


@pytest.mark.parametrize(("dtype", "dim"), [(torch.float64, 7), (torch.bfloat16, 600)], ids=str)
def test_what_no_kernel_takes(on_torch, dtype, dim):
    q, k, v = on_torch.qkv(20, 30, batch=[1], dim=dim, dtype=dtype)
    assert_attention(fuselane.attention(q, k, v, causal=True), q, k, v, causal=True)


def test_gradients_in_16_bits_are_summed_in_fp32(on_cpu):
    on_cpu.check_gradients("dense", [on_cpu.qkv(700, 20, heads=(16, 1), dim=8, dtype=torch.bfloat16)])


@pytest.mark.parametrize("queries", [1, 5])
def test_shared_pages_add_up_their_gradients_and_unused_rows_get_zeros(on_torch, queries):
    on, table, lengths = on_torch, [[3, 0], [3, 1], [3, 1]], [6, 8, 7]
    q, d_out = on.randn(2, 3, queries, 4, 8, dtype=torch.float64)
    k, v = on.randn(2, 5, 4, 2, 8, dtype=torch.float64)
    k[2] = v[2] = k[0, 2:] = v[0, 2:] = torch.nan

    def gathered(batches):
        [(q, k, v)] = batches
        rows = [[x[pages].flatten(0, 1)[:n] for x in (k, v)] for pages, n in zip(table, lengths, strict=True)]
        results = attend_each([(query, *pair) for query, pair in zip(q, rows, strict=True)], causal=True)
        return [[torch.stack(x) for x in zip(*results, strict=True)]]

    def paged(batches):
        return [on.paged(*batches[0], on.ints(table), on.ints(lengths), return_lse=True)]

    ours, exact = (differentiate(compute, [(q, k, v)], [d_out]) for compute in (paged, gathered))
    torch.testing.assert_close(ours, exact, check_dtype=False)


class Allocations(TorchDispatchMode):
    """The sizes in bytes of the tensors that operators make, views aside."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        def storages(tree):
            tensors = [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]
            return {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}

        result = function(*args, **kwargs or {})
        old = storages((args, kwargs))
        self.sizes += [size for address, size in storages(result).items() if address not in old]
        return result


@pytest.mark.parametrize("names", [(), ("mask", "bias", "alibi_slopes"), OPTIONS], ids=len)
@pytest.mark.parametrize("right", [None, 0])
def test_memory_is_linear_in_length(on_cpu, names, right):
    n = 200
    q, k, v = on_cpu.qkv(n, n, batch=[1], heads=(2, 1), dim=4)
    options = options_for(names, [on_cpu.qkv(1, n, heads=(2, 1))])
    seed = on_cpu.ints([1]) if "dropout" in names else None
    problem = Attention(q, k, v, seed=seed, right=right, return_lse=True, **options)
    with patch.object(dense, "_CPU_SCORES", n * n // 8), Allocations() as made:
        torch_attention.backward(problem, Backward(*torch_attention.forward(problem), q, None, "bias" in names))
    assert max(made.sizes) < n * n


@pytest.mark.parametrize("fp8_queries", [False, True])
def test_memory_is_linear_in_length_in_fp8(on_cpu, fp8_queries):
    n, one = 200, torch.ones(1)
    q, k, v = (x.to(torch.float8_e4m3fn) for x in on_cpu.qkv(n, n, batch=[1], heads=(2, 1), dim=4))
    problem = Attention(q.float(), k, v, k_scale=one, v_scale=one)
    if fp8_queries:
        problem = problem._replace(q=q, q_scale=one, out_dtype=torch.float32)
    with patch.object(dense, "_CPU_SCORES", n * n // 8), Allocations() as made:
        torch_attention.forward(problem)
    assert max(made.sizes) < n * n


@pytest.mark.parametrize("lengths", [[40, 40], [40, 25]], ids=["equal", "unequal"])
def test_only_the_used_rows_of_a_cache_are_ever_copied(on_cpu, lengths):
    q, (k, v) = on_cpu.randn(2, 1, 4, 8), on_cpu.randn(2, 2, 2, 5000, 8).transpose(2, 3)
    problem = Attention(q, k, v, page_table=on_cpu.ints([[0], [1]]), kv_lens=on_cpu.ints(lengths))
    with Allocations() as made:
        torch_attention.forward(problem)
    assert max(made.sizes) <= (q if lengths[0] == lengths[1] else k[:, :40]).nbytes


def test_empty_sequences_cost_no_operators(on_cpu):
    def operators(empty):
        cu_q, cu_k = (on_cpu.ints([0, 5, *pair * empty]).cumsum(0, dtype=torch.int32) for pair in ([1, 0], [0, 1]))
        problem = Attention(*on_cpu.qkv(5 + empty, 5 + empty, batch=[1], dim=8), cu_q, cu_k, return_lse=True)
        with Allocations() as made:
            torch_attention.backward(problem, Backward(*torch_attention.forward(problem), problem.q))
        return len(made.sizes)

    assert operators(500) == operators(2)


def test_autocast_does_not_reach_inside(on_torch):
    q, k, v = on_torch.qkv(20, 20, batch=[1], dtype=torch.float32)
    problem = Attention(q, k, v, softcap=5.0, return_lse=True)

    def both_passes():
        results = torch_attention.forward(problem)
        return results, torch_attention.backward(problem, Backward(*results, q))

    with torch.autocast(on_torch.device.type, torch.bfloat16):
        inside = both_passes()
    torch.testing.assert_close(inside, both_passes())


def test_indices_changed_in_place_are_read_again(on_torch):
    q, k, v = on_torch.qkv(1, 40)
    cache = paginate([k], [v], 16)
    for keys in 40, 17:
        cache[3].fill_(keys)
        assert_attention(on_torch.paged(q, *cache), q, k[:keys], v[:keys])


def test_dense_shapes_on_the_meta_device():
    q = torch.empty(2, 9, 4, 16, device="meta")
    out, lse = fuselane.attention(q, q, q, causal=True, return_lse=True)
    assert (out.shape, lse.shape, out.device.type) == (q.shape, (2, 4, 9), "meta")


def test_both_passes_run_on_the_meta_device():
    q, k, v = (torch.empty(2, 9, heads, dim, device="meta") for heads, dim in ((4, 16), (2, 16), (2, 8)))
    seed = torch.empty(1, dtype=torch.int32, device="meta")
    problem = Attention(q, k, v, seed=seed, right=0, return_lse=True, **options_for(OPTIONS, [(q[0], k[0], v[0])] * 2))
    out, lse = torch_attention.forward(problem)
    gradients = torch_attention.backward(problem, Backward(out, lse, out, lse, True))
    assert [x.shape for x in gradients] == [x.shape for x in (q, k, v, problem.bias, lse)]
