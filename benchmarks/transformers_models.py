"""Whole-model time through transformers, with attn_implementation "fuselane" beside "sdpa".

The models are BERT-base and GPT-2 without their output heads, with random weights. A padded batch has seeded lengths
from an eighth of --length to all of it. The two implementations take turns on one model and one input. Each time is a
median of wall times, from an idle device to an idle device.
"""

import argparse
from collections.abc import Callable
from itertools import product
from statistics import median
from time import perf_counter

import torch
import transformers

from fuselane import register_transformers
from fuselane.checkpoint.config import DTYPES

MODELS = ("bert", "gpt2")
IMPLEMENTATIONS = ("sdpa", "fuselane")
FEWEST_TURNS = 5
# Of the norm of the real tokens' states. After twelve layers in bf16, two right answers differ by about 0.01.
TOLERANCE = {torch.bfloat16: 0.04, torch.float16: 0.005, torch.float32: 1e-4}


def make_inputs(batch: int, length: int, padding: str, vocabulary: int, device: torch.device) -> dict:
    generator = torch.Generator().manual_seed(batch)
    ids = torch.randint(vocabulary, (batch, length), generator=generator)
    shortest = length if padding == "none" else max(length // 8, 1)
    real = torch.arange(length) < torch.randint(shortest, length + 1, (batch, 1), generator=generator)
    mask = real.flip(1) if padding == "left" else real
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def infer(model: transformers.PreTrainedModel, inputs: dict) -> torch.Tensor:
    with torch.inference_mode():
        return model(**inputs).last_hidden_state


def train(model: transformers.PreTrainedModel, inputs: dict) -> None:
    """Forward and backward, with the configuration's dropout."""
    states = model(**inputs, use_cache=False).last_hidden_state
    (states[..., 0] * inputs["attention_mask"]).mean().backward()
    model.zero_grad()


def difference(model: transformers.PreTrainedModel, inputs: dict) -> float:
    """Between the implementations' states of the real tokens, relative to their norm, without dropout."""
    states = []
    for name in IMPLEMENTATIONS:
        model.eval().set_attn_implementation(name)
        states.append(infer(model, inputs)[inputs["attention_mask"].bool()].float())
    return ((states[1] - states[0]).norm() / states[0].norm()).item()


def medians(step: Callable, model: transformers.PreTrainedModel, inputs: dict, seconds: float) -> list[float]:
    wait = torch.get_device_module(model.device).synchronize

    def timed(name: str) -> float:
        model.config._attn_implementation = name  # set_attn_implementation would walk the modules between the turns
        wait()
        start = perf_counter()
        step(model, inputs)
        wait()
        return perf_counter() - start

    model.train(step is train)
    for name in IMPLEMENTATIONS:  # compiles kernels, and fills the allocator's pool
        timed(name)
    turns, end = [], perf_counter() + seconds
    while len(turns) < FEWEST_TURNS or perf_counter() < end:
        turns.append([timed(name) for name in IMPLEMENTATIONS])
    return [median(times) for times in zip(*turns, strict=True)]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 32, 128])
    parser.add_argument("--padding", nargs="+", choices=["none", "right", "left"], default=["none", "right"])
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--train", action="store_true", help="time a forward and a backward pass")
    parser.add_argument("--seconds", type=float, default=0.6, help="spent timing each row")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args(argv)
    if min(*arguments.batches, arguments.length, arguments.layers) < 1:
        parser.error("--batches, --length and --layers must be 1 or more")
    device, dtype, step = arguments.device, DTYPES[arguments.dtype], train if arguments.train else infer

    register_transformers()
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"{where}, torch {torch.__version__}, transformers {transformers.__version__}, {arguments.dtype}, ", end="")
    print(f"length {arguments.length}, {arguments.layers} layers, {'training' if arguments.train else 'inference'}\n")
    print("| Model | Batch | Padding | Real tokens | sdpa, ms | fuselane, ms | Speed-up | Difference |")
    print("|---|--:|---|--:|--:|--:|--:|--:|")
    wrong = 0
    for name in arguments.models:
        config = transformers.AutoConfig.for_model(name, num_hidden_layers=arguments.layers)
        config.max_position_embeddings = max(config.max_position_embeddings, arguments.length)
        torch.manual_seed(0)
        with device:
            model = transformers.AutoModel.from_config(config, dtype=dtype)
        for padding, batch in product(arguments.padding, arguments.batches):
            inputs = make_inputs(batch, arguments.length, padding, config.vocab_size, device)
            error, real = difference(model, inputs), inputs["attention_mask"].float().mean().item()
            wrong += not error <= TOLERANCE[dtype]
            theirs, ours = medians(step, model, inputs, arguments.seconds)
            figures = f"{theirs * 1e3:.2f} | {ours * 1e3:.2f} | {theirs / ours:.2f} | {error:.1e}"
            print(f"| {name} | {batch} | {padding} | {real:.0%} | {figures} |", flush=True)
    if wrong:
        raise SystemExit(f"in {wrong} rows the results differ by more than {TOLERANCE[dtype]}")


if __name__ == "__main__":
    main()
