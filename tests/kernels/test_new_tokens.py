"""Rotating and appending against float64: on a GPU, or in Triton's interpreter."""

import random

import pytest
import torch

from fuselane.kernels.problems import NewTokens
from fuselane.ops import new_tokens
from tests.flash_attn_api.exact import assert_near, rotate, tables
from tests.interpreter import INTERPRETED

DEVICE = torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)
pytestmark = [] if INTERPRETED else pytest.mark.gpu


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    monkeypatch.setattr(new_tokens, "has_kernels", lambda device: True)


def randn(*shape):
    return torch.randn(shape).to(DEVICE, torch.float16)


def ints(values, dtype=torch.int32):
    return None if values is None else torch.tensor(values, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("heads", "dim", "pairs"), [(17, 64, 32), (3, 75, 5)])
def test_rotation_and_its_gradient(interleaved, heads, dim, pairs):
    x = randn(2, heads, 2, dim).transpose(1, 2).requires_grad_()
    cos, sin = tables(6, pairs, x)
    tokens = NewTokens(x, cos, sin, ints([-1, 5]), interleaved)
    out, exact = new_tokens.rotate(tokens), rotate(x, cos, sin, ints([[0, 0], [5, 5]]), interleaved)
    assert_near(out, exact, roundings=1)
    d_out = torch.randn_like(out)
    assert_near(*(torch.autograd.grad(y, x, d_out.to(y))[0] for y in (out, exact)), roundings=2)

    exact = rotate(x, cos, sin, ints([0, 1]), interleaved)
    with torch.no_grad():
        assert new_tokens.rotate(tokens._replace(starts=None, inplace=True)) is x
    assert_near(x, exact, roundings=1)


@pytest.mark.parametrize(
    ("cu_seqlens", "starts", "positions"),
    [
        ([1, 3, 3, 4, 6], [1, 9, 0, 4], [0, 1, 2, 0, 4, 5, 0]),
        ([0, 2, 7], None, [0, 1, 0, 1, 2, 3, 4]),
        ([0], None, [0]),
    ],
)
def test_ragged_positions(cu_seqlens, starts, positions):
    x = randn(1, len(positions), 2, 64)
    cos, sin = tables(6, 32, x)
    out = new_tokens.rotate(NewTokens(x, cos, sin, ints(starts), cu_seqlens=ints(cu_seqlens)))
    assert_near(out, rotate(x, cos, sin, ints(positions), False), roundings=1)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_just_the_tokens_that_have_a_place_are_stored(paged, indexed, padded):
    """The cache lies inside a larger buffer. The second round repeats the first one's launch, with wrong indices."""
    rng, (columns, page_size) = random.Random(0), (2, 3) if paged else (1, 6)
    for starts, rows, padding in ([0, 2, 4], [2, 0, 1], [0, 1, 4]), ([-1, 2**31 - 1, 5], [1, 2**30, 0], [-3, 0, 9]):
        ids = [[4, 1], [0, 5], [3, 2]] if starts[0] == 0 else [[-1, 6], [2, 2**30], [0, 4]]
        ids, rows = ids if paged else [[i] for i in range(6)], rows if indexed else [0, 1, 2]
        q, (k, v), buffer = randn(3, 3, 2, 24), randn(2, 3, 2, 2, 24), randn(2, 8, page_size + 2, 2, 32)
        (cos, sin), advancing, expected = tables(8, 8, q), rng.random() < 0.5, buffer.double()
        addresses = ints(ids) if paged else None, ints(rows) if indexed else None, ints(padding) if padded else None
        steps = (10, 1) if padded else (1, 0)
        caches = buffer[:, 1:-1, 1:-1, :, :24]
        out, table, lengths = new_tokens.append(
            NewTokens(q, cos, sin, ints(starts), paged, k, v, *caches, *addresses, *steps, advancing)
        )

        first = ints(starts, torch.int64)[:, None]
        assert_near(out, rotate(q, cos, sin, (first + ints([0, 1, 2]) * advancing).clamp(0, 7), paged), roundings=1)
        k = rotate(k, cos, sin, (first + ints([0, 1])).clamp(0, 7), paged)
        for i, start in enumerate(starts):
            if rows[i] >= len(ids):
                assert lengths[i] == 0
                continue
            pages = [page if 0 <= page < 6 else -1 for page in ids[rows[i]]]
            places = [(pages[p // page_size], p % page_size) for p in range(columns * page_size)]
            for position in range(max(start, 0), min(start + 2, 6)):
                if (page := places[position][0]) >= 0:
                    new = torch.stack([k[i, position - start], v[i, position - start].double()])
                    expected[:, 1 + page, 1 + places[position][1], :, :24] = new
            skipped = min(max(padding[i], 0), 6) if padded else 0
            assert lengths[i] == max(min(start + 2, 6) - skipped, 0)
            if padded:
                entries = [10 * page + line if page >= 0 else -1 for page, line in places[skipped:]]
                assert table[i].tolist() == entries + [-1] * skipped
            else:
                assert table[i].tolist() == (ids[i] if paged and not indexed else pages)
        assert_near(buffer[0], expected[0], roundings=1)
        assert torch.equal(buffer[1].double(), expected[1])


def test_a_long_table_needs_no_new_tokens():
    q, cache = randn(2, 1, 1, 8), randn(2, 1500, 1, 8)
    tokens = NewTokens(q, starts=ints([1500, 9]), k_pages=cache, v_pages=cache, padding=ints([0, 7]))
    same, table, lengths = new_tokens.append(tokens._replace(page_step=1500, row_step=1))
    assert same is q
    assert lengths.tolist() == [1500, 2]
    assert table.tolist() == [[*range(1500)], [*range(1507, 3000), *[-1] * 7]]
