"""Checkpoints whose method is "fp8": transformers' fine-grained FP8, and AutoFP8's one scale a matrix."""

from fuselane.checkpoint.config import Fields
from fuselane.checkpoint.packed.float_quantized import WHOLE_MATRIX, FloatQuantized, block_of
from fuselane.checkpoint.packed.scheme import require


class Fp8(FloatQuantized):
    """The tensors of compressed-tensors' FP8, under either maker's names. Both scales multiply, "inv" or not."""

    MARKS = ("weight_scale_inv", "weight_scale")
    INPUT_SCALES = ("activation_scale", "input_scale")

    def __init__(self, settings: Fields):
        require(settings, fmt=("e4m3",), scale_fmt=("float",), activation_scheme=("dynamic", "static"))
        require(settings, kv_cache_scheme=())
        sizes = settings.get("weight_block_size")
        self.block = WHOLE_MATRIX if sizes is None else block_of(sizes, settings, "weight_block_size", "two sizes")
        self.static_inputs = str(settings.get("activation_scheme")).lower() == "static"
