import subprocess
import sys

import pytest
import torch

from fuselane.checkpoint import WEIGHT_FORMATS, Checkpoint
from fuselane.checkpoint.arena import Arena
from fuselane.model.llama import LINEARS
from tests.model.forward import load, tensors
from tests.packed import save_packed
from tests.tiny import GEOMETRY

CPU = torch.device("cpu")


def held(model, size):
    """The tensors that moved."""
    before = tensors(model)
    model.layers = list(map(Arena(size, CPU).hold, model.layers))
    after = tensors(model)
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert all(x.is_contiguous() and x.data_ptr() % 16 == 0 for x in after)
    return [new for new, old in zip(after, before, strict=True) if new.data_ptr() != old.data_ptr()]


@pytest.mark.parametrize("weights", [None, *WEIGHT_FORMATS])
def test_matrices_move_into_one_allocation_unchanged(weights):
    model = Checkpoint.random(GEOMETRY | {"model_type": "llama"}).load(weights, torch.bfloat16, CPU, 8)
    moved = held(model, 1 << 24)
    assert len({x.untyped_storage().data_ptr() for x in moved}) == 1
    matrices = [getattr(layer, name).weight for layer in model.layers for name in LINEARS]
    assert sum(x.nbytes for x in moved) == sum(matrix.nbytes for matrix in matrices)


@pytest.mark.parametrize("size", [0, 1001, 30_001, 1 << 24])
def test_mixed_formats_stay_whole_however_little_room_there_is(tmp_path, size):
    save_packed(tmp_path, method="compressed-tensors", act_order=True, skip=["v_proj", "up_proj"])
    assert sum(x.nbytes for x in held(load(tmp_path), size)) <= size


def on_a_gpu(code):
    """In a process of its own, since the allocator remembers what other tests did."""
    start = (
        "import torch\n"
        "from fuselane.checkpoint import PRESETS, Checkpoint\n"
        "checkpoint = Checkpoint.random(PRESETS['llama-2-7b'] | {'num_hidden_layers': 6})\n"
    )
    return subprocess.check_output([sys.executable, "-c", start + code], text=True).split()


@pytest.mark.gpu
def test_loading_strands_no_memory_on_a_gpu():
    stranded = on_a_gpu(
        f"for weights in {(None, *WEIGHT_FORMATS)}:\n"
        "    model = checkpoint.load(weights, torch.bfloat16, 'cuda', 8)\n"
        "    torch.cuda.empty_cache()\n"
        "    print(torch.cuda.memory_reserved() - checkpoint.weight_bytes(weights, torch.bfloat16))\n"
        "    del model"
    )
    assert [int(size) < 32 << 20 for size in stranded] == [True] * 4


@pytest.mark.gpu
def test_a_model_loads_into_memory_that_is_free_only_in_pieces():
    layers = on_a_gpu(
        "def take(megabytes): return torch.empty(megabytes << 20, dtype=torch.uint8, device='cuda')\n"
        "torch.cuda.set_per_process_memory_fraction((4600 << 20) / torch.cuda.mem_get_info()[1])\n"
        "pins, fillers = [], []\n"
        "for _ in range(3):\n"
        "    take(1500)\n"
        "    pins.append(take(100)), fillers.append(take(1400))\n"
        "del fillers\n"
        "print(len(checkpoint.load(None, torch.bfloat16, 'cuda', 8).layers))"
    )
    assert layers == ["6"]
