"""Drives a Llama directly, with no engine."""

from itertools import accumulate

import torch

from fuselane.checkpoint import Checkpoint
from fuselane.model.batch import Batch, KVCache

PAGE = 16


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
