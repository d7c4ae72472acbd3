"""What the ranks run. A job that one process can run too is also its own reference."""

import os
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from fuselane import LLM, FuselaneError, ranks, torchrun
from fuselane.cli import console, main
from fuselane.engine import memory, runner
from tests.engine.chats import computed, converse, watch
from tests.model.forward import random_rows, tensors

ROWS = random_rows(19, 5, 40, 1)
SAMPLED = {"temperature": 0.9, "top_k": 50, "top_p": 0.9}


def tokens(llm, rows=ROWS, **options):
    return [c.token_ids for c in llm.generate(rows, **{"max_new_tokens": 4, "ignore_eos": True} | options)]


def outcome(function, *arguments, **options):
    """Its result, or the text of its error."""
    try:
        return function(*arguments, **options)
    except FuselaneError as error:
        return f"{type(error).__name__}: {error}"


def survey(cases):
    """For each case, a way to make an LLM."""
    found = {}
    for name, make in cases.items():
        llm = make(device="cpu")
        found[name] = {
            "logits": torch.cat(llm.logits(ROWS)),
            "tokens": tokens(llm, max_new_tokens=3, seed=1, **SAMPLED),
            "mlp_size": llm.model.config.mlp_size,
            "contiguous": all(x.is_contiguous() for x in tensors(llm.model)),
        }
    return found


def crowded(folder):
    """Requests that do not fit the cache together, and each other way to use a model."""
    llm, rows = LLM(folder, device="cpu", cache_tokens=64), random_rows(30, 14, 25, 14, 2, 31)
    stream = llm.stream("Once", seed=2, **SAMPLED)
    first = next(stream)
    stream.close()
    budgets = [8, 9, 1, 12, 4, 3]
    scores = llm.score([("Two and two", " make four"), ("Two and two", " make five")])
    return first, tokens(llm, rows, max_new_tokens=budgets, seed=3, **SAMPLED), [score.logprob for score in scores]


def chats(folder):
    """Two conversations in a cache that cannot keep both to their end, and the tokens that were computed."""
    llm = LLM(folder, device="cpu", cache_tokens=208)
    steps = watch(llm)
    return converse(llm, ["Hi", "Hello"], 3, seed=4, **SAMPLED), computed(steps)


def unalike(folder):
    """Ranks that differ in their memory and in how they round the head, and are given no seed."""
    memory.free_memory = lambda device: (8 << 20) * (2 - torchrun.rank())
    if torchrun.rank():
        runner.TorchRunner._head = lambda self, hidden: torch.randn(len(hidden), self.vocab_size)
    with torch.inference_mode():
        llm = LLM(folder, device="cpu")
        return llm.cache_tokens, tokens(llm), [tokens(llm, [ROWS[0]] * 2, temperature=2.0) for _ in range(2)]


def disagreements(folder, other):
    rank, llm = torchrun.rank(), LLM(folder, device="cpu")
    return {
        "prompts": outcome(tokens, llm, [[7, rank]]),
        "seed": outcome(tokens, llm, seed=rank, **SAMPLED),
        "calls": outcome([partial(tokens, llm), partial(LLM, folder, device="cpu")][rank]),
        "weights": outcome(LLM, folder, device="cpu", weights=[None, "fp8"][rank]),
        "model": outcome(LLM, [folder, other][rank], device="cpu"),
        "onnx": outcome(LLM, folder, runtime="onnx"),
        "afterwards": tokens(llm),
    }


def data_parallel(folder, own_group, **options):
    if own_group:
        dist.init_process_group("gloo")
    llm = LLM(folder, device="cpu", **options)
    return llm.shard.count, outcome(tokens, llm, [ROWS[torchrun.rank()]])


def fail_in_a_step(folder, die):
    """The last rank fails between the two sums of a layer."""
    llm = LLM(folder, device="cpu")
    if llm.shard.rank == llm.shard.count - 1:

        def fail(x):
            if die:
                os._exit(9)
            raise KeyboardInterrupt

        object.__setattr__(llm.model.layers[1], "gate_up", fail)
    try:
        return outcome(tokens, llm), outcome(tokens, llm)
    except KeyboardInterrupt:
        return "interrupted", outcome(tokens, llm)


def wait_forever(stalled):
    """As for a kernel of NCCL's. Rank 1 exits, or stalls until rank 0 has given up."""
    joined = ranks.join(torch.device("cpu"))
    ranks._PATIENCE, ranks._TIMEOUT = 0.01, timedelta(0) if stalled else ranks._TIMEOUT
    if not joined.rank:
        return outcome(joined.wait_until, lambda: False)
    return stalled and outcome(joined.random)


def command(*arguments):
    """An argument may be a list, with a value for each rank."""
    console._GRACE = 0  # there is no torchrun to end the ranks early
    main([str(each[torchrun.rank()] if isinstance(each, list) else each) for each in arguments])


def evaluation(*arguments):
    """The harness's survey of its own tasks and of the machine would take many seconds."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    import lm_eval.evaluator
    import lm_eval.tasks

    lm_eval.tasks.TaskManager = partial(lm_eval.tasks.TaskManager, include_defaults=False)
    lm_eval.evaluator.add_env_info = lambda results: None
    command("eval", *arguments)


def on_a_gpu(folder, rows):
    llm = LLM(folder, device="cuda:0", dtype="bfloat16", cache_tokens=256, shard=True)
    graphs = llm.engine.runner.graphs
    return llm.shard.ranks.on_nccl, graphs is not None, tokens(llm, rows, max_new_tokens=24)
