import pytest
import torch

from fuselane.checkpoint import WEIGHT_FORMATS, Checkpoint
from fuselane.model.llama import LINEARS
from tests.model.forward import logits, random_rows, tensors
from tests.tiny import FAMILIES, GEOMETRY


def random(family="llama", **changes):
    return Checkpoint.random(GEOMETRY | {"model_type": family} | changes)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("weights", [None, *WEIGHT_FORMATS])
def test_activations_stay_of_order_one_through_32_layers(weights, dtype):
    model = random(num_hidden_layers=32, hidden_size=128).load(weights, dtype, "cpu", 16)
    assert 0.5 < logits(model, random_rows(16))[0].std() < 2
    model.head = lambda hidden: hidden
    assert 0.5 < logits(model, random_rows(16))[0].std() < 2


@pytest.mark.parametrize("weights", [None, *WEIGHT_FORMATS])
def test_the_weights_are_seeded_apart_from_torchs_generator(weights):
    state = torch.get_rng_state()
    first, second = (tensors(random().load(weights, torch.float32, "cpu", 16)) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("weights", [None, *WEIGHT_FORMATS])
@pytest.mark.parametrize("family", FAMILIES)
def test_weight_bytes_is_what_loading_takes(family, weights, tied):
    checkpoint = random(family, tie_word_embeddings=tied)
    loaded = {tensor.data_ptr(): tensor.nbytes for tensor in tensors(checkpoint.load(weights, torch.float16, "cpu", 8))}
    assert checkpoint.weight_bytes(weights, torch.float16) == sum(loaded.values())


def test_random_int4_is_laid_out_like_a_real_models(saved):
    drawn, real = (
        how(saved.path).load("int4", torch.bfloat16, "cpu", 8) for how in (Checkpoint.random, Checkpoint.open)
    )
    layouts = [[(t.shape, t.stride(), t.dtype) for t in tensors(model)] for model in (drawn, real)]
    assert layouts[0] == layouts[1]
    for name in LINEARS:
        weight = getattr(drawn.layers[0], name).weight
        assert weight.codes().unique().tolist() == list(range(16))
        assert weight.groups[..., 1].unique().tolist() == [6, 7, 8, 9]


@pytest.mark.gpu
def test_a_preset_is_drawn_on_the_gpu_in_its_own_size():
    checkpoint = Checkpoint.random("llama-3-8b")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model = checkpoint.load("int4", torch.bfloat16, "cuda", 128)
    assert torch.cuda.max_memory_allocated() - before < 1.05 * checkpoint.weight_bytes("int4", torch.bfloat16)
    assert model.layers[0].qkv.weight.group_size == 128
    assert 0.5 < logits(model, random_rows(1))[0].std() < 2
