"""Flags that several commands share. Each has the name and the default of its Python option."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from fuselane import torchrun
from fuselane.errors import UnsupportedError

Model = Annotated[str, Argument(help="A name on the Hugging Face hub, or a folder.", show_default=False)]
Weights = Annotated[str | None, Option(help="int4, nf4 or fp8 quantizes while loading. Default: as stored.")]
KvCache = Annotated[str | None, Option(help="fp8 keeps keys and values in a byte each. It needs --scales.")]
Attention = Annotated[str | None, Option(help="fp8 also rounds queries and probabilities. It needs --scales.")]
Scales = Annotated[Path | None, Option(help="A file from fuselane calibrate. The default is $QUANT_CONFIG.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16. Default: float32 on a CPU, 16 bits on a GPU.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. The default is the GPU, if there is one.")]
Runtime = Annotated[str, Option(help="torch, or onnx: ONNX Runtime, which is the faster on a CPU.")]
MaxContext = Annotated[int | None, Option(help="The most tokens of a prompt and its completion together.")]
CacheTokens = Annotated[int | None, Option(help="The most tokens of all running sequences together.")]

MaxNewTokens = Annotated[int, Option(help="The most tokens of a completion.")]
Temperature = Annotated[float, Option(help="0 is greedy.")]
TopK = Annotated[int | None, Option(help="Draw from the k likeliest tokens.")]
TopP = Annotated[float | None, Option(help="Draw from the fewest tokens whose probabilities add up to p.")]
Seed = Annotated[int | None, Option(help="Make the draws repeatable.")]
Stop = Annotated[list[str] | None, Option(metavar="TEXT", help="A string that ends a completion. May be repeated.")]
IgnoreEos = Annotated[bool, Option("--ignore-eos", help="Carry on past end tokens.")]


def check_torchrun(context: Context) -> None:
    """Before a group's command. One that shares no model would run once a rank, on the same files or terminal."""
    if torchrun.count() > 1 and context.invoked_subcommand not in ("generate", "eval", "info", "bench", "e2e"):
        raise UnsupportedError(
            f"{context.command_path} {context.invoked_subcommand} cannot be split among ranks; run it without "
            "torchrun, which is for generate, eval and bench e2e"
        )


def generation(
    max_new_tokens: int,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
    stop: list[str] | None,
    ignore_eos: bool,
) -> dict[str, Any]:
    """The keyword arguments of `LLM.generate`, checked now so that a slip does not wait for a model to load."""
    from fuselane.engine import arguments

    arguments.sampling(temperature, top_k, top_p)
    return {
        "max_new_tokens": arguments.whole("max_new_tokens", max_new_tokens),
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "seed": seed,
        "stop": arguments.stop_strings(stop),
        "ignore_eos": ignore_eos,
    }
