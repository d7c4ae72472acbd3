"""fuselane onnx export"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fuselane import onnx
from fuselane.cli import options


def export(
    model: options.Model,
    output: Annotated[Path, Argument(help="A folder that is empty or does not exist.", show_default=False)],
    weights: Annotated[str | None, Option(help="int4 quantizes on the way. Default: as stored.")] = None,
    dtype: Annotated[str | None, Option(help="float32, the default, is for CPUs. float16 is for GPUs.")] = None,
    max_context: options.MaxContext = None,
) -> None:
    """Write a model as one graph for prefill and decode, which --runtime onnx runs."""
    result = onnx.export(model, output, weights=weights, dtype=dtype, max_context=max_context)
    kinds = " and ".join(filter(None, [result.weights, str(result.dtype).removeprefix("torch.")]))
    size = f"{result.weight_bytes / 1e6:,.0f} MB in {kinds}"
    print(f"Wrote {result.path}: {result.config.layers} layers with GroupQueryAttention, {size}.")
    print(f"On a ragged batch, its logits differ from the torch runtime's by {result.error:.2g} of their spread.")
