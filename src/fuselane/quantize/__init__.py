"""Making quantized checkpoints."""

from fuselane.quantize.weights import Report, quantize_checkpoint

__all__ = ["Report", "quantize_checkpoint"]
