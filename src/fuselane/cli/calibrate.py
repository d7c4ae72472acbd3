"""fuselane calibrate"""

from pathlib import Path
from typing import Annotated

from typer import Option

from fuselane.cli import options


def calibrate(
    model: options.Model,
    text: Annotated[Path, Option(help="UTF-8 text like that which the model will see.", show_default=False)],
    output: Annotated[Path | None, Option(help="A new file. The default is the config's dump_stats_path.")] = None,
    tokens: Annotated[int, Option(help="How much of the text to use.")] = 8192,
    config: Annotated[Path | None, Option(help="Habana's JSON settings. The default is $QUANT_CONFIG.")] = None,
    dtype: options.Dtype = None,
    device: options.Device = None,
) -> None:
    """Measure a model's attention, for --kv-cache fp8 and --attention fp8.

    A config in QUANTIZE mode tries its scales on the text instead.
    """
    from fuselane import quantize

    report = quantize.calibrate(model, output, text=text, tokens=tokens, config=config, dtype=dtype, device=device)
    if (before := report.perplexity_before) and (after := report.perplexity_after):
        print(f"{report.layers} layers in FP8, tried on {report.tokens:,} tokens")
        print(f"perplexity on held-out text: {before:.2f} before, {after:.2f} after ({after / before - 1:+.1%})")
    else:
        print(f"{report.output}: the maxima of {report.layers} layers, over {report.tokens:,} tokens")
