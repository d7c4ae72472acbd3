"""A chat's turn starts on copies of earlier prompts' pages. test_solo.py compares the bits of INT4 turns."""

import itertools
import random

import pytest
import torch

pytest.importorskip("onnxruntime")

import onnxruntime as ort

from fuselane import LLM
from fuselane.bench import reference
from fuselane.checkpoint import Checkpoint
from fuselane.onnx import export
from tests.engine.chats import computed, converse, watch
from tests.engine.toy import interrupt_at
from tests.onnx.limits import limited
from tests.tiny import save_tiny

_HAS_CUDA = "CUDAExecutionProvider" in ort.get_available_providers()
CUDA = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not _HAS_CUDA, reason="needs onnxruntime-gpu")])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    save_tiny(folder / "source")
    export(folder / "source", folder / "out")
    return folder


@pytest.fixture
def llm(folder):
    return LLM(folder / "out", runtime="onnx", device="cpu")


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("family", ["llama", "mistral"])  # the second has a sliding window
def test_turns_reuse_pages_and_follow_the_reference(tmp_path, family, device):
    save_tiny(tmp_path / "source", family, head_dim=64)
    dtype = torch.float32 if device == "cpu" else torch.float16
    llm = LLM(export(tmp_path / "source", tmp_path / "out", dtype=dtype).path, runtime="onnx", device=device)
    model, steps = Checkpoint.open(tmp_path / "source").load(None, dtype, "cpu", 512), watch(llm)
    turns = converse(llm, ["Hi", "Tell me all about rivers. " * 4, "Hi"], 6)
    assert computed(steps) < sum(len(prompt) for prompt, _ in turns) * 0.6
    assert {page.device.type for page in llm.engine.runner.cache.pages.values()} == {device}
    for prompt, said in turns:
        reference.check_greedy(said, reference.logits(model, prompt + said[:-1], len(said)), dtype)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.9, "top_p": 0.9, "seed": 3}], ids=["greedy", "sampled"])
def test_turns_equal_torch_with_scores_between_them(folder, llm, options):
    expected = converse(LLM(folder / "source", device="cpu"), ["Hi", "Hello"], 3, **options)
    assert converse(llm, ["Hi", "Hello"], 3, **options) == expected
    llm.score([("Two and two " * 9, "make four")])
    assert converse(llm, ["Hello", "Hi"], 3, **options)[::2] == expected[1::2]


def test_generate_neither_copies_nor_reuses(llm):
    steps, ids = watch(llm), llm.chat_prompt(messages := user("Tell me all about rivers"))
    llm.generate(ids, max_new_tokens=1)
    assert not llm.engine.runner.cache.pages
    llm.chat(messages, max_new_tokens=1)
    llm.generate(ids, max_new_tokens=1)
    list(llm.stream(messages, max_new_tokens=1))
    assert [len(step.token_ids) for step in steps] == [len(ids)] * 3 + [len(ids) % 16]


def test_old_chats_take_bounded_memory(llm):
    rng = random.Random(0)
    with limited(llm, 1 << 16, 512, kept_tokens=160):
        for _ in range(60):
            llm.chat(messages := user(rng.randbytes(30).hex()), max_new_tokens=2)
        held = sum(page.untyped_storage().nbytes() for page in llm.engine.runner.cache.pages.values())
    token_bytes = llm.config.layers * 2 * llm.config.kv_heads * llm.config.head_dim * 4
    assert 160 <= held / token_bytes <= 160 + len(llm.chat_prompt(messages)) + 16


def test_an_interrupt_leaves_no_wrong_copy(llm):
    """The cache is so small that each chat takes the other's page numbers."""
    first, second = user("a" * 20), user("b" * 20)
    turns = [first, second, second + user("c")]
    expected = [llm.generate(llm.chat_prompt(messages), max_new_tokens=2) for messages in turns]
    with limited(llm, len(llm.chat_prompt(turns[2])) + 2, 32):
        for point in itertools.count(0, 13):
            assert llm.chat(first, max_new_tokens=2) == expected[0]
            try:
                with interrupt_at(point):
                    llm.chat(turns[1], max_new_tokens=2)
                    llm.chat(turns[2], max_new_tokens=2)
                break
            except KeyboardInterrupt:
                assert [llm.chat(messages, max_new_tokens=2) for messages in turns] == expected
    assert point > 500
