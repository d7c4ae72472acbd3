import pytest
import torch

from fuselane.checkpoint import Checkpoint
from fuselane.engine import arguments, memory
from fuselane.errors import OutOfMemoryError
from fuselane.model.batch import KVCache

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")


@pytest.fixture
def plan(monkeypatch):
    def plan(preset, free, device=GPU, weights=None, **limits):
        monkeypatch.setattr(memory, "free_memory", lambda device: int(free))
        checkpoint = Checkpoint.random(preset)
        size = checkpoint.weight_bytes(weights, torch.bfloat16)
        limits = memory.plan_limits(checkpoint.config, size, torch.bfloat16, device, quantized=bool(weights), **limits)
        assert size + limits.cache_tokens * KVCache.bytes_per_token(checkpoint.config, torch.bfloat16) < free
        assert limits.max_context <= limits.cache_tokens
        return limits

    return plan


def test_a_large_device_gives_the_whole_context(plan):
    limits = plan("llama-3-8b", 80e9)
    assert (limits.max_context, limits.page_size, limits.step_tokens) == (8192, 64, 2048)
    assert limits.cache_tokens > 300_000


@pytest.mark.parametrize(("preset", "weights"), [("llama-3-8b", "int4"), ("llama-3.2-1b", None)])
def test_smaller_activations_allow_longer_steps(plan, preset, weights):
    assert plan(preset, 80e9, weights=weights).step_tokens == 4096


def test_the_cache_is_no_larger_than_the_limits_can_use(plan):
    assert plan("llama-3.2-1b", 80e9, max_context=100).cache_tokens == 256 * 128


@pytest.mark.parametrize("device", [CPU, GPU])
def test_defaults_shrink_to_fit_a_small_device(plan, device):
    assert 2048 < plan("llama-3.2-1b", 3.5e9, device).max_context < 131072
    assert plan("llama-3-8b", 7e9, device, "int4").max_context >= 2048


@pytest.mark.parametrize("device", [CPU, GPU])
def test_a_cache_of_rows_leaves_room_for_copies_of_prompts(plan, device):
    rows, pages = plan("llama-3-8b", 40e9, device, paged=False), plan("llama-3-8b", 40e9, GPU)
    assert rows.cache_tokens == pytest.approx(pages.cache_tokens / 3, rel=0.02)
    assert (rows.kept_tokens, rows.keeps_replies, pages.keeps_replies) == (8192, False, True)


def test_given_limits_are_kept_or_refused(plan):
    assert plan("llama-3.2-1b", 3.5e9, max_context=22_000).max_context == 22_000
    assert plan("llama-3.2-1b", 3.5e9, cache_tokens=100).max_context == 100
    for limit in ("max_context", "cache_tokens"):
        with pytest.raises(OutOfMemoryError, match=r"100,000 tokens.*lower max_context and cache_tokens to at most"):
            plan("llama-3.2-1b", 3.5e9, **{limit: 100_000})


@pytest.mark.parametrize(
    ("free", "cache_tokens", "spared"), [(80e9, None, True), (80e9, 470_000, False), (24e9, None, False)]
)
def test_only_plentiful_memory_is_spared(plan, monkeypatch, free, cache_tokens, spared):
    limits, checkpoint = plan("llama-3-8b", free, cache_tokens=cache_tokens), Checkpoint.random("llama-3-8b")
    monkeypatch.setattr(memory, "free_memory", lambda device: free - checkpoint.weight_bytes(None, torch.bfloat16))
    assert memory.can_spare(560_000_000, checkpoint.config, limits, torch.bfloat16, GPU) is spared


def test_weights_that_cannot_fit_are_refused(plan):
    with pytest.raises(OutOfMemoryError, match=r"8\.00 GB free, but the model needs 16\..*int4"):
        plan("llama-3-8b", 8e9)


def test_a_failed_allocation_is_explained():
    with pytest.raises(OutOfMemoryError, match="cpu ran out of memory"), memory.explained(CPU):
        torch.empty(1 << 60, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="size"), memory.explained(CPU):
        torch.zeros(2) + torch.zeros(3)


def test_the_default_dtype_suits_the_device():
    stored = [torch.float32, torch.bfloat16, torch.float16]
    assert [arguments.dtype(None, dtype, CPU) for dtype in stored] == [torch.float32] * 3
    assert [arguments.dtype(None, dtype, GPU) for dtype in stored] == [torch.bfloat16, torch.bfloat16, torch.float16]
