"""Drives a Llama directly, with no engine."""

from dataclasses import fields, is_dataclass, replace
from itertools import accumulate

import pytest
import torch

from fuselane.checkpoint import Checkpoint
from fuselane.errors import NotFoundError
from fuselane.kernels.problems import Norm
from fuselane.model.batch import Batch, KVCache
from fuselane.model.llama import Llama

PAGE = 16
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "The capital of France is Paris, and the capital of Japan is Tokyo.",
    "Water boils at one hundred degrees Celsius at sea level. On a high mountain the air is thinner, so it boils at a "
    "lower temperature, and an egg takes longer to cook. A pressure cooker does the opposite: it traps the steam, "
    "which raises the boiling point and shortens the time that a meal needs.",
    "def mean(values):\n    total = 0\n    for x in values:\n        total += x\n    return total / len(values)",
]


def open_or_skip(name):
    try:
        checkpoint = Checkpoint.open(name)
        checkpoint.folder.weight_files()
    except NotFoundError as error:
        pytest.skip(f"{name} is neither cached nor downloadable: {error}")
    return checkpoint


def load(folder, weights=None, dtype=torch.float32, device="cpu"):
    checkpoint = Checkpoint.open(folder)
    return checkpoint.load(weights, dtype, device, checkpoint.config.max_context)


@torch.no_grad()
def logits(model, rows, decoded=0):
    """fp32 logits on the CPU for each row of a ragged batch, whose last `decoded` tokens go one step at a time."""
    pages = -(-max(map(len, rows)) // PAGE)
    cache = KVCache(model.config, len(rows) * pages, PAGE, model.dtype, model.device)

    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=model.device)

    def step(spans):
        places = [(row, position) for row, span in enumerate(spans) for position in span]
        lengths = [len(span) for span in spans]
        batch = Batch(
            token_ids=integers([rows[row][position] for row, position in places]),
            positions=integers([position for _, position in places]),
            slots=integers([row * pages * PAGE + position for row, position in places]),
            page_table=integers(range(len(rows) * pages)).view(len(rows), pages),
            kv_lens=integers([span.stop for span in spans]),
            cu_seqlens_q=integers([0, *accumulate(lengths)]) if max(lengths) > 1 else None,
        )
        return model.head(model(batch, cache)).float().cpu().split(lengths)

    steps = [step([range(len(row) - decoded) for row in rows])]
    steps += [step([range(len(row) - left, len(row) - left + 1) for row in rows]) for left in range(decoded, 0, -1)]
    return [torch.cat(parts) for parts in zip(*steps, strict=True)]


@torch.no_grad()
def reference_logits(reference, rows):
    """The same from a transformers model, a row at a time."""
    return [reference(torch.tensor([row], device=reference.device)).logits[0].float().cpu() for row in rows]


def random_rows(*lengths, vocab=256):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(vocab, (length,), generator=generator).tolist() for length in lengths]


def transformed(model, change):
    """The model with `change` applied to each of its weights' tensors."""

    def visit(part):
        if isinstance(part, torch.Tensor):
            return change(part)
        if isinstance(part, Norm):
            return Norm(change(part.weight), part.eps)
        if is_dataclass(part):
            return replace(part, **{field.name: visit(getattr(part, field.name)) for field in fields(part)})
        return part

    return Llama(model.config, visit(model.embedding), [visit(layer) for layer in model.layers], visit(model.head))


def tensors(model):
    found = []
    transformed(model, lambda tensor: found.append(tensor) or tensor)
    return found


def on_cpu(model, dtype=torch.float32):
    """The very same weights, codes and scales included, on PyTorch's CPU path."""
    return transformed(model, lambda tensor: tensor.to("cpu", dtype if tensor.is_floating_point() else tensor.dtype))


def distance(rows, expected):
    """The root mean square difference between two batches of logits."""
    return (torch.cat(rows) - torch.cat(expected)).square().mean().sqrt().item()
