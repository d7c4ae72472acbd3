import itertools

import numpy as np
import pytest
import torch

from fuselane.engine import sampling
from fuselane.engine.limits import Limits
from fuselane.engine.scheduler import Scheduler
from fuselane.engine.sequence import Sampling, Sequence, random_key

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


def choose(logits, settings, length=1):
    """The tokens that rows with these settings choose after `length` tokens."""
    scheduler = Scheduler(Limits(length + 1, 1 << 20, 16, 1 << 20))
    scheduler.add(Sequence([0] * length, length + 1, setting) for setting in settings)
    controls = {k: torch.from_numpy(x).to(logits.device) for k, x in sampling.controls(scheduler.schedule()).items()}
    out = torch.full((len(settings),), -1, dtype=torch.int32, device=logits.device)
    sampling.sample(logits.expand(len(settings), -1), out, **controls)
    return out.tolist()


def seeded(count, *setting):
    return [Sampling(*setting)._replace(key=random_key(seed, [0])) for seed in range(count)]


def probabilities(logits, temperature, top_k, top_p):
    """By the definition, in float64."""
    logits = logits.double().cpu()
    ahead = logits[None] > logits[:, None]
    p = (logits / temperature).softmax(0) * (ahead.sum(1) < (top_k or np.inf))
    p = p * ((ahead * p).sum(1) < (top_p or np.inf) * p.sum())
    return p / p.sum()


@devices
@dtypes
@pytest.mark.parametrize("vocab", [1, 127, 128, 32001, 128256])
def test_greedy_takes_the_first_largest_logit(device, dtype, vocab):
    logits = torch.randn(6, vocab).to(device, dtype)
    logits[1] = logits[1].round().clamp(max=2)  # many ties
    logits[2, -1], logits[3, 0], logits[4] = 9, 9, -30
    assert choose(logits, [Sampling()] * 6) == logits.float().cpu().numpy().argmax(1).tolist()


@devices
@pytest.mark.parametrize(
    "setting", [(1.0, None, None), (0.6, None, None), (2.0, 12, None), (1.0, None, 0.7), (1.5, 40, 0.6)]
)
def test_draws_follow_the_distribution(device, setting):
    logits = (torch.randn(300) * 2).to(device, torch.bfloat16)
    settings = seeded(128, *setting)
    draws = torch.tensor([choose(logits, settings, length) for length in range(1, 25)])
    counts = draws.flatten().bincount(minlength=300)
    expected = probabilities(logits, *setting) * draws.numel()
    assert counts[expected == 0].sum() == 0
    common = expected >= 5
    counts, expected = (torch.cat([x[common], x[~common].sum()[None]]) for x in (counts, expected))
    chi_square, freedom = ((counts - expected) ** 2 / expected.clamp(min=1e-9)).sum(), common.sum()
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5


def test_noise_is_uniform_and_uncorrelated():
    rows = torch.tensor([random_key(seed, [0]) >> 1 for seed in range(500)])
    noise = sampling._uniform(rows, 400).double()
    assert 0 < noise.min() < noise.max() < 1
    assert (noise.histc(20, 0, 1) - 10_000).abs().max() < 400
    for lag in (1, 2, 128):
        assert torch.stack([noise[:, lag:].flatten(), noise[:, :-lag].flatten()]).corrcoef()[0, 1].abs() < 0.01


@devices
@dtypes
@pytest.mark.parametrize(("spread", "centre"), [(3, 0), (1, -20), (0.01, 9)])
def test_selection_equals_a_sort(device, dtype, spread, centre):
    logits = (torch.randn(1000) * spread + centre).to(device, dtype)
    ks, ps = [1, 2, 50, 999, 1000, 5000], [1e-20, 0.1, 0.5, 0.9, 0.99]

    def kept(mass, needed):
        rows, needed = logits.repeat(len(needed), 1), torch.tensor(needed, device=device).float()[:, None]
        return sampling._leading(sampling._ranks(rows), mass.expand_as(rows), needed).tolist()

    assert kept(torch.ones(1000, device=device), ks) == [(probabilities(logits, 1, k, None) > 0).tolist() for k in ks]
    assert kept(logits.float().softmax(0), ps) == [(probabilities(logits, 1, None, p) > 0).tolist() for p in ps]


@dtypes
@pytest.mark.parametrize("cut", [sampling._cut_by_sorting, sampling._cut_by_histogram])
def test_both_cuts_keep_the_tokens_of_the_definition(dtype, cut):
    logits = (torch.randn(384) * 3).to(dtype)
    logits[:100], logits[-9:] = logits[:100].round(), -torch.inf  # ties, and padding
    limits = list(itertools.product([2, 7, 50, 380, 5000, None], [1e-20, 0.3, 0.9, 0.99, None]))
    top_k, top_p = torch.tensor([[k or torch.inf, p or torch.inf] for k, p in limits]).T.contiguous()
    weights = (logits.float() / 1.5).softmax(0).repeat(len(limits), 1)
    cut(weights, logits.repeat(len(limits), 1), top_k, top_p)
    expected = torch.stack([probabilities(logits, 1.5, k, p) for k, p in limits])
    torch.testing.assert_close(weights / weights.sum(1, keepdim=True), expected.float(), atol=0, rtol=1e-5)


@devices
def test_a_row_ignores_its_neighbours(device):
    logits = torch.randn(20, 1000).to(device)
    kinds = [(0.0,), (1.0,), (0.7, 5), (1.3, None, 0.5), (1.0, 30, 0.8)]
    settings = [setting for kind in kinds for setting in seeded(4, *kind)]
    assert choose(logits, settings) == [
        choose(row, [setting])[0] for row, setting in zip(logits, settings, strict=True)
    ]


@devices
@pytest.mark.parametrize("setting", [(1e-300,), (1e-6, 5, 0.5), (1.0, None, 1e-300)])
def test_extreme_settings_tend_to_greedy(device, setting):
    logits = torch.randn(1000).to(device) * 100
    assert set(choose(logits, seeded(16, *setting))) == {logits.argmax().item()}


@devices
def test_impossible_tokens_are_never_drawn(device):
    logits = torch.full((130,), -torch.inf, device=device)
    logits[[5, 129]] = torch.tensor([-1e4, 1e4], device=device)
    assert set(choose(logits, seeded(64, 1e300))) == {5, 129}
