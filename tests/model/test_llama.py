import pytest
import torch
import transformers

from tests.model.forward import SMOLLM, TEXTS, load, logits, open_or_skip, random_rows, reference_logits
from tests.tiny import FAMILIES, save_tiny

LONG_AGO = {"rope_theta": 500000.0, "original_max_position_embeddings": 64}
VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen3 biases": ("qwen3", {"attention_bias": True}),
    "own head_dim": ("llama", {"hidden_size": 40, "head_dim": 8}),
    "one kv head": ("llama", {"num_key_value_heads": 1, "rms_norm_eps": 0.01}),
    "window of 2": ("mistral", {"sliding_window": 2}),
    "window off": ("qwen2", {"sliding_window": 4, "use_sliding_window": False, "max_window_layers": 1}),
    "late window": ("qwen2", {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500000.0}}),
    "dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
    "yarn": ("qwen3", {"rope_parameters": LONG_AGO | {"rope_type": "yarn", "factor": 8.0}}),
    "llama3": (
        "llama",
        {
            "rope_parameters": LONG_AGO
            | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        },
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, variant):
    family, changes = VARIANTS[variant]
    reference = save_tiny(tmp_path, family, tokenizer=False, **changes)
    rows = random_rows(3, 400, 17)
    actual = logits(load(tmp_path), rows, decoded=2)
    torch.testing.assert_close(actual, reference_logits(reference, rows), rtol=0, atol=2e-5)


def test_angles_stay_fp32_in_a_16_bit_model(tmp_path):
    reference = save_tiny(tmp_path, tokenizer=False, max_position_embeddings=4096)
    with torch.autocast("cpu", torch.bfloat16):
        turns = load(tmp_path, dtype=torch.bfloat16).turns
    positions = torch.tensor([256, 257, 4095])
    cos, sin = reference.model.rotary_emb(torch.ones(1), positions[None])
    torch.testing.assert_close(turns[positions], torch.cat([cos[0, :, :8], sin[0, :, :8]], 1))


@pytest.mark.hub
def test_a_real_model_matches_transformers():
    checkpoint = open_or_skip(SMOLLM)
    reference = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.folder.path, dtype=torch.float32)
    rows = checkpoint.tokenizer.encode_batch(TEXTS)
    actual = logits(checkpoint.load(None, torch.float32, "cpu", 128), rows, decoded=1)
    torch.testing.assert_close(actual, reference_logits(reference, rows), rtol=0, atol=5e-4)
