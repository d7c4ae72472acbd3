"""A loaded model under other limits."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from fuselane.engine.engine import Engine
from fuselane.onnx.cache import RowCache


@contextmanager
def limited(llm, cache_tokens, step_tokens, **others):
    """Small steps cut prompts into chunks, and a small cache preempts."""
    sizes = {"max_context": min(cache_tokens, 320), "cache_tokens": cache_tokens, "step_tokens": step_tokens}
    limits, runner = replace(llm.engine.limits, **sizes | others), llm.engine.runner
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "cache", RowCache(llm.config, limits, llm.dtype, llm.device))
        patch.setattr(llm, "engine", Engine(runner, limits))
        yield
