import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.model.forward import load, logits, random_rows, reference_logits
from tests.tiny import save_tiny

ROWS = random_rows(19, 5)
UP = "model.layers.1.mlp.up_proj"


class Saved:
    """A tiny checkpoint that a test may damage."""

    def __init__(self, path, reference):
        self.path, self.reference = path, reference

    def edit(self, file="config.json", without=(), **changes):
        content = json.loads((self.path / file).read_text())
        (self.path / file).write_text(json.dumps({k: v for k, v in content.items() if k not in without} | changes))

    def tensors(self):
        return {name: tensor.clone() for name, tensor in load_file(self.path / "model.safetensors").items()}

    def store(self, changes):
        """None removes a tensor."""
        tensors = {name: tensor for name, tensor in (self.tensors() | changes).items() if tensor is not None}
        save_file(tensors, self.path / "model.safetensors")

    def shard(self):
        (self.path / "model.safetensors").unlink()
        self.reference.save_pretrained(self.path, max_shard_size="100KB")
        return sorted(self.path.glob("*.safetensors"))


def loaded_as_reference(saved):
    model = load(saved.path)
    torch.testing.assert_close(logits(model, ROWS, 1), reference_logits(saved.reference, ROWS), atol=1e-4, rtol=0)
    return model


def assert_holds(model, reference):
    """Every decoder matrix is exactly the reference's, once rounded to its dtype."""
    for layer, theirs in zip(model.layers, reference.model.layers, strict=True):
        attention, mlp = theirs.self_attn, theirs.mlp
        expected = {
            "qkv": torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]),
            "output": attention.o_proj.weight,
            "gate_up": torch.stack([mlp.gate_proj.weight, mlp.up_proj.weight], 1).flatten(0, 1),
            "down": mlp.down_proj.weight,
        }
        for name, matrix in expected.items():
            assert torch.equal(getattr(layer, name).weight.dequantize().to(matrix.dtype), matrix), name


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    return Saved(path, save_tiny(path))


@pytest.fixture
def saved(pristine, tmp_path):
    return Saved(shutil.copytree(pristine.path, tmp_path / "model"), pristine.reference)
