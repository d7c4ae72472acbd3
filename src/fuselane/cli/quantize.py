"""fuselane quantize"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fuselane.cli import options


def quantize(
    model: options.Model,
    output: Annotated[Path, Argument(help="A new or empty folder.", show_default=False)],
    text: Annotated[Path | None, Option(help="UTF-8 text to calibrate on, for a closer model.")] = None,
    tokens: Annotated[int | None, Option(help="How much of the text to use. The default suits the model.")] = None,
    group_size: Annotated[int | None, Option(help="32, 64 or 128 inputs to a scale. Smaller is closer.")] = None,
    device: options.Device = None,
) -> None:
    """Write an INT4 checkpoint, in the compressed-tensors format."""
    from fuselane.quantize import quantize_checkpoint

    report = quantize_checkpoint(model, output, text=text, tokens=tokens, group_size=group_size, device=device)
    print(f"{output}: {report.bytes / 1e6:,.1f} MB, groups of {report.group_size}, {report.bits:.2f} bits a weight")
    if (before := report.perplexity_before) and (after := report.perplexity_after):
        print(f"calibrated on {report.calibration_tokens:,} tokens")
        print(f"perplexity on held-out text: {before:.2f} before, {after:.2f} after ({after / before - 1:+.1%})")
