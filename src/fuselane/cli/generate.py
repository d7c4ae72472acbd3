"""fuselane generate"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import fuselane
from fuselane.cli import options
from fuselane.cli.console import print_stream
from fuselane.errors import ArgumentError


def generate(
    model: options.Model,
    prompt: Annotated[list[str] | None, Option("--prompt", "-p", metavar="TEXT", help="May be repeated.")] = None,
    prompts_file: Annotated[Path | None, Option(help="UTF-8 text with a prompt a line, run after any -p.")] = None,
    chat: Annotated[bool, Option("--chat", help="Send each prompt as a user's message, in the chat template.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print an object a line: text, token_ids, finish_reason.")] = False,
    max_new_tokens: options.MaxNewTokens = 256,
    temperature: options.Temperature = 0.0,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    seed: options.Seed = None,
    stop: options.Stop = None,
    ignore_eos: options.IgnoreEos = False,
    weights: options.Weights = None,
    kv_cache: options.KvCache = None,
    attention: options.Attention = None,
    scales: options.Scales = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
    runtime: options.Runtime = "torch",
    max_context: options.MaxContext = None,
    cache_tokens: options.CacheTokens = None,
) -> None:
    """Complete prompts of any lengths, as one batch."""
    texts = (prompt or []) + ([] if prompts_file is None else _read_prompts(prompts_file))
    if not texts:
        raise ArgumentError("there is no prompt; give -p TEXT or --prompts-file FILE")
    if "" in texts:
        raise ArgumentError(f"prompt {texts.index('') + 1} is empty; give it some text")
    settings = options.generation(max_new_tokens, temperature, top_k, top_p, seed, stop, ignore_eos)
    limits: dict[str, Any] = {"max_context": max_context, "cache_tokens": cache_tokens}
    fp8: dict[str, Any] = {"kv_cache": kv_cache, "attention": attention, "scales": scales}
    llm = fuselane.LLM(model, weights=weights, dtype=dtype, device=device, runtime=runtime, **limits, **fp8)
    prompts: list[Any] = [llm.chat_prompt([{"role": "user", "content": text}]) if chat else text for text in texts]

    if len(prompts) == 1 and not as_json:
        print_stream(llm.stream(prompts[0], **settings))
        return
    for text, completion in zip(texts, llm.generate(prompts, **settings), strict=True):
        print(json.dumps(asdict(completion)) if as_json else f"> {text}\n{completion.text}\n")


def _read_prompts(path: Path) -> list[str]:
    from fuselane.engine import arguments

    text = arguments.text_file("--prompts-file", path)
    if not (prompts := [line for line in text.split("\n") if line.strip()]):
        raise ArgumentError(f"--prompts-file {path} is empty; it needs a prompt a line")
    return prompts
