"""Quantized checkpoints. Each maker's format has a Scheme, which gives an Int4Weight or an Fp8Weight."""

from fuselane.checkpoint.config import Fields, refuse_unless
from fuselane.checkpoint.folder import Folder
from fuselane.checkpoint.packed.awq import Awq
from fuselane.checkpoint.packed.bitsandbytes import Bitsandbytes
from fuselane.checkpoint.packed.compressed_tensors import CompressedTensors
from fuselane.checkpoint.packed.fp8 import Fp8
from fuselane.checkpoint.packed.gptq import Gptq
from fuselane.checkpoint.packed.scheme import Scheme, section

_SCHEMES: dict[str, type[Scheme]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "bitsandbytes": Bitsandbytes,
    "fp8": Fp8,
}
# Where the makers kept their settings before config.json had a place for them.
_OLD_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def find_scheme(fields: Fields, folder: Folder) -> Scheme | None:
    """None if the checkpoint is not quantized."""
    if fields.get("quantization_config") is not None:
        settings = section(fields, "quantization_config")
        if "load_in_4bit" in settings or "load_in_8bit" in settings:
            settings = {"quant_method": "bitsandbytes", **settings}
        return _scheme(settings)
    for name, method in _OLD_FILES.items():
        if settings := folder.settings(name):
            return _scheme({"quant_method": method} | settings)
    return None


def _scheme(settings: Fields) -> Scheme:
    method = str(settings.get("quant_method")).lower()
    refuse_unless({"quantization_config.quant_method": method}, "quantization_config.quant_method", tuple(_SCHEMES))
    return _SCHEMES[method](settings)
