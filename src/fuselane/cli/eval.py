"""fuselane eval"""

from pathlib import Path
from typing import Annotated

from typer import Option

from fuselane.cli import options
from fuselane.errors import ArgumentError

_FLASH = "--use-flash-attention/--no-flash-attention", "--use_flash_attention"
_RECOMPUTE = "--flash-attention-recompute", "--flash_attention_recompute"


def evaluate(
    model: options.Model,
    tasks: Annotated[str, Option(help="Joined by commas.")] = "hellaswag,lambada_openai,piqa,winogrande",
    include_path: Annotated[Path | None, Option(help="A folder of further tasks.")] = None,
    limit: Annotated[int | None, Option(help="The most examples of each task.")] = None,
    num_fewshot: Annotated[int | None, Option(help="Solved examples before each question.")] = None,
    chat: Annotated[bool, Option("--chat", help="Put each prompt in the chat template.")] = False,
    output_file: Annotated[Path | None, Option("--output-file", "--output_file", "-o", help="A new JSON file.")] = None,
    use_flash_attention: Annotated[bool, Option(*_FLASH, help="Or else transformers' unfused attention.")] = True,
    recompute: Annotated[bool, Option(*_RECOMPUTE, help="Keep no scores, as fused attention never does.")] = False,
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
    """Run lm-eval's tasks on a model."""
    if recompute and not use_flash_attention:
        raise ArgumentError("--flash-attention-recompute describes fused attention; leave out --no-flash-attention")
    from fuselane.integrations import evaluation

    results = evaluation.evaluate(
        model,
        tasks,
        include_path=include_path,
        limit=limit,
        num_fewshot=num_fewshot,
        chat=chat,
        use_flash_attention=use_flash_attention,
        output_file=output_file,
        weights=weights,
        kv_cache=kv_cache,
        attention=attention,
        scales=scales,
        dtype=dtype,
        device=device,
        runtime=runtime,
        max_context=max_context,
        cache_tokens=cache_tokens,
    )
    from lm_eval.utils import make_table

    print(make_table(results))
    if results.get("groups"):
        print(make_table(results, "groups"))
