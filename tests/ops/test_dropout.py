"""Which weights dropout drops. The options' tests compare its results with float64."""

import pytest
import torch

from tests.attention_cases import uninterpreted


def one_hot(on, batch, heads):
    return torch.eye(64, dtype=on.dtype, device=on.device)[:, None].repeat(batch, 1, heads, 1)


def weights(on, dropout, batch=None, queries=None):
    """[batch, queries, heads, 64 keys], times 64: with equal scores and one-hot values, the output is the weights."""
    batch, queries = batch or (2 if on.interpreted else 6), queries or (32 if on.interpreted else 500)
    q, k, _ = on.qkv(queries, 64, batch=[batch])
    return on.dense(q * 0, k, one_hot(on, batch, 2), dropout=dropout, return_lse=True)[0].float() * 64


def assert_unrelated(a, b, dropout):
    """Within five standard deviations."""
    correlation = ((a.float() - 1 + dropout) * (b.float() - 1 + dropout)).mean() / (dropout * (1 - dropout))
    assert correlation.abs() < 5 / a.numel() ** 0.5


@pytest.mark.parametrize("dropout", [0.1, 0.5, 0.9])
def test_the_right_fraction_is_dropped_and_the_rest_make_up_for_it(on, dropout):
    found = weights(on, dropout)
    assert abs((found == 0).float().mean() - dropout) < 5 * (dropout * (1 - dropout) / found.numel()) ** 0.5
    kept = found[found != 0]
    torch.testing.assert_close(kept, torch.full_like(kept, 1 / (1 - dropout)), atol=0, rtol=2e-3)


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_neighbours_and_later_calls_are_unrelated(on, dropout):
    kept = weights(on, dropout) != 0
    for axis, size in enumerate(kept.shape):
        for lag in (lag for lag in (1, 2, 3, 8, 16, 32) if lag < size):
            assert_unrelated(kept.narrow(axis, 0, size - lag), kept.narrow(axis, lag, size - lag), dropout)
    assert_unrelated(kept[:, 1:, :, 1:], kept[:, :-1, :, :-1], dropout)
    assert_unrelated(kept[:, 1:, :, :-1], kept[:, :-1, :, 1:], dropout)
    assert_unrelated(kept, weights(on, dropout) != 0, dropout)


def test_it_follows_the_seed_of_torch(on):
    def kept(seed):
        torch.manual_seed(seed)
        return weights(on, 0.5, 1, 32) != 0

    first = kept(1)
    assert torch.equal(kept(1), first)
    assert_unrelated(kept(2), first, 0.5)


@uninterpreted
def test_both_passes_drop_the_same_weights(on):
    """A one-hot gradient makes that of the values the weights again, summed over each group of heads."""
    q, k, _ = on.qkv(64, 64, batch=[2])
    v = one_hot(on, 2, 2).requires_grad_()
    out = on.dense(q * 0, k, v, dropout=0.5)
    torch.manual_seed(1)  # the backward pass draws nothing
    out.backward(one_hot(on, 2, 4))
    torch.testing.assert_close(v.grad, out.detach().unflatten(2, (2, 2)).sum(3).transpose(1, 3))


def test_a_probability_of_one_drops_everything(on):
    found = on.gradients("dense", [on.qkv(20, 30)], [on.randn(20, 4, 64)], dropout=1.0)
    assert found.pop("lse")[0].isfinite().all()
    assert not any(x.any() for [x] in found.values())
