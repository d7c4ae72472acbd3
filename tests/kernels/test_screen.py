"""The screened head against float64: on a GPU, or with the portable kernels in Triton's interpreter."""

import pytest
import torch

from fuselane import LLM
from fuselane.kernels.problems import Norm, Product
from fuselane.model import screen as screens
from fuselane.model.linear import Linear
from fuselane.ops import backends
from tests.interpreter import INTERPRETED
from tests.tiny import save_tiny

DEVICE = torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)
pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning")] if INTERPRETED else pytest.mark.gpu

# The interpreter truncates to bf16, where a GPU rounds.
GEOMETRIES = [(71, 100, torch.float16)] if INTERPRETED else [(66001, 603, torch.float16), (9001, 4096, torch.bfloat16)]
TOKENS = [2] if INTERPRETED else [1, 5, 16]
geometries = pytest.mark.parametrize("geometry", GEOMETRIES, ids=lambda geometry: f"{geometry[0]}x{geometry[1]}")


def spoil(kind, head, hidden, gain):
    """Each kind of trouble, in place. `best` is a row that the first token favours."""
    best, last = hidden[0].sign() * gain.sign() * head.std(), len(head) - 1
    if kind == "ties":
        head[[last, 9, 8, 64, last // 2]] = best
    elif kind == "near ties":  # far closer than 8 bits can tell
        head[1::9] = best * (1 + torch.randn_like(head[1::9]) * 0.1)
    elif kind == "masked":  # weights that meet only zeros make row 40 round badly, yet it ties with its neighbour
        idle = torch.arange(len(best), device=DEVICE) % 16 == 0
        gain[idle], head[40:42] = 0, best
        head[40, idle] = torch.randn_like(best)[idle] * 1000
    elif kind == "outliers":
        hidden[:, 3] *= 100
        head[:, 7] *= 100
        head[5], head[6], head[10], head[11] = 0, 0.01, -0.01, head[11] * 1e-4
    elif kind == "negative":  # so that padding would win
        hidden.abs_()
        gain.abs_()
        head.abs_().neg_()
    elif kind == "tiny":
        gain *= 1e-5
    elif kind == "zero":
        hidden[0] = 0
    elif kind == "bad token":
        hidden[0, 1] = torch.nan
    elif kind == "bad rows":
        head[0], head[20, 2], head[21, 3], head[22, 3] = torch.nan, torch.nan, torch.inf, -torch.inf
    elif kind == "overflow":
        most = torch.finfo(head.dtype).max
        head[[30, 12]], head[31, 0] = best.sign() * (most / len(best) * 4), most


def draw(kind, tokens, vocab, width, dtype):
    head, hidden, gain = (torch.randn(shape, device=DEVICE) for shape in [(vocab, width), (tokens, width), (width,)])
    head, hidden, gain = head.mul_(width**-0.5).to(dtype), hidden.to(dtype), gain.to(dtype)
    spoil(kind, head, hidden, gain)
    return Linear(head, norm=Norm(gain, 1e-5)), hidden


WINNERS = {"ties": 8, "masked": 40, "zero": 0, "bad token": 0, "overflow": 12}  # for the first token
KINDS = ["plain", "near ties", "outliers", "negative", "tiny", "bad rows", *WINNERS]


@geometries
@pytest.mark.parametrize("tokens", TOKENS)
def test_the_bound_holds_and_the_token_is_the_first_largest(geometry, tokens, monkeypatch):
    (vocab, width, dtype), kernels = geometry, backends.load("portable", "screen")
    if INTERPRETED:
        monkeypatch.setattr(screens, "linear", backends.load("portable", "layers").linear)
    for kind in KINDS:
        head, hidden = draw(kind, tokens, *geometry)
        screen, (x, lengths) = screens.Screen(head), kernels.normalize_twice(hidden, head.norm)
        normalized = torch.rms_norm(hidden.double(), [width], head.norm.weight.double(), head.norm.eps)
        limits = torch.finfo(dtype)
        torch.testing.assert_close(x[:, :width].double(), normalized, rtol=limits.eps, atol=2**-24, equal_nan=True)
        exact = x[:, :width].double() @ head.weight.double().T

        coarse = screens.linear(Product(x, screen.coarse))[:, :vocab].double()
        allowed = (lengths[:, None] * screen.slack[:vocab]) + coarse.abs() * limits.eps / 2 + limits.tiny
        assert not ((coarse - exact).abs() > allowed).any(), kind
        if kind == "plain":
            assert (coarse + allowed >= exact.amax(1, keepdim=True)).double().mean() < 0.05

        # An fp32 sum may fall on either side of a rounding boundary. Away from one, `low` and `high` are the same.
        error = (x[:, :width].double().abs() @ head.weight.double().abs().T).nan_to_num(0, 0) * 2**-22
        low, high = ((exact + e).to(dtype).nan_to_num(-torch.inf, torch.inf, -torch.inf) for e in (-error, error))
        chosen = screen.choose(hidden, torch.full([tokens], -1, dtype=torch.int32, device=DEVICE)).tolist()
        for token, place in enumerate(chosen):
            assert 0 <= place < vocab, kind
            assert (low[token, :place] < high[token, place]).all(), kind
            assert (low[token, place:] <= high[token, place]).all(), kind
        assert chosen[0] == WINNERS.get(kind, chosen[0]), kind


@pytest.mark.parametrize("geometry", [(40, 300, torch.bfloat16), *GEOMETRIES] if INTERPRETED else GEOMETRIES, ids=str)
def test_the_copy_is_exact_in_16_bits_and_the_slack_covers_its_error(geometry):
    (vocab, width, _), head = geometry, draw("outliers", 1, *geometry)[0]
    screen = screens.Screen(head)
    scales, zeros = screen.coarse.groups.permute(2, 1, 0)[..., None]
    exact = ((screen.coarse.codes().unflatten(1, (-1, 128)) - zeros.double()) * scales).flatten(1)
    assert torch.equal(screen.coarse.dequantize().double(), exact)
    assert torch.equal((zeros * scales).double(), zeros.double() * scales)
    first, second = exact[:vocab].chunk(2, 1)
    error = (head.weight - (first + second)[:, :width]).norm(dim=1)
    assert (error <= screen.slack[:vocab]).all()
    assert (screen.slack[:vocab] / head.weight.double().norm(dim=1)).median() < 0.02


@pytest.mark.skipif(INTERPRETED, reason="the interpreter runs one program at a time")
@pytest.mark.parametrize("tokens", [1, 16])
def test_a_graph_follows_its_input(tokens):
    """Kernels start before their inputs exist, and share counters: a race would show here."""
    head, hidden = draw("near ties", tokens, *GEOMETRIES[1])
    screen, graph = screens.Screen(head), torch.cuda.CUDAGraph()
    out, expected = (torch.zeros(tokens, dtype=torch.int32, device=DEVICE) for _ in range(2))
    screen.choose(hidden, expected)
    with torch.cuda.graph(graph):
        screen.choose(hidden, out)
    for _ in range(20):
        hidden.normal_()
        graph.replay()
        assert torch.equal(out, screen.choose(hidden, expected))


@pytest.mark.skipif(INTERPRETED, reason="the engine runs no kernels on a CPU")
def test_a_model_generates_the_same_with_a_screen(tmp_path, monkeypatch):
    """The two heads sum in different orders, so they may part ways, but only where logits tie within a rounding."""
    save_tiny(tmp_path, tokenizer=False, hidden_size=256, intermediate_size=512)
    plain = LLM(tmp_path, cache_tokens=4096)
    monkeypatch.setattr(screens, "LEAST_BYTES", 0)
    screened, prompts = LLM(tmp_path, cache_tokens=4096), [[1, 2, 3], list(range(9, 29)), [200] * 9]
    assert plain.engine.runner.screen is None
    runner, steps = screened.engine.runner, []
    choose = runner.screen.choose

    def generate(llm, **options):
        return [c.token_ids for c in llm.generate(prompts, max_new_tokens=24, ignore_eos=True, **options)]

    def noting(hidden, out):
        steps.append(screened.model.head(hidden).float())
        choose(hidden, out)

    def eagerly(key, prepare):
        prepare()()

    actual = generate(screened)
    monkeypatch.setattr(runner.graphs, "run", eagerly)  # the same padded steps, with their logits in view
    monkeypatch.setattr(runner.screen, "choose", noting)
    assert generate(screened) == actual
    assert len(steps) >= 24
    assert generate(screened, temperature=1.0, seed=1) == generate(plain, temperature=1.0, seed=1)
    for row, (ours, theirs) in enumerate(zip(actual, generate(plain), strict=True)):
        if ours != theirs:
            step = next(i for i in range(24) if ours[i] != theirs[i])
            a, b = steps[step][row, [ours[step], theirs[step]]].tolist()
            assert abs(a - b) <= torch.finfo(plain.dtype).eps * max(abs(a), abs(b))
