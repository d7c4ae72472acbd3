"""The `on` fixture runs a test on every backend that this process can reach."""

import pytest
import torch

import fuselane
from fuselane.errors import UnsupportedError
from fuselane.ops import backends
from tests.interpreter import INTERPRETED
from tests.reference import assert_attention, offsets, paginate


class Target:
    """The public functions on one backend and device. A call that the Hopper kernels decline skips the test."""

    def __init__(self, backend, device):
        self.backend, self.device = backend, torch.device(device)
        self.dtype = torch.float32 if device == "cpu" else torch.float16
        self.interpreted = device == "cpu" and backend != "torch"

    def randn(self, *shape, dtype=None):
        return torch.randn(shape, dtype=dtype or self.dtype, device=self.device)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def qkv(self, queries, keys, *, batch=(), heads=(4, 2), dim=64, dtype=None):
        """Most tests keep this geometry, as each other one costs a GPU a compilation."""
        shapes = (queries, heads[0]), (keys, heads[1]), (keys, heads[1])
        return [self.randn(*batch, *shape, dim, dtype=dtype) for shape in shapes]

    def dense(self, *tensors, **options):
        return self._call(fuselane.attention, tensors, options)

    def ragged(self, *tensors, **options):
        return self._call(fuselane.attention_varlen, tensors, options)

    def paged(self, *tensors, **options):
        return self._call(fuselane.attention_paged, tensors, options)

    def run(self, layout, sequences, *, page_size=16, **options):
        """Lay out sequences (q, k, v) as "dense", "ragged", "paged" or "decode". Returns (out, lse) for each."""
        qs, ks, vs = zip(*sequences, strict=True)
        options = {"causal": False, "return_lse": True, **options}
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
        results = self.run(layout, sequences, page_size=page_size, **options)
        for (out, lse), sequence in zip(results, sequences, strict=True):
            assert_attention(out, *sequence, lse, **options)

    def _call(self, function, tensors, options):
        try:
            return function(*tensors, **options, backend=self.backend)
        except UnsupportedError as error:
            if self.backend == "hopper":
                pytest.skip(str(error))
            raise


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
