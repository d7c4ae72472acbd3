"""From a hub name, a folder or a preset to a model and its tokenizer."""

from fuselane.checkpoint.checkpoint import Checkpoint
from fuselane.checkpoint.formats import WEIGHT_FORMATS
from fuselane.checkpoint.presets import PRESETS
from fuselane.checkpoint.tokenizer import Tokenizer

__all__ = ["PRESETS", "WEIGHT_FORMATS", "Checkpoint", "Tokenizer"]
