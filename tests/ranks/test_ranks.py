"""Ranks stay in step, and say so at once if they cannot."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fuselane import LLM
from fuselane.bench.reference import check_greedy
from fuselane.checkpoint import Checkpoint
from fuselane.engine import memory
from fuselane.errors import ArgumentError, ArgumentTypeError
from fuselane.model.shard import Shard
from tests.ranks import jobs
from tests.ranks.launch import launch, results
from tests.tiny import save_tiny


@pytest.fixture(scope="module")
def alone(tiny):
    return LLM(tiny, device="cpu")


@pytest.mark.parametrize("count", [2, 4])
def test_ranks_schedule_stream_and_score_as_one_process(tiny, count):
    *expected, scores = jobs.crowded(tiny)
    assert results(count, jobs.crowded, tiny) == [(*expected, pytest.approx(scores, abs=1e-4))] * count


def test_ranks_reuse_the_same_pages_as_one_process(tiny):
    assert results(2, jobs.chats, tiny) == [jobs.chats(tiny)] * 2


def test_unalike_ranks_take_the_smaller_cache_and_the_same_tokens(tiny, alone, monkeypatch):
    first, second = results(2, jobs.unalike, tiny)
    assert first == second
    cache_tokens, greedy, draws = first
    assert greedy == jobs.tokens(alone)
    assert len({tuple(draw) for call in draws for draw in call}) == 4

    monkeypatch.setattr(memory, "free_memory", lambda device: 4 << 20)  # the poorer rank's half of its machine
    shard = Shard(1, 2)
    size = Checkpoint.open(tiny).weight_bytes(None, torch.float32, shard)
    assert (
        cache_tokens == memory.plan_limits(shard.config(alone.config), size, torch.float32, alone.device).cache_tokens
    )


def test_ranks_that_disagree_are_told_how_and_carry_on(tiny, alone, tmp_path):
    other = save_tiny(tmp_path)
    other.model.norm.weight.data += 1
    other.save_pretrained(tmp_path)
    first, second = results(2, jobs.disagreements, tiny, tmp_path)
    assert first == second
    assert first.pop("afterwards") == jobs.tokens(alone)
    assert first.pop("onnx").startswith("UnsupportedError: runtime 'onnx' cannot be split")
    words = {"prompts": "their prompts", "seed": "their prompts, their options", "calls": "the order"}
    for name, message in first.items():
        assert message.startswith(f"RankError: the ranks differ in {words.get(name, name)}")
        assert "shard=False" in message


@pytest.mark.parametrize(("own_group", "options"), [(False, {"shard": False}), (True, {})])
def test_data_parallel_ranks_keep_whole_models(tiny, alone, own_group, options):
    expected = [(1, jobs.tokens(alone, [row])) for row in jobs.ROWS[:2]]
    assert results(2, jobs.data_parallel, tiny, own_group, **options) == expected


def test_a_script_with_its_own_group_can_ask_for_shards(tiny):
    for count, message in results(2, jobs.data_parallel, tiny, own_group=True, shard=True):
        assert count == 2
        assert "the ranks differ in their prompts" in message


def test_only_torchrun_turns_sharding_on(tiny, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    assert LLM(tiny, device="cpu").shard.count == 1
    with pytest.raises(ArgumentError, match="torchrun did not start this process"):
        LLM(tiny, device="cpu", shard=True)
    with pytest.raises(ArgumentTypeError, match="shard is 2"):
        LLM(tiny, shard=2)


@pytest.mark.parametrize("count", [2, 4])
def test_a_dead_rank_is_an_error_on_the_others(tiny, count):
    *others, dead = launch(count, jobs.fail_in_a_step, tiny, die=True)
    assert dead.code == 9
    for rank, other in enumerate(others):
        assert [message.startswith(f"RankError: rank {rank} lost contact") for message in other.result] == [True] * 2


def test_a_rank_that_leaves_a_step_takes_no_more(tiny):
    first, second = results(2, jobs.fail_in_a_step, tiny, die=False)
    assert "lost contact" in first[0]
    assert second[1] == "RankError: rank 1 left a step unfinished (KeyboardInterrupt); start the job again"


@pytest.mark.parametrize("stalled", [False, True])
def test_a_wait_for_the_device_ends_if_a_rank_is_dead_or_stalled(stalled):
    message, _ = results(2, jobs.wait_forever, stalled)
    assert message.startswith("RankError: rank 0 lost contact")
    assert ("a step has taken over" in message) == stalled


@pytest.mark.gpu
@pytest.mark.timeout(120)
def test_two_ranks_share_a_gpu_and_nccl_runs_in_graphs(tmp_path):
    """Prompts of one token need only the decode kernels, so few are compiled."""
    save_tiny(tmp_path, tokenizer=False, hidden_size=256, intermediate_size=384, head_dim=64)
    exact, rows = LLM(tmp_path, device="cpu"), [[3], [200]]
    with ThreadPoolExecutor() as pool:
        one, two = pool.map(lambda count: results(count, jobs.on_a_gpu, tmp_path, rows, start="spawn"), [1, 2])
    assert two[0] == two[1]
    assert (one[0][:2], two[0][:2]) == ((True, True), (False, False))
    for *_, completions in one[0], two[0]:
        for row, tokens in zip(rows, completions, strict=True):
            check_greedy(tokens, exact.logits([row + tokens[:-1]])[0], torch.bfloat16)
