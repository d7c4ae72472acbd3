"""The `on` fixture runs a test on every backend that this process can reach."""

from functools import partial

import pytest
import torch

import fuselane
from fuselane.errors import UnsupportedError
from fuselane.ops import backends
from tests.attention_cases import dirty_the_allocator
from tests.interpreter import INTERPRETED
from tests.reference import (
    assert_gradient,
    assert_lse,
    assert_near,
    attend_each,
    differentiate,
    noise_of_sinks,
    offsets,
    paginate,
)


class Target:
    """The public functions on one backend and device. A call that the Hopper kernels decline skips the test."""

    def __init__(self, backend, device):
        self.backend, self.device = backend, torch.device(device)
        self.interpreted = device == "cpu" and backend != "torch"
        # The interpreter's time goes by tiles, and those of fp32 are small.
        self.dtype = torch.float32 if device == "cpu" and not self.interpreted else torch.float16

    def randn(self, *shape, dtype=None):
        return torch.randn(shape, dtype=dtype or self.dtype, device=self.device)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def qkv(self, queries, keys, *, batch=(), heads=(4, 2), dim=64, value_dim=None, dtype=None):
        """Most tests keep this geometry, as each other one costs a GPU a compilation."""
        shapes = (queries, heads[0], dim), (keys, heads[1], dim), (keys, heads[1], value_dim or dim)
        return [self.randn(*batch, *shape, dtype=dtype) for shape in shapes]

    def dense(self, *tensors, **options):
        return self._call(fuselane.attention, tensors, options)

    def ragged(self, *tensors, **options):
        return self._call(fuselane.attention_varlen, tensors, options)

    def paged(self, *tensors, **options):
        return self._call(fuselane.attention_paged, tensors, options)

    def run(self, layout, sequences, *, page_size=16, **options):
        """Lay out sequences (q, k, v) as "dense", "ragged", "paged" or "decode". Returns (out, lse) for each.

        `layout` may also be a function that takes the place of `dense`, for sequences that are batches themselves.
        """
        qs, ks, vs = zip(*sequences, strict=True)
        options = {"causal": False, "return_lse": True, **options}
        if callable(layout):
            return [layout(*sequence, **options) for sequence in sequences]
        if layout == "dense":
            return list(zip(*self.dense(torch.stack(qs), torch.stack(ks), torch.stack(vs), **options), strict=True))
        q_lens = [len(q) for q in qs]
        cu_q, cu_k = offsets(q_lens, self.device), offsets([len(k) for k in ks], self.device)
        if layout == "ragged":
            out, lse = self.ragged(torch.cat(qs), torch.cat(ks), torch.cat(vs), cu_q, cu_k, **options)
        else:
            cu_q = None if layout == "decode" else cu_q
            out, lse = self.paged(torch.cat(qs), *paginate(ks, vs, page_size), cu_seqlens_q=cu_q, **options)
        return list(zip(out.split(q_lens), lse.split(q_lens, 1), strict=True))

    def check(self, layout, sequences, *, page_size=16, **options):
        """Run, and compare each sequence with float64."""
        reference = partial(attend_each, sequences, seed=self.next_seed(options), **_mathematics(options))
        results = self.run(layout, sequences, page_size=page_size, **options)
        for ours, exact, theirs in zip(results, reference(), reference(dtype=sequences[0][0].dtype), strict=True):
            self._compare_results(ours, exact, theirs, options)

    def gradients(self, layout, sequences, d_outs, d_lses=None, **options):
        """As `differentiate`. What the backward pass leaves unwritten is likely to be NaN."""
        packed = [torch.cat(tensors) for tensors in zip(*sequences, strict=True)]
        dirty = partial(dirty_the_allocator, *packed, *([options["bias"]] if "bias" in options else []))
        return differentiate(partial(self.run, layout), sequences, d_outs, d_lses, before_backward=dirty, **options)

    def check_gradients(self, layout, sequences, *, d_outs=None, through_lse=False, **options):
        """As `check`, and the gradients may be three times as far from float64 as PyTorch's are."""
        if layout in ("paged", "decode") and self.backend != "torch":
            return self.check(layout, sequences, **options)  # the kernels have no backward pass for a cache
        if self.backend == "hopper":  # it may decline only the backward pass
            self.check(layout, sequences, **options)
        d_outs = d_outs or [self.randn(*q.shape[:-1], v.shape[-1], dtype=q.dtype) for q, _, v in sequences]
        d_lses = through_lse and [self.randn(*q[..., 0].mT.shape, dtype=torch.float32) for q, _, _ in sequences]
        reference = partial(differentiate, attend_each, sequences, d_outs, d_lses, **_mathematics(options))
        seed = self.next_seed(options)
        ours = self.gradients(layout, sequences, d_outs, d_lses, **options)
        exact, theirs = reference(seed=seed, wide=True), reference(seed=seed, dtype=sequences[0][0].dtype)
        runs = ours, exact, theirs
        if "sinks" in options:
            noise = noise_of_sinks(exact, d_outs, options["sinks"])
            assert_gradient("d_sinks", *(run.pop("d_sinks")[0] for run in runs), noise)
        for results in zip(*(zip(run.pop("out"), run.pop("lse"), strict=True) for run in runs), strict=True):
            self._compare_results(*results, options)
        for name in ours:
            assert_gradient(name, *(torch.cat(run[name]) for run in runs))
        # The error of a handful of scores is a matter of luck, so only longer sequences are also held to their own.
        for i, (q, k, _) in enumerate(sequences):
            for name in ("d_q", "d_k", "d_v") if min(q.shape[-3], k.shape[-3]) >= 8 else ():
                assert_gradient(f"{name} of sequence {i}", *(run[name][i] for run in runs))

    def _compare_results(self, ours, exact, theirs, options):
        assert ours[0].dtype == theirs[0].dtype
        assert_near("out", ours[0], exact[0], theirs[0])
        coarse = self.backend != "torch" and ours[0].itemsize == 2  # a GPU's own tanh promises 11 bits
        assert_lse(ours[1], exact[1], 1e-4 + coarse * options.get("softcap", 0) * 2**-11)

    def next_seed(self, options):
        """What dropout will draw from torch's generator."""
        if options.get("dropout"):
            torch.manual_seed(state := int(torch.randint(2**31, ())))
            seed = torch.randint(-(2**31), 2**31 - 1, (1,), dtype=torch.int32, device=self.device).item()
            torch.manual_seed(state)
            return seed

    def _call(self, function, tensors, options):
        try:
            return function(*tensors, **options, backend=self.backend)
        except UnsupportedError as error:
            if self.backend == "hopper":
                pytest.skip(str(error))
            raise


def _mathematics(options):
    return {name: x for name, x in options.items() if name not in ("deterministic", "page_size")}


TORCH = [pytest.param(("torch", "cpu"), id="cpu"), pytest.param(("torch", "cuda"), id="torch", marks=pytest.mark.gpu)]
KERNELS = [pytest.param((name, "cuda"), id=name, marks=pytest.mark.gpu) for name in backends.NAMES[:-1]]
if INTERPRETED:
    TORCH, KERNELS = [], [pytest.param(("portable", "cpu"), id="interpreter")]


@pytest.fixture(params=TORCH + KERNELS)
def on(request):
    return Target(*request.param)


@pytest.fixture(params=TORCH)
def on_torch(request):
    return Target(*request.param)


@pytest.fixture(params=[kernel for kernel in KERNELS if kernel.marks])
def on_gpu_kernels(request):
    return Target(*request.param)


@pytest.fixture(params=[kernel for kernel in KERNELS if kernel.id == "hopper"])
def on_hopper(request):
    return Target(*request.param)


@pytest.fixture
def returned_memory():
    """For tests that take gigabytes of a GPU, which the other workers share."""
    yield
    torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def on_cpu():
    return Target("torch", "cpu")
