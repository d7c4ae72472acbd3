import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.tiny import save_tiny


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


@pytest.fixture(scope="session")
def pristine(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    return Saved(path, save_tiny(path))


@pytest.fixture
def saved(pristine, tmp_path):
    return Saved(shutil.copytree(pristine.path, tmp_path / "model"), pristine.reference)
