"""Every kernel compiles for an H100, fits it and uses its tensor cores. No GPU is needed."""

import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch

from tests.interpreter import INTERPRETED

if INTERPRETED:
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)
pytest.importorskip("triton")


from fuselane.kernels.problems import Attention, Backward, Norm, Product, Rotation
from fuselane.kernels.resources import disassemble, resources
from fuselane.kernels.toolchain import H100, TRITON, compiling_for
from fuselane.kernels.weights import Fp8Weight, Int4Weight
from fuselane.ops import backends
from tests.kernels.sass import loops, unset_descriptors


def floats(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def ints(*shape):
    return torch.empty(shape, dtype=torch.int32)


def compile_all(function, *arguments, spilled_bytes=0, parks=False):
    """The resources of the last kernel that the call would launch, once all of them are known to fit."""
    with compiling_for(H100) as kernels:
        function(*arguments)
    for kernel in kernels:
        used = resources(kernel)
        sass = disassemble(kernel, "-sass")
        if parks:  # values that wait in memory while the loop runs cost nothing
            assert [body.count("LDL") for body in loops(sass)] == [0], kernel.name
        else:
            assert used.spilled_bytes <= spilled_bytes, kernel.name
        assert used.shared_bytes <= H100.shared_bytes, kernel.name
        assert not used.serialized, kernel.name
        assert not unset_descriptors(sass), kernel.name
        # Barriers are allocated last. One that lies far from the others shares its memory with a tile.
        starts = re.findall(r"SYNCS\.EXCH.*?\[\w+(?:\+(0x\w+))?\]", sass)
        barriers = [int(start or "0", 16) for start in starts]
        assert not barriers or max(barriers) - min(barriers) < 512, kernel.name
    return resources(kernels[-1])


def attention(layout, dim, dtype, batch=2, length=512):
    q, k = floats(batch, length, 12, dim, dtype=dtype), floats(batch, length, 3, dim, dtype=dtype)
    cache = {"right": 0, "page_table": ints(batch, 2 + length // 64), "kv_lens": ints(batch)}
    return {
        "dense": Attention(q, k, k),
        "ragged": Attention(q[:1], k[:1], k[:1], ints(batch + 1), ints(batch + 1), left=5, right=0, return_lse=True),
        "paged": Attention(q[:1], k[:, :64], k[:, :64], cu_seqlens_q=ints(batch + 1), **cache),
        "decode": Attention(q[:, :1], k[:, :16], k[:, :16], left=99, **cache),
    }[layout]


@pytest.mark.parametrize("backend", ["hopper", "portable"])
@pytest.mark.parametrize(
    ("layout", "dim", "dtype"),
    [
        ("dense", 256, torch.float16),
        ("ragged", 128, torch.bfloat16),
        ("paged", 64, torch.bfloat16),
        ("decode", 64, torch.float16),
        ("decode", 128, torch.bfloat16),
    ],
    ids=str,
)
def test_attention(backend, layout, dim, dtype):
    kernels, problem = backends.load(backend, "attention"), attention(layout, dim, dtype)
    assert not kernels.refusals(problem)
    assert compile_all(kernels.forward, problem, parks=backend == "portable" and dim == 256).matrix_instructions


@pytest.mark.parametrize("backend", ["hopper", "portable"])
@pytest.mark.parametrize(("layout", "dim"), [("dense", 128), ("ragged", 128), ("paged", 64), ("decode", 128)])
def test_a_new_length_or_batch_compiles_nothing(backend, layout, dim):
    kernels, compiled = backends.load(backend, "attention"), []
    for sizes in (2, 512), (1, 65), (3, 1001), (16, 4096), (1, 33333):
        problem = attention(layout, dim, torch.bfloat16, *sizes)
        with compiling_for(H100) as launched:
            kernels.forward(problem)
            if layout == "dense":
                kernels.backward(problem, Backward(*problem._replace(return_lse=True).new_results(), problem.q))
        compiled.append([kernel.hash for kernel in launched])
    assert all(each == compiled[0] for each in compiled)


@pytest.mark.parametrize(("dim", "value_dim"), [(80, 80), (192, 128)])
def test_hopper_heads_in_parts(dim, value_dim):
    problem = attention("dense", dim, torch.float16)
    compile_all(backends.load("hopper", "attention").forward, problem._replace(v=problem.v[..., :value_dim]))


@pytest.mark.parametrize(("layout", "fp8_queries"), [("dense", True), ("paged", False), ("decode", False)])
def test_hopper_fp8_attention(layout, fp8_queries):
    """A few scalars may spill. FP8 products are QGMMA, and values must not be transposed byte by byte."""
    problem, scale = attention(layout, 128, torch.float8_e4m3fn), floats(1, dtype=torch.float32)
    queries = {"q_scale": scale, "out_dtype": torch.bfloat16} if fp8_queries else {"q": floats(*problem.q.shape)}
    problem, kernels = problem._replace(k_scale=scale, v_scale=scale, **queries), backends.load("hopper", "attention")
    assert not kernels.refusals(problem)
    compile_all(kernels.forward, problem, spilled_bytes=64)
    with compiling_for(H100) as launched:
        kernels.forward(problem)
    sass = disassemble(launched[-1], "-sass")
    assert ("QGMMA" in sass) == fp8_queries
    assert "STS.U8" not in sass


@pytest.mark.parametrize("dim", [64, 128])
def test_hopper_backward(dim):
    """Its blocks take 208 of a thread's 240 registers. Some scalars may spill, but a block would be 128 bytes."""
    problem = attention("dense", dim, torch.bfloat16)._replace(return_lse=True)
    out, lse = problem.new_results()
    compile_all(backends.load("hopper", "attention").backward, problem, Backward(out, lse, out), spilled_bytes=127)


def product(tokens, inputs, outputs, group, dtype):
    """With a norm and a gate if it widens, as in a model, and otherwise with a residual."""
    weight = floats(outputs, inputs, dtype=dtype)
    if group:
        weight = Int4Weight(ints(outputs, inputs // 8), floats(inputs // group, outputs, 2, dtype=dtype), inputs)
    x, bias = floats(tokens, inputs, dtype=dtype), floats(outputs, dtype=dtype)
    if outputs > inputs:
        return Product(x, weight, bias, Norm(floats(inputs, dtype=dtype), 1e-5), gated=True)
    return Product(x, weight, residual=floats(tokens, outputs, dtype=dtype))


@pytest.mark.parametrize("backend", ["hopper", "portable"])
@pytest.mark.parametrize("tokens", [1, 8, 64, 2048])
@pytest.mark.parametrize(
    "shape", [(4096, 28672, 128, torch.bfloat16), (14336, 4096, 128, torch.float16), (576, 3072, 32, torch.bfloat16)]
)
def test_int4_products(backend, tokens, shape):
    assert compile_all(backends.load(backend, "layers").linear, product(tokens, *shape)).matrix_instructions


@pytest.mark.parametrize("tokens", [1, 64])
@pytest.mark.parametrize("name", ["nf4", "fp8", "grouped fp8"])
def test_hopper_products_of_other_formats(name, tokens):
    scales, values = floats(64, 28672, dtype=torch.float32), floats(28672, 4096, dtype=Fp8Weight.DTYPE)
    weight = {
        "nf4": Int4Weight(ints(28672, 512), scales[..., None], 4096, "nf4"),
        "fp8": Fp8Weight(values, scales[:1], 4096),
        "grouped fp8": Fp8Weight(values, scales[:32], 128),
    }[name]
    layers, plain = backends.load("hopper", "layers"), product(tokens, 4096, 28672, None, torch.bfloat16)
    assert not layers.linear_refusals(given := replace(plain, weight=weight))
    assert compile_all(layers.linear, given).matrix_instructions


@pytest.mark.parametrize("group", [32, 64])
def test_each_group_of_a_lone_token_is_summed_apart(group):
    """A group is one chain of tensor core instructions. A longer chain has run on into another group's sums."""
    with compiling_for(H100) as kernels:
        backends.load("hopper", "layers").linear(product(1, 1024, 64, group, torch.bfloat16))
    links = Counter()
    for sums in re.findall(r"mma\.sync\S+ +\{(.*?)\}", kernels[0].asm["ptx"]):
        links.update(re.findall(r"%\w+", sums))
    assert set(links.values()) == {group // 16}


@pytest.mark.parametrize("tokens", [2, 64])
def test_16_bit_products(tokens):
    linear = backends.load("hopper", "layers").linear
    assert compile_all(linear, product(tokens, 4096, 28672, None, torch.bfloat16)).matrix_instructions


def test_each_kernel_of_a_decoded_layer_fits_beside_the_next_and_spares_l2():
    layers, qkv, pages = backends.load("hopper", "layers"), floats(1, 48, 128), floats(2, 64, 8, 128)
    rotation = Rotation(qkv, floats(1, 128, dtype=torch.float32), ints(1), pages, pages)
    problem = Attention(qkv[:, None, :32], pages, pages, page_table=ints(1, 2), kv_lens=ints(1), right=0)
    with compiling_for(H100) as kernels:
        layers.linear(product(1, 4096, 6144, 128, torch.bfloat16))
        layers.attend(rotation, problem)
        for inputs, outputs in (4096, 4096), (4096, 28672), (14336, 4096):
            layers.linear(product(1, inputs, outputs, 128, torch.bfloat16))
    for kernel, following in zip(kernels, kernels[1:] + kernels[:1], strict=True):
        used = resources(kernel)
        assert used.shared_bytes + following.metadata.shared + 1024 <= H100.shared_bytes
        assert used.registers * 32 * kernel.metadata.num_warps <= 1 << 15
        assert not used.spilled_bytes
        assert all("desc" in copy for copy in re.findall(r"UTMALDG.*", disassemble(kernel, "-sass")))


@pytest.mark.skipif(TRITON >= (3, 8), reason="Triton sees to this itself")
def test_a_cache_key_does_not_depend_on_what_was_launched_before():
    """Otherwise a process with other first calls would miss the cache on disk."""
    code = "from fuselane.kernels.portable import pointwise as p; p.{}.cache_key; print(p._normalize.cache_key)"
    keys = {subprocess.check_output([sys.executable, "-c", code.format(first)]) for first in ("_normalize", "_rotate")}
    assert len(keys) == 1


def test_compiling_prints_nothing_even_at_exit(tmp_path):
    code = (
        "from tests.kernels.test_compile import *\n"
        "compile_all(backends.load('hopper', 'layers').linear, product(2, 512, 64, None, torch.float16))"
    )
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", code], stderr=subprocess.STDOUT, env=environment) == b""


def test_pointwise_steps():
    layers, norm, pages = backends.load("portable", "layers"), Norm(floats(128), 1e-5), floats(2, 16, 8, 128)
    turns = floats(3, 128, dtype=torch.float32)
    compile_all(layers.rotate, Rotation(floats(3, 48, 128), turns, ints(3), pages, pages, norm, norm))
    compile_all(layers.linear, product(20, 64, 256, None, torch.bfloat16))
    tokens = backends.load("portable", "tokens")
    compile_all(tokens.take_rows, floats(9, 5120), ints(3))
    assert compile_all(tokens.first_largest, floats(3, 128256), ints(3)).registers <= 128
