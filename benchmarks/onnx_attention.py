"""Whole-model time on ONNX Runtime, with attention fused and unfused. From the root of a checkout:

    python -m benchmarks.onnx_attention

The models are 12 layers of BERT-base, GPT-2 and SmolLM2-135M, with seeded random weights. "unfused" is
torch.onnx.export's graph of eager attention, "fused" is that graph after `fuselane onnx fuse`, and "export" is
`fuselane onnx export` on fuselane's runner. Cases are built and checked side by side, and then timed one at a time.
"""

import argparse
import logging
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from threading import Barrier
from typing import Any

import onnx_ir as ir
import torch
import transformers
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import fuselane.onnx
from fuselane.bench import reference, timing
from fuselane.bench.e2e.engines import Engine, Setup
from fuselane.bench.e2e.engines.onnxruntime import OnnxRuntime
from fuselane.bench.e2e.engines.ours import Fuselane
from fuselane.bench.e2e.workloads import SUITES
from fuselane.checkpoint import Checkpoint
from fuselane.onnx.fusion import files, trial
from fuselane.onnx.fusion.inputs import Inputs, Sizes, ragged
from tests.onnx.exports import export

Calls = dict[str, Callable[[], object]]  # by the name of the graph that each one runs

LLAMA = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 12,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
}
GENERATION = SUITES["cpu"]["ragged-8"]
PADDED = Sizes(batch=8, new=512, past=0)
DTYPES = {"cuda": torch.float16, "cpu": torch.float32}


def one_pass(family: str, folder: Path, device: str) -> Calls:
    """Without an output head, on rows padded on the right. The time includes copying the output to the host."""
    model = random_model(transformers.AutoModel, device, model_type=family)
    graphs = with_fused(export(model, folder / "unfused.onnx", dynamo=False), device)
    step = trial.Step("padded", PADDED, ragged(PADDED))
    feeds = Inputs(ir.load(graphs["fused"]).graph).feeds(step.sizes, step.real)
    calls = {name: partial(files.Session(path, name, device).run, feeds) for name, path in graphs.items()}
    unfused, fused = (trial.Run(call(), None) for call in calls.values())
    trial.difference(step, unfused, fused, {}, tolerance=0.02)
    return calls


def generate_from_torch_graphs(weights: str | None, folder: Path, device: str) -> Calls:
    """Both keep their cache on the device. Only GroupQueryAttention can extend it in place."""
    model = random_model(transformers.AutoModelForCausalLM, device, **LLAMA)
    path = export(model, folder / "unfused.onnx", dynamo=False, cache=True, positions=True, output="logits")
    if weights:  # in groups of 64 and with a float head, as fuselane's export for a GPU
        quantizer = MatMulNBitsQuantizer(str(path), block_size=64, nodes_to_exclude=["/model/lm_head/MatMul"])
        quantizer.process()
        quantizer.model.save_model_to_file(str(path))
    setup = llama_setup(weights, device)
    engines = {
        name: OnnxRuntime(replace(setup, graph=str(graph), share_buffers=name == "fused"))
        for name, graph in with_fused(path, device).items()
    }
    return {name: checked_generation(engine, engines["unfused"]) for name, engine in engines.items()}


def generate_from_export(weights: str | None, folder: Path, device: str) -> Calls:
    setup = llama_setup(weights, device)
    result = fuselane.onnx.export(setup.checkpoint, folder / "export", weights=weights, dtype=setup.dtype)
    engine = Fuselane(replace(setup, graph=str(result.path)))
    return {"export": checked_generation(engine, engine)}


def random_model(kind: Any, device: str, **fields: Any) -> torch.nn.Module:
    with torch.device(device):
        model = kind.from_config(transformers.AutoConfig.for_model(**fields), attn_implementation="eager")
    return model.to("cpu", DTYPES[device]).eval()


def llama_setup(weights: str | None, device: str) -> Setup:
    place = torch.device(device, 0 if device == "cuda" else None)
    return Setup("llama", Checkpoint.random(LLAMA), DTYPES[device], place, weights, runtime="onnx")


def with_fused(path: Path, device: str) -> dict[str, Path]:
    report = fuselane.onnx.fuse(path, fused := path.with_name("fused.onnx"), device=device)
    if report.fused < report.found:
        raise RuntimeError(f"only {report.fused} of {report.found} layers were fused")
    return {"unfused": path, "fused": fused}


def checked_generation(engine: Engine, judge: Engine) -> Callable[[], object]:
    """Each row's tokens must be those that `judge` would choose for that row alone, with no cache."""
    prompts = GENERATION.prompts(LLAMA["vocab_size"])
    call = partial(engine.generate, prompts, GENERATION.new_tokens, 0.0, lambda rows: None)
    for prompt, tokens in zip(prompts, call(), strict=True):
        reference.check_greedy(tokens, judge.reference_logits(prompt + tokens[:-1], len(tokens)), engine.precision)
    return call


# How to build each case, and how many times to run it.
CASES = {
    "bert": (partial(one_pass, "bert"), 21),
    "gpt2": (partial(one_pass, "gpt2"), 21),
    "llama": (partial(generate_from_torch_graphs, None), 3),
    "llama-export": (partial(generate_from_export, None), 3),
    "llama-int4": (partial(generate_from_torch_graphs, "int4"), 3),
    "llama-int4-export": (partial(generate_from_export, "int4"), 3),
}


def measure(case: str, device: str, built: Barrier, turn: AbstractContextManager) -> dict[str, float]:
    """Median seconds, with the graphs taking turns."""
    logging.disable(logging.INFO)  # importing the quantizer turns it on
    torch.manual_seed(0)
    build, repeats = CASES[case]
    with TemporaryDirectory() as folder:
        try:
            calls = build(Path(folder), device)
        finally:  # the others go on if this one fails
            built.wait()
        with turn:
            rounds = [[timing.once(call) for call in calls.values()] for _ in range(repeats)]
    return dict(zip(calls, map(median, zip(*rounds, strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=DTYPES, default="cuda", help="cuda runs float16, and cpu float32")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()

    context, count = multiprocessing.get_context("spawn"), len(options.cases)
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        shared = options.device, manager.Barrier(count), manager.Lock()
        jobs = {pool.submit(measure, case, *shared): case for case in options.cases}
        for job in as_completed(jobs):
            if job.exception() is None:
                times = (f"{graph:>9}{seconds * 1e3:9.2f} ms" for graph, seconds in job.result().items())
                print(f"{jobs[job]:18}", *times, flush=True)
    for job in jobs:
        job.result()  # raises what the case raised


if __name__ == "__main__":
    main()
