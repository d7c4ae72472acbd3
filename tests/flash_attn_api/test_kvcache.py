import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fuselane import FuselaneError
from fuselane.flash_attn import flash_attn_with_kvcache, kvcache
from tests.flash_attn_api.exact import assert_lse, assert_near, attend, rotate, tables

CAPACITY, STARTS, PADDING = 48, [0, 45, 17], [0, 20, 17]
TABLE = [[7, 2, 9], [0, 5, 3], [8, 1, 6]]
LAYOUTS = {
    "rows": {},
    "indexed": {"cache_batch_idx": [3, 0, 2]},
    "paged": {"block_table": TABLE},
    "indexed pages": {"block_table": TABLE, "cache_batch_idx": [2, 0, 1]},
}


class Step:
    """Three sequences in a cache whose every unused row is NaN, and what one call should make of it."""

    def __init__(self, randn, ints, layout, starts=STARTS, padding=None, tokens=1):
        self.starts, self.padding, addresses = starts, padding or [0, 0, 0], LAYOUTS[layout]
        table, page_size = (TABLE, 16) if "block_table" in addresses else ([[0], [1], [2], [3]], CAPACITY)
        self.pages, self.page_size = [table[i] for i in addresses.get("cache_batch_idx", range(3))], page_size
        self.q, self.k, self.v = randn(3, tokens, 4, 64), randn(3, tokens, 2, 64), randn(3, tokens, 2, 64)
        self.caches = randn(2, 10 if page_size == 16 else 4, page_size, 2, 64).fill_(torch.nan)
        for i in range(3):
            self.caches[self.place(i, self.padding[i], starts[i])] = randn(2, starts[i] - self.padding[i], 2, 64)
        self.arguments = {name: ints(values) for name, values in addresses.items()}
        self.arguments |= {"cache_seqlens": ints(starts), "cache_leftpad": padding and ints(padding)}

    def place(self, i, start, stop):
        positions = torch.arange(start, stop)
        return slice(None), torch.tensor(self.pages[i])[positions // self.page_size], positions % self.page_size

    def run(self, **options):
        return flash_attn_with_kvcache(self.q, *self.caches, self.k, self.v, **self.arguments | options)

    def check(self, out, before, lse=None, q=None, k=None, **options):
        q, k, expected = self.q if q is None else q, self.k if k is None else k, before.double()
        for i, start in enumerate(self.starts):
            stop = start + k.shape[1]
            expected[self.place(i, start, stop)] = torch.stack([k[i].double(), self.v[i].double()])
            exact, exact_lse = attend(q[i], *expected[self.place(i, self.padding[i], stop)], **options)
            assert_near(out[i], exact)
            if lse is not None:
                assert_lse(lse[i], exact_lse)
        assert_near(self.caches[0].nan_to_num(9), expected[0].nan_to_num(9), roundings=1)
        assert torch.equal(self.caches[1].nan_to_num(9).double(), expected[1].nan_to_num(9))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("padding", [None, PADDING])
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_step_appends_and_attends(randn, ints, layout, padding, tokens):
    step = Step(randn, ints, layout, padding=padding, tokens=tokens)
    before = step.caches.clone()
    step.check(step.run(causal=True), before, causal=True)
    assert step.arguments["cache_seqlens"].tolist() == STARTS


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_length_serves_every_sequence(randn, ints, layout):
    step = Step(randn, ints, layout, starts=[45] * 3, tokens=3)
    before = step.caches.clone()
    step.check(step.run(cache_seqlens=45), before)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("starts", [STARTS, [9] * 3])
def test_queries_advance_in_position_only_if_causal(randn, ints, interleaved, causal, starts):
    step = Step(randn, ints, "rows", starts, tokens=3)
    before, (cos, sin) = step.caches.clone(), tables(CAPACITY, 24, step.q)
    options = {} if starts is STARTS else {"cache_seqlens": 9}
    out = step.run(rotary_cos=cos, rotary_sin=sin, rotary_interleaved=interleaved, causal=causal, **options)
    q = rotate(step.q, cos, sin, ints(starts)[:, None] + ints([0, 1, 2]) * causal, interleaved)
    k = rotate(step.k, cos, sin, ints(starts)[:, None] + ints([0, 1, 2]), interleaved)
    step.check(out, before, q=q, k=k, causal=causal)


@pytest.mark.parametrize("device", ["cpu"])
def test_options_apply_with_more_queries_than_new_keys(randn, ints):
    step = Step(randn, ints, "paged", padding=PADDING, tokens=3)
    step.k, step.v = step.k[:, :1], step.v[:, :1]
    before, (cos, sin) = step.caches.clone(), tables(CAPACITY, 32, step.q)
    options = {"window_size": (5, 0), "softcap": 3.0, "alibi_slopes": torch.rand(4), "softmax_scale": 0.2}
    out, lse = step.run(rotary_cos=cos, rotary_sin=sin, num_splits=1, return_softmax_lse=True, **options)
    positions = ints(STARTS)[:, None] + torch.arange(3)
    q, k = rotate(step.q, cos, sin, positions, True), rotate(step.k, cos, sin, positions[:, :1], True)
    step.check(out, before, lse, q, k, **options)
    assert lse[0, 0].isposinf().tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("k_view", "v_view"),
    [("sliced", "sliced"), ("heads first", "heads first"), ("batch last", "batch last"), ("sliced", "heads first")],
)
def test_padded_caches_may_have_any_strides(k_view, v_view):
    views = {
        "sliced": lambda: torch.randn(3, 13, 2, 2, 8)[1:, 2:11, 1],
        "heads first": lambda: torch.randn(2, 2, 9, 8).transpose(1, 2),
        "batch last": lambda: torch.randn(9, 2, 8, 2).permute(3, 0, 1, 2),
    }
    q, k, v = torch.randn(2, 1, 4, 8), views[k_view](), views[v_view]()
    out = flash_attn_with_kvcache(q, k, v, cache_leftpad=torch.tensor([4, 0]))
    for i, first in enumerate([4, 0]):
        assert_near(out[i], attend(q[i], k[i, first:], v[i, first:])[0])


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize(
    ("layout", "name", "value", "message"),
    [
        ("rows", "cache_seqlens", 48, "cache_seqlens is 48; it must be from 0 to 47"),
        ("rows", "cache_seqlens", -1, "cache_seqlens is -1"),
        ("rows", "cache_seqlens", [0, 48, 0], r"cache_seqlens\[1\] is 48"),
        ("rows", "cache_seqlens", [0, 1], "cache_seqlens has shape"),
        ("rows", "cache_seqlens", None, "cache_seqlens is None"),
        ("rows", "cache_seqlens", 2.0, "cache_seqlens is a float"),
        ("rows", "cache_leftpad", [0, -1, 0], r"cache_leftpad\[1\] is -1"),
        ("rows", "rotary_cos", torch.ones(48, 4), "go together"),
        ("rows", "softcap", float("nan"), "softcap"),
        ("rows", "softmax_scale", "1", "scale"),
        ("rows", "alibi_slopes", torch.ones(5), "alibi_slopes"),
        ("rows", "s_aux", torch.ones(5), "sinks"),
        ("indexed", "cache_batch_idx", [0, 1, 4], r"cache_batch_idx\[2\] is 4"),
        ("indexed pages", "cache_batch_idx", [0, 1, 3], "3 rows of block_table"),
        ("paged", "cache_seqlens", [0, 48, 0], "block_table"),
        ("paged", "block_table", [[7, -1, -1], [0, 5, 10], [8, 1, -1]], r"block_table\[1, 2\] is 10"),
    ],
)
def test_what_the_host_can_see_is_refused_before_any_write(randn, ints, layout, name, value, message):
    step = Step(randn, ints, layout)
    before = step.caches.clone()
    with pytest.raises(FuselaneError, match=message):
        step.run(**{name: ints(value) if isinstance(value, list) else value})
    assert torch.equal(step.caches.nan_to_num(9), before.nan_to_num(9))


def test_a_full_block_table_is_a_runtime_error(randn, ints):
    with pytest.raises(RuntimeError, match="block_table"):
        Step(randn, ints, "paged").run(cache_seqlens=ints([0, 48, 0]))


@pytest.mark.parametrize(("layout", "padding"), [("rows", None), ("paged", None), ("indexed", PADDING)])
def test_a_compiled_step_appends_too(randn, ints, layout, padding):
    step = Step(randn, ints, layout, padding=padding)
    before, (cos, sin) = step.caches.clone(), tables(CAPACITY, 32, step.q)
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    out = compiled(step.q, *step.caches, step.k, step.v, cos, sin, **step.arguments)
    q, k = (rotate(x, cos, sin, ints(STARTS)[:, None], True) for x in (step.q, step.k))
    step.check(out, before, q=q, k=k)


def test_inductor_reads_a_padded_cache_whose_keys_and_values_alternate():
    q, (k, v), ours = torch.randn(2, 1, 4, 8), torch.randn(2, 2, 1, 2, 8), torch.randn(2, 9, 2, 2, 8)
    theirs, lengths = ours.clone(), {"cache_seqlens": torch.tensor([3, 5]), "cache_leftpad": torch.tensor([1, 3])}
    out = torch.compile(flash_attn_with_kvcache, fullgraph=True, dynamic=False)(q, *ours.unbind(2), k, v, **lengths)
    assert_near(out, flash_attn_with_kvcache(q, *theirs.unbind(2), k, v, **lengths))
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("device", ["cpu"])
def test_the_operator_declares_its_writes_and_refuses_a_token_without_a_place(randn, ints):
    step = Step(randn, ints, "paged")
    k_cache, v_cache = (cache.nan_to_num() for cache in step.caches)
    rest = True, step.k, step.v, k_cache, v_cache, ints(TABLE), None, None, 1, 0, True
    torch.library.opcheck(torch.ops.fuselane.append, (step.q, *tables(CAPACITY, 8, step.q), ints(STARTS), *rest))
    with pytest.raises(FuselaneError, match="sequence 1 has no place"):
        torch.ops.fuselane.append(step.q, None, None, ints([0, -1, 0]), *rest)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("padding", [None, PADDING])
def test_no_value_is_read_and_the_cache_is_not_copied(layout, padding, monkeypatch):
    """Meta tensors have no values to read."""
    made = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if not operator.is_view:
                made.extend(x.numel() for x in (result if isinstance(result, tuple) else [result]))
            return result

    step = Step(
        lambda *shape: torch.empty(shape, device="meta"), lambda x: torch.tensor(x).to("meta"), layout, STARTS, padding
    )
    cos, sin = tables(CAPACITY, 32, step.q)
    monkeypatch.setattr(kvcache, "attention_paged", lambda q, *_, **__: q)
    with Watch():
        step.run(rotary_cos=cos, rotary_sin=sin)
    assert max(made) == step.q.numel()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize(
    ("layout", "name", "value"),
    [
        ("rows", "cache_seqlens", [0, 48, 17]),
        ("rows", "cache_seqlens", [0, -7, 17]),
        ("indexed", "cache_seqlens", [0, 2**31 - 1, 17]),
        ("indexed", "cache_batch_idx", [3, 4, 2]),
        ("indexed pages", "cache_batch_idx", [2, -1, 1]),
        ("paged", "block_table", [TABLE[0], [-1, 2**30, 10], TABLE[2]]),
    ],
)
def test_one_wrong_sequence_harms_no_other(randn, ints, layout, name, value):
    step = Step(randn, ints, layout)
    before, (cos, sin) = step.caches.clone(), tables(CAPACITY, 32, step.q)
    right_out, right_caches = step.run(rotary_cos=cos, rotary_sin=sin), step.caches.clone()
    right_caches[step.place(1, 45, 46)] = torch.nan
    step.caches.copy_(before)
    out = step.run(rotary_cos=cos, rotary_sin=sin, **{name: ints(value)})
    assert torch.equal(step.caches.nan_to_num(9), right_caches.nan_to_num(9))
    assert_near(out[::2], right_out[::2])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize(("layout", "padding"), [("rows", None), ("indexed", PADDING), ("paged", None)])
def test_a_captured_step_follows_its_lengths(randn, ints, layout, padding):
    step = Step(randn, ints, layout, padding=padding)
    cos, sin = tables(CAPACITY, 32, step.q)
    step.run(rotary_cos=cos, rotary_sin=sin)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step.run(rotary_cos=cos, rotary_sin=sin)
    for _ in range(3):
        for x in step.q, step.k, step.v:
            x.normal_()
        before = step.caches.clone()
        graph.replay()
        q, k = (rotate(x, cos, sin, ints(step.starts)[:, None], True) for x in (step.q, step.k))
        step.check(out, before, q=q, k=k)
        step.starts = [start + 1 for start in step.starts]
        step.arguments["cache_seqlens"] += 1
