"""Perplexity of each `weights=` format, with INT4 at each group size, beside the unquantized model.

Weights are quantized in --dtype. Every model then runs in fp32, so that the weights are the only difference.
A checkpoint that is already quantized is measured as stored.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F

from fuselane.checkpoint import Checkpoint
from fuselane.checkpoint.config import DTYPES
from fuselane.checkpoint.formats import weight_format
from fuselane.checkpoint.quantizer import Int4Quantizer
from fuselane.kernels.problems import Norm
from fuselane.kernels.weights import Fp8Weight, Int4Weight
from fuselane.model.batch import Batch, KVCache
from fuselane.model.llama import Llama
from fuselane.model.shard import WHOLE
from fuselane.progress import progress

WINDOWS, LENGTH = 8, 1024
METHODS = ["stored", "fp8", "nf4", *(f"int4-{size}" for size in Int4Weight.GROUP_SIZES)]


def widened(part, dtype: torch.dtype):
    """Any part of a model in fp32, after rounding its matrices as a model of `dtype` does."""
    if isinstance(part, Int4Weight | Fp8Weight):
        return part.dequantize().to(dtype).float()
    if isinstance(part, torch.Tensor):
        return part.float() if part.is_floating_point() else part
    if isinstance(part, Norm):
        return Norm(part.weight.float(), part.eps)
    names = getattr(part, "__dataclass_fields__", ())
    return replace(part, **{name: widened(getattr(part, name), dtype) for name in names}) if names else part


def converted(model: Llama, method: str) -> Llama:
    if method.startswith("int4"):
        layers = map(Int4Quantizer(model.config, model.embedding, int(method.removeprefix("int4-"))), model.layers)
    elif converter := weight_format(None if method == "stored" else method).converter:
        layers = map(converter(model.config, model.embedding, WHOLE), model.layers)
    else:
        layers = model.layers
    wide = [widened(layer, model.dtype) for layer in layers]
    return Llama(model.config, model.embedding.float(), wide, widened(model.head, model.dtype))


def perplexity(model: Llama, windows: torch.Tensor, method: str) -> float:
    cache = KVCache(model.config, LENGTH // 16, 16, model.dtype, model.device)
    positions = torch.arange(LENGTH, dtype=torch.int32, device=model.device)
    pages, offsets = positions[None, : LENGTH // 16], positions.new_tensor([0, LENGTH])
    losses = []
    with progress(method, len(windows)) as advance:
        for window in windows.to(model.device):
            hidden = model(Batch(window.int(), positions, positions, pages, offsets.diff(), offsets), cache)
            losses.append(F.cross_entropy(model.head(hidden[:-1]), window[1:]))
            advance(1)
    return torch.stack(losses).mean().exp().item()


def read_windows(model: str, text: Path) -> torch.Tensor:
    """[WINDOWS, LENGTH] tokens, evenly spaced."""
    if (tokenizer := Checkpoint.open(model).tokenizer) is None:
        raise SystemExit(f"{model} has no tokenizer")
    ids = torch.tensor(tokenizer.encode(text.read_text(encoding="utf-8-sig")))
    if len(ids) < WINDOWS * LENGTH:
        raise SystemExit(f"{text} has {len(ids)} tokens, and {WINDOWS * LENGTH} are needed")
    return ids.unfold(0, LENGTH, len(ids) // WINDOWS)[:WINDOWS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("text", type=Path, help="a UTF-8 file, such as WikiText-2's wiki.test.raw")
    parser.add_argument("--methods", nargs="+", choices=METHODS, help="by default, all that apply")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    checkpoint = Checkpoint.open(arguments.model)
    possible = METHODS if checkpoint.scheme is None else ["stored"]
    if not set(methods := arguments.methods or possible) <= set(possible):
        parser.error(f"{arguments.model} is already quantized, so its only method is stored")
    windows = read_windows(arguments.model, arguments.text)
    model = checkpoint.load(None, DTYPES[arguments.dtype], arguments.device, LENGTH)
    for method in methods:
        print(f"{method:10}{perplexity(converted(model, method), windows, method):.2f}", flush=True)


if __name__ == "__main__":
    main()
