"""`install()` changes the whole process, so it runs in one of its own."""

import os
import subprocess
import sys
import types

import pytest

from fuselane import flash_attn
from fuselane.errors import UnsupportedError

SCRIPT = """
import importlib.metadata, importlib.util, sys
from unittest import mock
import torch, transformers
import fuselane.flash_attn

assert not transformers.utils.is_flash_attn_2_available()  # an answer that it remembers
fuselane.flash_attn.install()
fuselane.flash_attn.install()

import flash_attn.layers.rotary
from flash_attn.bert_padding import index_first_axis, pad_input, unpad_input
from flash_attn.flash_attn_interface import flash_attn_unpadded_func, flash_attn_with_kvcache
from flash_attn.ops.triton.rotary import apply_rotary

assert flash_attn is fuselane.flash_attn and apply_rotary is flash_attn.layers.rotary.apply_rotary
assert importlib.util.find_spec("flash_attn") and importlib.util.find_spec("flash_attn.ops.triton.rotary")
assert not importlib.util.find_spec("flash_attn.cute") and not importlib.util.find_spec("flash_attn_interface")
assert {importlib.metadata.version(name) for name in ("flash_attn", "flash-attn")} == {flash_attn.__version__}
assert importlib.metadata.packages_distributions()["flash_attn"] == ["flash-attn"]
assert not list(importlib.metadata.distributions(name="flash-attn-4"))

# transformers takes flash attention only where it sees a GPU.
with mock.patch("transformers.utils.import_utils.is_torch_cuda_available", lambda: True):
    assert transformers.utils.is_flash_attn_2_available()
    assert not transformers.utils.is_flash_attn_3_available() and not transformers.utils.is_flash_attn_4_available()
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=32, num_attention_heads=4, num_key_value_heads=2, head_dim=8)
    config = transformers.Gemma2Config(
        vocab_size=50, num_hidden_layers=2, sliding_window=3, attn_logit_softcapping=0.5, initializer_range=0.5, **sizes
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="flash_attention_2").eval()
    ids, mask = torch.randint(3, 50, (2, 8)), torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1], [1] * 8])
    fused = model(ids, mask).last_hidden_state, model(ids).last_hidden_state
    assert transformers.modeling_flash_attention_utils._flash_fn is flash_attn.flash_attn_func
model.set_attn_implementation("eager")
torch.testing.assert_close(fused[0][mask > 0], model(ids, mask).last_hidden_state[mask > 0], atol=1e-4, rtol=0)
torch.testing.assert_close(fused[1], model(ids).last_hidden_state, atol=1e-4, rtol=0)
"""


def test_importers_and_transformers_find_the_drop_in():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_flash_attn_already_in_use_is_left_alone(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", real := types.ModuleType("flash_attn"))
    with pytest.raises(UnsupportedError, match="already imported"):
        flash_attn.install()
    assert sys.modules["flash_attn"] is real
