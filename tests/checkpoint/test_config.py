import copy
import os
import subprocess
import sys

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from fuselane.checkpoint import PRESETS, Checkpoint
from fuselane.errors import CheckpointError, FuselaneError, NotFoundError, UnsupportedError
from tests.tiny import FAMILIES, GEOMETRY


def parse(family="llama", **changes):
    return Checkpoint.random(GEOMETRY | {"model_type": family} | changes).config


@pytest.mark.parametrize("switches", [{}, {"use_sliding_window": True}])
@pytest.mark.parametrize("family", FAMILIES)
def test_absent_fields_default_as_in_transformers(family, switches):
    sizes = {"vocab_size": 9, "hidden_size": 512, "intermediate_size": 8, "num_hidden_layers": 30}
    sizes |= {"num_attention_heads": 64} | switches
    written_out = transformers.AutoConfig.for_model(family, **sizes).to_dict()
    assert Checkpoint.random(sizes | {"model_type": family}).config == Checkpoint.random(written_out).config


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("llama-2-7b", 6_738_415_616),
        ("llama-2-13b", 13_015_864_320),
        ("llama-3-8b", 8_030_261_248),
        ("llama-3-70b", 70_553_706_496),
        ("llama-3.2-1b", 1_235_814_400),
    ],
)
def test_presets_have_the_published_size_here_and_in_transformers(name, parameters):
    checkpoint = Checkpoint.random(name)
    with torch.device("meta"):
        reference = transformers.LlamaForCausalLM(transformers.LlamaConfig(**copy.deepcopy(PRESETS[name])))
    assert checkpoint.weight_bytes(None, torch.bfloat16) // 2 == reference.num_parameters() == parameters
    frequencies = type(reference.model.rotary_emb)(reference.config).inv_freq
    assert list(checkpoint.config.rope_frequencies) == frequencies.tolist()
    assert checkpoint.dtype == reference.config.dtype


def test_a_preset_with_plain_rope_opens_without_transformers():
    script = "import sys, fuselane.checkpoint as c; c.Checkpoint.random('llama-3-8b'); print(*sys.modules)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    modules = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
    assert {"transformers", "huggingface_hub", "torch._dynamo"}.isdisjoint(modules)


def test_random_takes_a_file_or_its_folder_and_lists_the_presets(saved):
    assert Checkpoint.random(saved.path / "config.json") == Checkpoint.random(str(saved.path))
    assert Checkpoint.random(saved.path).config == Checkpoint.open(saved.path).config
    with pytest.raises(NotFoundError, match=r"llama-9.*llama-3-8b"):
        Checkpoint.random("llama-9")


def test_every_spelling_of_rope_means_the_same():
    plain = parse(rope_theta=500000)
    assert plain != parse()
    assert plain == parse(rope_theta=500000, rope_scaling=None)
    assert plain == parse(rope_theta=500000, rope_scaling={"type": "default"})
    assert plain == parse(rope_parameters={"rope_type": "default", "rope_theta": 500000})
    scaled = parse(rope_theta=500000, rope_scaling={"type": "linear", "factor": 4})
    assert scaled.rope_frequencies == tuple(frequency / 4 for frequency in plain.rope_frequencies)
    assert scaled == parse(rope_theta=500000, rope_scaling={"rope_type": "linear", "factor": 4})
    assert scaled == parse(rope_parameters={"rope_type": "linear", "factor": 4, "rope_theta": 500000})
    twice = {"rope_theta": 500000, "rope_parameters": {"rope_theta": 500000}}
    assert scaled == parse(**twice, rope_scaling={"type": "linear", "factor": 4})


def test_yarn_extends_the_context():
    assert (
        parse(rope_scaling={"type": "yarn", "factor": 4, "original_max_position_embeddings": 512}).max_context == 2048
    )


def test_head_dim_is_read_and_only_derived_when_null():
    assert parse(hidden_size=40, head_dim=8).head_dim == 8
    assert parse(hidden_size=40, head_dim=None).head_dim == 10


def test_windows_follow_their_switch_and_their_layers():
    assert parse("qwen2", sliding_window=4, use_sliding_window=False, max_window_layers=1).windows == (None, None)
    assert parse("qwen2", sliding_window=4, use_sliding_window=True, max_window_layers=1).windows == (None, 4)
    assert parse("mistral", sliding_window=None).windows == (None, None)
    assert parse("mistral", sliding_window=4).windows == (4, 4)
    assert parse("mistral", sliding_window=4, layer_types=["sliding_attention", "full_attention"]).windows == (4, None)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling.Mine"}}, "auto_map"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config.*gptq"),
        ({"transformers_weights": "adapter_model.bin"}, "transformers_weights"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"rope_type": "novel"}}, "novel"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"torch_dtype": "int8"}, "int8"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, named):
    with pytest.raises(UnsupportedError, match=named):
        parse(**changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": None},
        {"num_hidden_layers": 10**12},
        {"vocab_size": 10**12},
        {"max_position_embeddings": 10**12},
        {"hidden_size": -64},
        {"hidden_size": "64"},
        {"intermediate_size": None},
        {"num_key_value_heads": 3},
        {"head_dim": 7},
        {"rms_norm_eps": float("nan")},
        {"rope_theta": 0},
        {"rope_scaling": {"factor": 2}},
        {"rope_scaling": {"type": "linear", "factor": 4}, "rope_parameters": {"rope_theta": 1e6}},
        {"rope_scaling": {"type": "linear"}},
        {"rope_scaling": {"type": "linear", "factor": 0}},
        {"tie_word_embeddings": "false"},
        {"layer_types": ["full_attention"]},
        {"layer_types": ["sliding_attention"] * 2},
        {"eos_token_id": "</s>"},
    ],
    ids=str,
)
def test_impossible_values_are_refused_by_name(changes):
    with pytest.raises(CheckpointError, match=next(iter(changes))):
        parse(**changes)


NAMES = [*PRESETS["llama-3.2-1b"], "head_dim", "sliding_window", "layer_types", "max_window_layers", "auto_map"]
JUNK = st.sampled_from([None, True, 0, -1, 2, 1.5, 10**400, float("inf"), "", "yarn", [], [None] * 16, {}, {"a": 1}])


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(
    st.sampled_from(FAMILIES),
    st.dictionaries(st.sampled_from(NAMES), JUNK, max_size=1),
    st.dictionaries(st.sampled_from(list(PRESETS["llama-3.2-1b"]["rope_scaling"])), JUNK, max_size=2),
)
def test_any_value_gives_a_config_or_one_of_our_errors(family, changes, rope_changes):
    fields = PRESETS["llama-3.2-1b"] | {"model_type": family, "architectures": None, "use_sliding_window": True}
    try:
        config = Checkpoint.random(fields | {"rope_scaling": fields["rope_scaling"] | rope_changes} | changes).config
    except FuselaneError:
        return
    assert len(config.rope_frequencies) * 2 == config.head_dim
    assert all(0 < frequency < float("inf") for frequency in config.rope_frequencies)
