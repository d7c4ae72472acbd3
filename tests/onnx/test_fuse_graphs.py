"""Each option of a layer carries over, or the layer is skipped with a reason."""

import numpy as np
import pytest

pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")

import onnx
import onnxruntime

from fuselane.errors import ArgumentError, UnsupportedError
from fuselane.onnx import fuse
from tests.onnx.written import INPUTS, OUTPUTS, multi_head, nodes, normal, session, unfused, write


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.onnx"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.onnx"


def step(new=3, past=4, **others):
    given = {name: normal(1, new, 32) for name in "qkv"} | {"attention_mask": np.ones((1, past + new), np.int32)}
    return given | {"past_key": normal(1, 2, past, 16), "past_value": normal(1, 2, past, 16)} | others


def assert_same(source, output, given):
    for before, after in zip(session(source).run(None, given), session(output).run(None, given), strict=True):
        np.testing.assert_allclose(after, before, atol=2e-5, equal_nan=False)


def test_scale_and_biases_carry_over_from_multi_head_attention(source, output):
    write(source, multi_head("scale=0.5, unidirectional=1, num_heads=2", bias="bias"), bias=normal(96))
    fuse(source, output)
    [node] = nodes(output, "GroupQueryAttention")
    assert (node["scale"], node["num_heads"], node["kv_num_heads"]) == (0.5, 2, 2)
    assert_same(source, output, step())


@pytest.mark.parametrize(
    ("settings", "width"), [("interleaved=1", 8), ("rotary_embedding_dim=8, num_heads=2", 4)], ids=["pairs", "partial"]
)
def test_rotary_nodes_keep_their_settings_and_positions(source, output, settings, width):
    turns = " ".join(f"{x}r = com.microsoft.RotaryEmbedding<{settings}>({x}, position_ids, cos, sin)" for x in "qk")
    angles = normal(64, width)
    inputs = INPUTS + ", int64[B,S] position_ids"
    write(source, f"{turns} {multi_head(q='qr', k='kr')}", inputs, cos=np.cos(angles), sin=np.sin(angles))
    assert fuse(source, output).layers[0].operator == "GroupQueryAttention"
    assert_same(source, output, step(position_ids=np.array([[40, 2, 17]])))


def test_a_shared_cache_may_be_longer_than_the_rotary_table(source, output):
    turns = " ".join(f"{x}r = com.microsoft.RotaryEmbedding({x}, position_ids, cos, sin)" for x in "qk")
    angles, inputs = normal(16, 8), INPUTS + ", int64[B,S] position_ids"
    write(source, f"{turns} {multi_head(q='qr', k='kr')}", inputs, cos=np.cos(angles), sin=np.sin(angles))
    fuse(source, output, length=8)
    given, graph = step(1, 15, position_ids=np.array([[15]])), session(output)
    expected, *presents = session(source).run(None, given)

    binding, buffers = graph.io_binding(), []
    binding.bind_output("y")
    for part in "key", "value":
        roomy = np.pad(given.pop(f"past_{part}"), [(0, 0), (0, 0), (0, 32 - 15), (0, 0)])
        buffers.append(onnxruntime.OrtValue.ortvalue_from_numpy(roomy))
        binding.bind_ortvalue_input(f"past_{part}", buffers[-1])
        binding.bind_ortvalue_output(f"present_{part}", buffers[-1])
    for name, array in given.items():
        binding.bind_cpu_input(name, array)
    graph.run_with_iobinding(binding)
    np.testing.assert_allclose(binding.copy_outputs_to_cpu()[0], expected, atol=2e-5)
    for buffer, present in zip(buffers, presents, strict=True):
        np.testing.assert_array_equal(buffer.numpy()[:, :, :16], present)


@pytest.mark.parametrize(("negated", "fused"), [("odd", 1), ("even", 0)])
def test_a_spelled_out_rotation_is_fused_only_if_it_is_one(source, output, negated, fused):
    first, second = ("n", "even") if negated == "odd" else ("odd", "n")
    body = f"""
        pairs = Reshape(x, paired) even, odd = Split<axis=4, num_outputs=2>(pairs)
        n = Neg({negated}) swapped = Concat<axis=4>({first}, {second})
        turned = Reshape(swapped, whole)
        angles = Tile(half, twice) flat = Reshape(angles, whole) cos = Cos(flat) sin = Sin(flat)
        a = Mul(cos, x) b = Mul(turned, sin) q = Add(b, a)
        y = Attention(q, x, x)"""
    shapes = {"paired": [0, 0, 0, 4, 2], "whole": [0, 0, 0, 8], "twice": [1, 1, 1, 1, 2]}
    body = "t = ReduceSum(x, heads) u = Slice(t, zero, four, last) half = Unsqueeze(u, four) " + body
    shapes |= {"heads": [1], "zero": [0], "four": [4], "last": [3]}
    write(source, body, "float[B,2,S,8] x", "float[B,2,S,8] y", **shapes)
    fuse(source, output)
    assert nodes(output, "RotaryEmbedding") == [{"interleaved": 1}] * fused
    assert_same(source, output, {"x": normal(2, 2, 6, 8)})


@pytest.mark.parametrize("softcap", [0.0, 1.5])
def test_standard_attention_with_a_cache_and_no_mask(source, output, softcap):
    if softcap and onnxruntime.__version__.startswith("1.24."):
        pytest.skip("this runtime's Attention caps its causal mask too, so the source graph sees the future")
    body = f"""y, present_key, present_value =
        Attention<is_causal=1, q_num_heads=4, kv_num_heads=2, softcap={softcap}>(q, k, v, "", past_key, past_value)"""
    inputs = INPUTS.replace("32] q", "64] q").replace("int32[B,T] attention_mask, ", "")
    fuse(write(source, body, inputs, OUTPUTS.replace("32] y", "64] y")), output)
    [node] = nodes(output, "GroupQueryAttention")
    assert node == {"num_heads": 4, "kv_num_heads": 2, "scale": 0.25, "softcap": softcap}
    given = step(q=normal(1, 3, 64))
    del given["attention_mask"]
    assert_same(source, output, given)


def banded(path, rule, **constants):
    """Standard attention with a cache, where `rule` makes `near` from the positions `row` and `column`."""
    body = f"""
        p = Shape<start=2, end=3>(past_key) t = Shape<start=1>(attention_mask) start = Squeeze(p) end = Squeeze(t)
        rows = Range(start, end, one) row = Unsqueeze(rows, second) column = Range(zero, end, one) {rule}
        before = LessOrEqual(column, row) band = And(near, before)
        real = Cast<to=9>(attention_mask) wide = Unsqueeze(real, middle) keep = And(band, wide)
        y, present_key, present_value = Attention<q_num_heads=2, kv_num_heads=2>(q, k, v, keep, past_key, past_value)"""
    return write(path, body, zero=0, one=1, second=[1], middle=[1, 2], **constants)


def test_a_window_counts_the_current_token(source, output):
    fuse(banded(source, "distance = Sub(row, column) near = Less(distance, size)", size=2), output)
    assert nodes(output, "GroupQueryAttention")[0]["local_window_size"] == 2
    values = np.arange(4, dtype=np.float32).repeat(32).reshape(1, 4, 32)
    y = session(output).run(None, step(4, 0, q=np.zeros((1, 4, 32), np.float32), v=values))[0]
    assert y[0, :, 0].tolist() == [0, 0.5, 1.5, 2.5]


def test_chunks_that_start_beyond_any_short_input_are_not_taken_for_causal(source, output):
    banded(source, "a = Div(row, size) b = Div(column, size) near = Equal(a, b)", size=9000)
    [layer] = fuse(source, output).layers
    assert layer.operator == "MultiHeadAttention"
    assert "not causal" in layer.reason
    assert_same(source, output, step(3, 8999))


def test_bidirectional_attention_does_not_become_causal(source, output):
    with pytest.raises(UnsupportedError, match=r"fused 0 of 1 .* its mask is not causal"):
        fuse(write(source, multi_head("num_heads=2")), output)
    assert not output.exists()


def test_a_cache_that_something_else_reads_is_not_packed(source, output):
    write(source, f"{multi_head()} peek = ReduceMax(past_key)", outputs=OUTPUTS + ", float[1,1,1,1] peek")
    with pytest.raises(UnsupportedError, match="also read elsewhere"):
        fuse(source, output)


def test_a_layer_that_only_extends_its_cache_is_not_counted_as_fused(source, output):
    with pytest.raises(UnsupportedError, match="only its cache is used"):
        fuse(write(source, f"{multi_head(y='unused')} y = Neg(q)"), output)


def test_a_causal_rule_over_other_keys_is_not_realigned(source, output):
    inputs = "float[B,2,S,8] q, float[B,2,L,8] k"
    with pytest.raises(UnsupportedError, match="may differ in number"):
        fuse(write(source, "y = Attention<is_causal=1>(q, k, k)", inputs, "float[B,2,S,8] y"), output)


@pytest.mark.parametrize(
    "scores",
    [
        "s = Add(bias, product)",
        "d = Div(product, three) e = Mul(three, d) f = Mul(e, three) s = Add(f, bias)",
        "hide = Less(bias, zero) m = Where(hide, low, product) s = Div(m, three)",
        "m = Add(product, bias) show = Greater(bias, zero) s = Where(show, m, low)",
    ],
)
def test_spellings_of_the_scores(source, output, scores):
    unfused(source, scores, three=np.float32(3), zero=np.float32(0), low=np.float32(-1e9))
    assert fuse(source, output).fused == 1
    assert not nodes(output, "Softmax")
    bias = np.abs(normal(2, 1, 1, 5)) * np.float32([1, -1, 1, -1, 1])
    assert_same(
        source, output, {"q": normal(2, 2, 3, 8), "k": normal(2, 2, 5, 8), "v": normal(2, 2, 5, 8), "bias": bias}
    )


def test_a_query_that_sees_no_key_keeps_its_zeros(source, output):
    unfused(source, weights="p = Softmax(s) nan = IsNaN(p) w = Where(nan, zero, p)", zero=np.float32(0))
    fuse(source, output)
    given = {name: normal(2, 2, 3, 8) for name in "qkv"} | {"bias": np.float32([[0, -np.inf, 0], [-np.inf] * 3])}
    given["bias"] = given["bias"][:, None, None]
    assert_same(source, output, given)


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"weights": "w = Softmax<axis=2>(s)"}, "not over the keys"),
        ({"weights": "p = Softmax(s) w = Mul(p, p)"}, "weights go to Mul"),
        ({"weights": "p = Softmax(s) c = Cast<to=1>(p) w = Mul(c, two)"}, "weights go to Mul"),
        ({"weights": "p = Softmax(s) c = Cast<to=6>(p) w = Cast<to=1>(c)"}, "weights go to Cast"),
        ({"weights": "p = Softmax(s) nan = IsNaN(p) w = Where(nan, two, p)"}, "weights go to IsNaN and Where"),
        ({"weights": "w = Softmax(s) z = Neg(w)", "outputs": ", float[B,2,S,L] z"}, "weights go to MatMul and Neg"),
        ({"outputs": ", float[B,2,S,L] w"}, "weights are an output"),
        ({"outputs": ", float[B,2,S,L] product"}, "scores are used elsewhere"),
        ({"scores": "a = Add(product, bias) s = Mul(a, two)"}, "through Add"),
        ({"scores": "s = Tanh(product)"}, "cannot cap"),
        ({"scores": "hide = Less(bias, two) s = Where(hide, two, product)"}, "through Where"),
        ({"scores": "m = ReduceMax(q) c = Max(m, huge) s = Div(product, c)"}, "through Div"),
        ({"scores": "n = Size(q) f = Cast<to=1>(n) c = Max(f, huge) s = Div(product, c)"}, "through Div"),
    ],
)
def test_what_only_looks_like_attention_is_skipped(source, output, parts, reason):
    with pytest.raises(UnsupportedError, match=f"fused 0 of 1 .*{reason}"):
        fuse(unfused(source, **parts, two=np.float32(2), huge=np.float32(1e6)), output)


@pytest.mark.parametrize(("repeat", "heads"), [("[1, 1, 2, 1, 1]", [2]), ("[1, 2, 1, 1, 1]", [])])
def test_heads_are_shared_only_if_they_were_repeated_in_place(source, output, repeat, heads):
    halves = " ".join(
        f"present_{x} = Concat<axis=2>(past_{x}, {x}) {x}5 = Unsqueeze(present_{x}, third) "
        f"{x}s = Tile({x}5, repeat) {x}f = Flatten<axis=1>({x}s) {x}4 = Reshape({x}f, four)"
        for x in "kv"
    )
    body = f"""repeat = Constant<value_ints={repeat}>() {halves}
        p = Shape<start=2, end=3>(past_k) t = Shape<start=2, end=3>(present_k) start = Squeeze(p) end = Squeeze(t)
        rows = Range(start, end, one) row = Unsqueeze(rows, second) column = Range(zero, end, one)
        keep = LessOrEqual(column, row) y = Attention(q, k4, v4, keep)"""
    inputs = "float[B,4,S,8] q, float[B,2,S,8] k, float[B,2,S,8] v, float[B,2,P,8] past_k, float[B,2,P,8] past_v"
    outputs = "float[B,4,S,8] y, float[B,2,T,8] present_k, float[B,2,T,8] present_v"
    fuse(write(source, body, inputs, outputs, third=[2], four=[0, 4, -1, 8], zero=0, one=1, second=[1]), output)
    assert [node["kv_num_heads"] for node in nodes(output, "GroupQueryAttention")] == heads
    given = {name: normal(1, 2, 3, 8) for name in ("k", "v", "past_k", "past_v")}
    assert_same(source, output, given | {"q": normal(1, 4, 3, 8)})


def test_a_layer_that_reads_another_directly_leaves_neither_behind(source, output):
    attention = "Attention<q_num_heads=2, kv_num_heads=2>"
    write(source, f"h = {attention}(x, x, x) y = {attention}(h, h, h)", "float[B,S,32] x", "float[B,S,32] y")
    assert fuse(source, output).fused == len(nodes(output, "MultiHeadAttention")) == 2
    assert not nodes(output, "Attention")
    assert_same(source, output, {"x": normal(2, 3, 32)})


def test_a_layer_that_is_skipped_part_way_keeps_its_own_nodes(source, output):
    body = """xt = Transpose<perm=[0,1,3,2]>(x) p = MatMul(x, xt) r = Relu(p) s = Mul(r, two) w = Softmax(s)
        ["mix"] h = MatMul(w, x) y = Attention(h, h, h)"""
    write(source, body, "float[B,2,S,8] x", "float[B,2,S,8] y", two=np.float32(2))
    skipped, fused = fuse(source, output).layers
    assert "through Relu" in skipped.reason
    assert fused.operator == "MultiHeadAttention"
    before, after = onnx.load(source), onnx.load(output)
    for old, new in zip(before.graph.node[:6], after.graph.node, strict=False):
        assert (old.op_type, old.input, old.output) == (new.op_type, new.input, new.output)
    assert after.graph.node[5].name == "mix"
    assert after.opset_import == before.opset_import
    assert_same(source, output, {"x": normal(2, 2, 3, 8)})


def test_fixed_sizes_are_kept(source, output):
    body = "t = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, t) w = Softmax(s) y = MatMul(w, x)"
    write(source, body, "float[1,8,8,8] x", "float[1,8,8,8] y")
    with pytest.raises(ArgumentError, match="batch is 2, but the graph fixes it at 1"):
        fuse(source, output, batch=2)
    fuse(source, output)
    assert_same(source, output, {"x": normal(1, 8, 8, 8)})


def test_attention_in_a_branch_is_counted_and_left_to_read_what_it_did(source, output):
    branches = "then_branch = a () => (float[B,2,S,8] u) { u = Attention(h, h, h) }, "
    branches += "else_branch = b () => (float[B,2,S,8] w) { w = Neg(h) }"
    write(source, f"h = Attention(x, x, x) y = If<{branches}>(go)", "float[B,2,S,8] x, bool go", "float[B,2,S,8] y")
    assert [layer.reason and layer.reason[:18] for layer in fuse(source, output).layers] == [None, "it is inside an If"]
    assert_same(source, output, {"x": normal(1, 2, 3, 8), "go": np.array(True)})


def test_a_sharded_graph_gets_its_own_share_of_the_heads(source, output):
    write(source, f"{multi_head('num_heads=4, unidirectional=1', y='part')} y = com.microsoft.AllReduce(part)")
    with pytest.raises(ArgumentError, match="world_size 3 does not divide num_heads 4"):
        fuse(source, output, world_size=3)
    fuse(source, output, world_size=2)
    [node] = nodes(output, "GroupQueryAttention")
    assert (node["num_heads"], node["kv_num_heads"], node["scale"]) == (2, 2, 0.25)
    assert len(nodes(output, "AllReduce")) == 1


def test_world_size_is_refused_for_a_whole_model(source, output):
    with pytest.raises(ArgumentError, match="has all its heads"):
        fuse(write(source, multi_head()), output, world_size=2)
    with pytest.raises(ArgumentError, match="no collective"):
        fuse(unfused(source), output, world_size=2)
