import json
import random
import runpy
import shutil
import sys
from functools import partial

import pytest

pytest.importorskip("lm_eval")

import lm_eval.evaluator
import lm_eval.tasks
from lm_eval.api.instance import Instance
from lm_eval.api.registry import model_registry
from lm_eval.models.huggingface import HFLM

from fuselane.cli import main
from fuselane.errors import ArgumentError, UnsupportedError
from fuselane.integrations.lm_eval import FuselaneLM
from tests.tiny import BOS, END_OF_TURN, save_tiny

CONTEXT = 48
PAIRS = [
    ("Two and two make", " four"),
    ("Two and two make", " five"),
    ("Two and two make ", "four"),
    ("", "From nothing"),
    ("<s>Its own start", " é"),
    ("A context that is longer than the model can hold, by far,", " is cut"),
]


def requests(*arguments):
    return [Instance("loglikelihood", {}, tuple(own), i) for i, own in enumerate(arguments)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny(folder)
    return str(folder)


@pytest.fixture(scope="module")
def ours(model):
    return FuselaneLM(model, device="cpu", max_context=CONTEXT)


@pytest.fixture(scope="module")
def theirs(model):
    return HFLM(model, device="cpu", dtype="float32", max_length=CONTEXT)


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    """A folder with one task. The harness's survey of its own tasks and of the machine would take many seconds."""
    rows = [{"question": f"{i} + {i} =", "choices": [str(2 * i), str(2 * i + 1)], "label": 0} for i in range(6)]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data_files": {"test": str(tmp_path / "sums.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    task = {"task": "sums", "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
    task |= {"output_type": "multiple_choice", "doc_to_text": "question", "doc_to_choice": "choices"}
    task |= {"doc_to_target": "label", "metric_list": [{"metric": "acc"}, {"metric": "brier_score"}]}
    (tmp_path / "sums.yaml").write_text(json.dumps(task))
    monkeypatch.setattr(lm_eval.tasks, "TaskManager", partial(lm_eval.tasks.TaskManager, include_defaults=False))
    monkeypatch.setattr(lm_eval.evaluator, "add_env_info", lambda results: None)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    return tmp_path


@pytest.fixture
def run(model, tasks, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["eval", model, "--include-path", str(tasks), "--device", "cpu", *map(str, arguments)])
        return exit.value.code, *capsys.readouterr()

    return run


def test_likelihoods_are_those_of_the_hf_model_in_any_batch(ours, theirs):
    logprobs, greedy = zip(*theirs.loglikelihood(requests(*PAIRS)), strict=True)
    with pytest.warns(UserWarning, match="1 of .* requests lost their first tokens"):
        batches = ours.loglikelihood(requests(*PAIRS)), [ours.loglikelihood(requests(pair))[0] for pair in PAIRS]
    for scores in batches:
        assert [logprob for logprob, _ in scores] == pytest.approx(logprobs, abs=1e-3)
        assert tuple(flag for _, flag in scores) == greedy


def test_text_is_split_as_by_the_hf_model_where_that_departs_from_tokenizer_json(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    for name, change in [
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}),
        ("tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"}),
    ]:
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    expected = HFLM(str(folder), device="cpu").tok_encode("ABC")
    assert FuselaneLM(folder, device="cpu").tok_encode("ABC") == expected


def test_rolling_likelihoods_are_those_of_the_hf_model(ours, theirs):
    texts = requests(["Short."], ["A text of several windows, the last of them partial. " * 3], ["x" * (CONTEXT - 1)])
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts), abs=1e-3)


def test_each_generation_has_its_own_options(ours, theirs):
    [free] = ours.generate_until(requests(("Once", {"until": [], "max_gen_toks": 24})))
    stop = next(letter for letter in free[4:] if letter.isascii())
    batch = requests(
        ("Once", {"until": ["\n"], "max_gen_toks": 4}),
        ("Once", {"until": [stop, "END"], "max_gen_toks": 24, "do_sample": False, "temperature": 0.7}),
        ("Another, longer prompt", {"until": "END", "max_new_tokens": 9, "num_beams": 1}),
    )
    texts = ours.generate_until(batch)
    assert texts == theirs.generate_until(batch)
    assert texts[1] == free.partition(stop)[0]


def test_a_special_token_stops_only_the_request_that_names_it(tmp_path):
    reference = save_tiny(tmp_path)
    batch = requests(*[("Once", {"until": until, "max_gen_toks": 12}) for until in (["<|end|>"], [])])
    first = FuselaneLM(tmp_path, device="cpu").llm.generate("Once", max_new_tokens=1)[0].token_ids[0]
    reference.lm_head.weight.data[END_OF_TURN] = 1.01 * reference.lm_head.weight[first]
    reference.save_pretrained(tmp_path)
    stopped, free = FuselaneLM(tmp_path, device="cpu").generate_until(batch)
    assert stopped == "" != free


def test_repeated_draws_differ_and_follow_the_harness_seed(ours):
    def draws():
        random.seed(1)
        return ours.generate_until(requests(*[("Once", {"do_sample": True, "top_k": 20, "max_gen_toks": 8})] * 3))

    assert draws() == draws()
    assert len(set(draws())) == 3


def test_a_long_prompt_loses_its_start_and_says_so(ours, theirs):
    batch = requests(("A prompt that does not leave enough room.", {"max_gen_toks": 30}))
    with pytest.warns(UserWarning, match="lost their first tokens"):
        assert ours.generate_until(batch) == theirs.generate_until(batch)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_gen_toks": CONTEXT}, ArgumentError, "no room for a prompt"),
        ({"max_gen_toks": 2 * CONTEXT}, ArgumentError, "no room for a prompt"),
        ({"max_gen_toks": 4, "num_beams": 4}, UnsupportedError, "num_beams=4"),
    ],
)
def test_generation_that_cannot_be_done_as_asked_is_refused(ours, options, error, message):
    with pytest.raises(error, match=message):
        ours.generate_until(requests(("8 tokens", options)))


@pytest.mark.parametrize("new_turn", [True, False])
def test_a_chat_prompt_has_one_bos(ours, theirs, new_turn):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "The answer is"}]
    text = ours.apply_chat_template(chat, new_turn)
    assert text == theirs.apply_chat_template(chat, new_turn)
    assert ours.tok_encode(text).count(BOS) == 1


def test_the_command_writes_the_same_results_fused_and_unfused(run, tasks):
    saved = []
    for i, flags in enumerate([["--use_flash_attention", "--flash_attention_recompute"], ["--no-flash-attention"]]):
        code, out, _ = run("--tasks", "su*", "--limit", 5, "--num-fewshot", 1, "--chat", "-o", tasks / f"{i}", *flags)
        assert code == 0
        assert out.startswith("|Tasks|")
        saved.append(json.loads((tasks / f"{i}").read_text()))
    fused, unfused = saved
    assert fused["results"]["sums"] == pytest.approx(unfused["results"]["sums"], abs=1e-4)
    assert (fused["n-shot"]["sums"], fused["n-samples"]["sums"]["effective"], fused["args"]["limit"]) == (1, 5, 5)
    assert [results["args"]["use_flash_attention"] for results in saved] == [True, False]
    assert fused["duration"] > 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tasks", "sumz"], "'sumz', which is no task; the closest are sums"),
        (["--tasks", ","], "name at least one"),
        (["--limit", 0], "limit is 0"),
        (["--include-path", "absent"], "not a folder"),
        (["--no-flash-attention", "--weights", "int4"], "weights is 'int4'"),
        (["--no-flash-attention", "--flash_attention_recompute"], "describes fused attention"),
    ],
)
def test_the_command_names_a_bad_flag_and_writes_nothing(run, tasks, flags, message):
    code, out, err = run("--tasks", "sums", "-o", tasks / "results.json", *flags)
    assert (code, out) == (1, "")
    assert message in err
    assert not (tasks / "results.json").exists()


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_the_module_is_the_harness_command(model, tasks, monkeypatch, capsys):
    flags = ["--model", "fuselane", "--model_args", f"pretrained={model},weights=int4", "--device", "cpu"]
    monkeypatch.setattr(sys, "argv", ["lm_eval", *flags, "--tasks", "sums", "--include_path", str(tasks)])
    monkeypatch.delitem(model_registry._objs, "fuselane")  # a second copy of the module registers the name again
    runpy.run_module("fuselane.integrations.lm_eval", run_name="__main__")
    assert "brier_score" in capsys.readouterr().out
