"""fuselane chat"""

import sys
from collections.abc import Iterator
from contextlib import closing
from typing import Annotated, Any

from typer import Option

import fuselane
from fuselane.cli import options
from fuselane.cli.console import print_stream, report
from fuselane.errors import ArgumentError


def chat(
    model: options.Model,
    system: Annotated[str | None, Option(help="A system message to open the conversation.")] = None,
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
    """Talk to a model, a message a line.

    /new starts over, Ctrl-C takes back the turn being answered, and Ctrl-D leaves.
    """
    settings = options.generation(max_new_tokens, temperature, top_k, top_p, seed, stop, ignore_eos)
    limits: dict[str, Any] = {"max_context": max_context, "cache_tokens": cache_tokens}
    fp8: dict[str, Any] = {"kv_cache": kv_cache, "attention": attention, "scales": scales}
    llm = fuselane.LLM(model, weights=weights, dtype=dtype, device=device, runtime=runtime, **limits, **fp8)
    messages = opening = [] if system is None else [{"role": "system", "content": system}]
    llm.chat_prompt([*opening, {"role": "user", "content": "Hello"}])  # a template may be missing, or refuse `system`

    for line in _lines():
        if line.strip() == "/new":
            messages = opening
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            with closing(llm.stream(asked, **settings)) as pieces:
                messages = [*asked, {"role": "assistant", "content": print_stream(pieces)}]
        except (ArgumentError, KeyboardInterrupt) as error:
            if not sys.stdin.isatty():  # a script's later lines count on this turn
                raise
            if isinstance(error, ArgumentError):
                report("error", f"{error}. /new starts over.")


def _lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline().removeprefix("\ufeff")  # a saved script may open with a byte-order mark
        except UnicodeError as error:
            raise ArgumentError(f"standard input is not {sys.stdin.encoding} text: {error}") from None
        if not line:
            return
        if line.strip():
            yield line.rstrip("\r\n")
