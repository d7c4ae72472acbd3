"""Every row is in exactly one tile, and no tile, spare ones included, points outside the tensors."""

import random

import pytest
import torch

from tests.interpreter import INTERPRETED
from tests.reference import offsets

pytest.importorskip("triton")

import triton
import triton.language as tl

from fuselane.kernels.parts.tiles import Extent, cut, find_tile
from fuselane.kernels.problems import Attention

DEVICE = "cpu" if INTERPRETED else "cuda"
pytestmark = [] if INTERPRETED else pytest.mark.gpu


@triton.jit(do_not_specialize=Extent._fields)
def list_tiles(out, plan, sequences, q_rows, k_rows, packs, cached_keys):
    tile = find_tile(tl.program_id(0), Extent(sequences, q_rows, k_rows, packs, cached_keys), plan, None, 16, 1)
    for field in tl.static_range(7):
        tl.store(out + tl.program_id(0) * 7 + field, tile[field])


@pytest.mark.parametrize("cached_keys", [0, 70, 120, 1 << 20])
@pytest.mark.parametrize("ragged", [False, True])
def test_tiles_cover_every_row_once(ragged, cached_keys):
    lengths = [random.Random(i).randrange(60) for i in range(4)] if ragged else [35, 35]
    q = torch.empty(1, sum(lengths), 5, 16, device=DEVICE)
    q, cuts = (q, offsets(lengths, DEVICE)) if ragged else (q.view(2, 35, 5, 16), None)
    count, plan, extent = cut(Attention(q, q, q, cu_seqlens_q=cuts, cu_seqlens_k=cuts), 16, 1)
    tiles = torch.empty(count, 7, dtype=torch.int32, device=DEVICE)
    list_tiles[count,](tiles, plan, *extent[:4], cached_keys)

    real = [(sequence, pack, block) for sequence, _, queries, _, _, pack, block in tiles.tolist() if queries]
    assert sorted(real) == [(i, p, b) for i, n in enumerate(lengths) for p in range(5) for b in range(-(-n // 16))]
    assert (tiles[:, 1:] >= 0).all()
    assert (tiles[: len(real), 2] > 0).all()  # a program stops at the first spare tile


@pytest.mark.skipif(INTERPRETED, reason="its scans take minutes")
def test_a_plan_for_more_sequences_than_one_scan_takes():
    draw = random.Random(0)
    lengths = [draw.choice([0, 1, 16, 17, 300]) for _ in range(5000)]
    q, cuts = torch.empty(1, sum(lengths), 1, 16, device=DEVICE), offsets(lengths, DEVICE)
    plan = cut(Attention(q, q, q, cu_seqlens_q=cuts, cu_seqlens_k=cuts), 16, 1).plan

    rows = []
    for sequence, (start, length) in enumerate(zip(cuts.tolist(), lengths, strict=False)):
        rows += [[sequence, start, length, start, length, len(rows)]] * -(-length // 16)
    assert plan[:, :6].tolist() == rows + [[0] * 5 + [spare] for spare in range(len(rows), len(plan))]
