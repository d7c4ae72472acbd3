import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from fuselane import LLM, Completion, FuselaneError
from fuselane.engine import memory, runner
from fuselane.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError, UnsupportedError
from tests.engine.toy import interrupt_at
from tests.tiny import BOS, END_OF_TURN, EOS, FAMILIES, save_tiny

SAMPLED = {"temperature": 0.9, "top_k": 50, "top_p": 0.9, "seed": 3}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_tiny(folder)


@pytest.fixture
def llm(saved):
    return LLM(saved[0], device="cpu")


def prompts_of(*lengths):
    return [random.Random(length).choices(range(256), k=length) for length in lengths]


@torch.no_grad()
def greedy(reference, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(reference(torch.tensor([ids])).logits[0, -1].argmax().item())
    return ids[len(prompt) :]


def dictate(llm, tokens):
    """Make the model say `tokens`, one a step, in every row."""
    script = iter(tokens)
    llm.model.head = lambda hidden: torch.eye(llm.config.vocab_size)[[next(script)] * len(hidden)]
    return llm


@pytest.mark.parametrize("family", FAMILIES)
def test_a_ragged_batch_equals_transformers_in_any_order(tmp_path, family):
    reference, prompts, counts = save_tiny(tmp_path, family), prompts_of(1, 16, 17, 33, 500), [20, 3, 17, 9, 4]
    expected = [greedy(reference, prompt, count) for prompt, count in zip(prompts, counts, strict=True)]
    llm = LLM(tmp_path, device="cpu")
    for order in ([0, 1, 2, 3, 4], [4, 3, 2, 1, 0], [2, 4, 0], [3], [3, 3]):
        batch = llm.generate([prompts[i] for i in order], max_new_tokens=[counts[i] for i in order], ignore_eos=True)
        assert [completion.token_ids for completion in batch] == [expected[i] for i in order]


def test_no_token_id_is_taken_for_padding(saved, llm):
    prompts = [[BOS, 5, EOS, 7], [BOS, 9], [0, 0, EOS]]
    batch = llm.generate(prompts, max_new_tokens=4)
    assert [completion.token_ids for completion in batch] == [greedy(saved[1], prompt, 4) for prompt in prompts]


@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_preemption_and_neighbours_change_nothing(saved, llm, options):
    prompts, options = prompts_of(8, 10, 16, 32, 32, 5), options | {"max_new_tokens": 30, "ignore_eos": True}
    solo = [llm.generate([prompt], **options)[0] for prompt in prompts]
    assert llm.generate(prompts, **options) == solo
    assert LLM(saved[0], device="cpu", cache_tokens=64).generate(prompts, **options) == solo


def test_seeds(llm):
    def draw(seed):
        return [tuple(c.token_ids) for c in llm.generate(["a", "a"], max_new_tokens=12, temperature=1.0, seed=seed)]

    assert draw([1, -2]) == [draw(1)[0], draw(-2)[1]]
    assert len({*draw(1), *draw(1 << 80), *draw(None), *draw(None)}) == 6


@pytest.mark.parametrize("end", [EOS, END_OF_TURN, 65])
def test_every_end_token_ends_unless_ignored(tmp_path, end):
    save_tiny(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, END_OF_TURN, 65]}))
    llm, script = LLM(tmp_path, device="cpu"), [*b"hi", end, *b"yo"]
    assert dictate(llm, script).generate("x", max_new_tokens=3) == [Completion("hi", script[:3], "stop")]
    [ignored] = dictate(llm, script).generate("x", max_new_tokens=5, ignore_eos=True)
    assert (ignored.token_ids, ignored.finish_reason) == (script, "length")


def test_chat_applies_the_template_with_one_bos(llm):
    conversation = [{"role": "user", "content": "Hi"}]
    ids = [BOS, *b"user: Hi", END_OF_TURN, *b"assistant:"]
    assert llm.chat_prompt(conversation) == ids
    [expected] = llm.generate([ids], max_new_tokens=8)
    assert llm.chat([conversation] * 2, max_new_tokens=8) == [expected] * 2
    assert llm.chat(conversation, max_new_tokens=8) == [expected]


@pytest.mark.parametrize(
    ("said", "stop", "pieces", "reason"),
    [
        ("a🚀b".encode(), None, ["a", "🚀", "b"], "length"),
        ("a🚀".encode()[:-1], None, ["a", "\N{REPLACEMENT CHARACTER}"], "length"),
        (b"aDEFGHIJ", "DEFGHIJ", ["a"], "stop"),
        (b"aDEFxDE", ["DEFGHIJ", "zz"], ["a", "DEFx", "DE"], "length"),
        ("é🚀".encode(), "🚀", ["é"], "stop"),
    ],
)
def test_streamed_text_is_the_final_text(llm, said, stop, pieces, reason):
    options = {"max_new_tokens": len(said), "stop": stop}
    assert list(dictate(llm, said).stream("x", **options)) == pieces
    assert dictate(llm, said).generate(["x"], **options) == [Completion("".join(pieces), list(said), reason)]


def test_a_stop_string_ends_the_work(llm):
    assert dictate(llm, b"ab.").generate("x", stop=".")[0].text == "ab"  # a fourth step would find no script


def test_streams_can_be_interleaved_and_abandoned(saved):
    llm, options = LLM(saved[0], device="cpu", cache_tokens=64), SAMPLED | {"max_new_tokens": 40, "ignore_eos": True}
    expected = llm.generate(["one", "two"], **options)
    one, two, abandoned = (llm.stream(prompt, **options) for prompt in ("one", "two", "three"))
    first = next(one)
    next(abandoned)
    llm.score([("a" * 60, "b")])
    assert "".join(two) == expected[1].text
    del abandoned
    assert llm.generate(["one", "two"], **options) == expected
    assert first + "".join(one) == expected[0].text


def test_an_interrupted_call_leaves_the_model_usable(saved):
    llm, prompts = LLM(saved[0], device="cpu", cache_tokens=64), prompts_of(20, 60)

    def work():
        return llm.score([(prompts[0], [1])]), llm.generate(prompts, max_new_tokens=4)

    expected = work()
    for point in range(0, 2400, 61):
        with pytest.raises(KeyboardInterrupt), interrupt_at(point):
            work()
        assert work() == expected


def test_threads(llm):
    prompts = prompts_of(*range(1, 13))
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda prompt: llm.generate([prompt], max_new_tokens=10, **SAMPLED)[0], prompts)
        assert list(results) == llm.generate(prompts, max_new_tokens=10, **SAMPLED)


def test_the_context_shortens_a_completion_and_says_so(saved):
    llm = LLM(saved[0], device="cpu", max_context=16)
    for asked in (16, 32):
        with pytest.warns(UserWarning, match="1 of 2 completions ended short of max_new_tokens.*16 tokens"):
            cut, whole = llm.generate(prompts_of(8, 2), max_new_tokens=[asked, 14], ignore_eos=True)
        assert (cut.token_ids, cut.finish_reason) == (greedy(saved[1], *prompts_of(8), 8), "length")
        assert len(whole.token_ids) == 14


def test_a_request_that_can_never_fit_is_refused_and_the_next_is_served(saved):
    llm = LLM(saved[0], device="cpu", cache_tokens=64)
    with pytest.raises(ArgumentError, match=r"prompts\[0\] has 100 tokens.*64 tokens.*cache_tokens"):
        llm.generate(prompts_of(100, 3))
    assert llm.generate(prompts_of(63), max_new_tokens=1)[0].token_ids == greedy(saved[1], *prompts_of(63), 1)


@pytest.mark.parametrize("chunked", [False, True])
def test_logits_and_scores_equal_transformers(saved, llm, monkeypatch, chunked):
    if chunked:
        monkeypatch.setattr(runner, "_LOGITS_AT_ONCE", 7 * llm.config.vocab_size)
        llm.engine.limits = replace(llm.engine.limits, step_tokens=50, cache_tokens=512)
    texts, cuts = prompts_of(2, 512, 40, 130, 17), [1, 300, 39, 1, 5]
    with torch.no_grad():
        expected = [saved[1](torch.tensor([text])).logits[0] for text in texts]
    torch.testing.assert_close(llm.logits(texts), expected, atol=2e-5, rtol=1e-5)

    scores = llm.score([(text[:cut], text[cut:]) for text, cut in zip(texts, cuts, strict=True)])
    for text, cut, logits, score in zip(texts, cuts, expected, scores, strict=True):
        chosen = logits.double().log_softmax(1)[range(cut - 1, len(text) - 1), text[cut:]]
        assert score.logprob == pytest.approx(chosen.sum().item(), rel=1e-6)


def test_only_the_greedy_continuation_is_greedy(saved, llm):
    best = greedy(saved[1], [1, 2], 5)
    scores = llm.score([([1, 2], best), ([1, 2], [*best[:4], best[4] ^ 1]), ([1, 2], [best[0] ^ 1, *best[1:]])])
    assert [score.is_greedy for score in scores] == [True, False, False]
    assert llm.score([("ab", " c")]) == llm.score([([BOS, *b"ab"], list(b" c"))])


def test_log_softmax_is_fp32_in_a_16_bit_model(saved):
    llm, [text] = LLM(saved[0], device="cpu", dtype="bf16"), prompts_of(100)
    chosen = llm.logits([text[:-1]])[0].double().log_softmax(1)[range(99), text[1:]]
    assert llm.score([(text[:1], text[1:])])[0].logprob == pytest.approx(chosen.sum().item(), rel=1e-6)


def test_the_callers_torch_modes_do_not_matter(saved, llm):
    expected = llm.logits("abc"), llm.generate("abc", max_new_tokens=5)
    with torch.inference_mode():
        other = LLM(saved[0], device="cpu")
    with torch.autocast("cpu"):
        assert torch.equal(other.logits("abc")[0], expected[0][0])
        assert other.generate("abc", max_new_tokens=5) == expected[1]


def test_prompts_come_in_many_shapes_and_are_not_changed(llm):
    ids = [BOS, *b"hi"]
    expected = llm.generate([ids], max_new_tokens=3)
    for prompts in ("hi", ["hi"], iter(["hi"]), ids, [tuple(ids)], np.array([ids]), [torch.tensor(ids)]):
        assert llm.generate(prompts, max_new_tokens=np.int64(3)) == expected
    assert ids == [BOS, *b"hi"]
    assert llm.generate([]) == llm.chat([]) == llm.logits([]) == llm.score([]) == []


def test_a_model_without_a_tokenizer_works_on_ids(saved):
    llm = LLM.random(saved[0] / "config.json", weights="int4", device="cpu")
    [completion] = llm.generate([[1, 2]], max_new_tokens=5, ignore_eos=True)
    assert (completion.text, len(completion.token_ids)) == ("", 5)
    assert list(llm.stream([1, 2], max_new_tokens=5, ignore_eos=True)) == completion.token_ids
    for call in (lambda: llm.generate("hi"), lambda: llm.generate([1], stop="."), lambda: llm.chat([[]])):
        with pytest.raises(UnsupportedError, match="needs a tokenizer"):
            call()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"prompts": ["a", ""]}, ArgumentError, r"prompts\[1\] is empty"),
        ({"prompts": ["a", []]}, ArgumentError, r"prompts\[1\] is empty"),
        ({"prompts": ["a", "b" * 511]}, ArgumentError, r"prompts\[1\] has 512 tokens; shorten it to 511"),
        ({"prompts": "b" * 10**8}, ArgumentError, "in its first 131072 characters"),
        ({"prompts": [[1], [264]]}, ArgumentError, "token id 264.*0 to 263"),
        ({"prompts": [[-1]]}, ArgumentError, "token id -1"),
        ({"prompts": [[1, 2.0]]}, ArgumentTypeError, "token 1 of the prompt is 2.0"),
        ({"prompts": ["a", None]}, ArgumentTypeError, r"prompts\[1\] is None"),
        ({"prompts": [b"a"]}, ArgumentTypeError, "text or a list of token ids"),
        ({"prompts": [{"role": "user", "content": "Hi"}]}, ArgumentTypeError, "chat messages; use chat"),
        ({"prompts": ["a", [{"role": "user", "content": "Hi"}]]}, ArgumentTypeError, "chat messages; use chat"),
        ({"prompts": None}, ArgumentTypeError, "prompts is None"),
        ({"max_new_tokens": 0}, ArgumentError, "max_new_tokens is 0"),
        ({"max_new_tokens": 1.5}, ArgumentTypeError, "max_new_tokens is 1.5"),
        ({"max_new_tokens": [1, 2]}, ArgumentError, "2 values for 1 prompts"),
        ({"temperature": -1}, ArgumentError, "temperature is -1"),
        ({"temperature": float("nan")}, ArgumentError, "temperature is nan"),
        ({"temperature": "hot"}, ArgumentTypeError, "temperature is 'hot'"),
        ({"top_k": 0}, ArgumentError, "top_k is 0"),
        ({"top_p": 0}, ArgumentError, "top_p is 0"),
        ({"top_p": 1.5}, ArgumentError, "top_p is 1.5"),
        ({"seed": "1"}, ArgumentTypeError, "seed is '1'"),
        ({"stop": [""]}, ArgumentError, "stop holds an empty string"),
        ({"stop": [2]}, ArgumentTypeError, "stop holds 2"),
        ({"ignore_eos": "no"}, ArgumentTypeError, "ignore_eos is 'no'"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(llm, arguments, error, message):
    with pytest.raises(error, match=message):
        dictate(llm, []).generate(**{"prompts": ["a"]} | arguments)


def test_other_verbs_refuse_bad_requests(llm, monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda device: 10_000)
    for call, error, message in [
        (lambda: llm.stream(""), ArgumentError, "the prompt is empty"),  # at the call, not at the first piece
        (lambda: llm.chat("hi"), ArgumentTypeError, "conversations is 'hi'"),
        (lambda: llm.logits([[1] * 513]), ArgumentError, "513 tokens"),
        (lambda: llm.logits([[1] * 100]), OutOfMemoryError, "the logits would take"),
        (lambda: llm.score(("ab", "cd")), ArgumentTypeError, r"pairs\[0\] is 'ab'"),
        (lambda: llm.score([("a", [1])]), ArgumentTypeError, "two texts"),
        (lambda: llm.score([("a", "")]), ArgumentError, r"continuation of pairs\[0\] is empty"),
        (lambda: llm.score([([1] * 512, [1, 2])]), ArgumentError, "514 tokens"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(
    "option",
    [
        {"weights": "int3"},
        {"dtype": torch.int8},
        {"device": "gpu"},
        {"device": "meta"},
        {"device": "cuda:99"},
        {"max_context": 513},
        {"max_context": 100, "cache_tokens": 64},
        {"cache_tokens": 0},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(saved, option):
    with pytest.raises(FuselaneError, match=next(iter(option))):
        LLM(saved[0], **option)


@pytest.mark.hub
def test_smollm2_equals_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, llm = transformers.AutoTokenizer.from_pretrained(name), LLM(name, device="cpu")
    question = [{"role": "user", "content": "Hi"}]
    chat = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    texts, expected = ["Once", "def fibonacci(n):\n", chat, "Rivers, when they reach the sea, " * 5], []
    for text in texts:
        inputs = tokenizer(text, return_tensors="pt")
        ids = reference.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs.input_ids.shape[1] :].tolist()
        reason = "stop" if ids[-1] == tokenizer.eos_token_id else "length"
        expected.append(Completion(tokenizer.decode(ids, skip_special_tokens=True), ids, reason))
    assert llm.generate(texts, max_new_tokens=12) == expected
    assert llm.generate(texts[::-1], max_new_tokens=12) == expected[::-1]
    assert "".join(llm.stream(question, max_new_tokens=12)) == expected[2].text
    assert expected[2].finish_reason == "stop"


def test_a_stop_string_may_be_a_special_token(tmp_path):
    model = save_tiny(tmp_path)
    model.lm_head.weight.data[END_OF_TURN] = 2 * model.lm_head.weight[model(torch.tensor([[5]])).logits.argmax()]
    model.save_pretrained(tmp_path)
    [completion] = LLM(tmp_path, device="cpu").generate([5], max_new_tokens=4, stop="<|end|>")
    assert (completion.token_ids, completion.finish_reason) == ([END_OF_TURN], "stop")
