"""Whole models under attn_implementation="fuselane", against the same models under eager attention."""

from functools import cache

import pytest
import torch
import transformers
from torch.testing import assert_close

from benchmarks import transformers_models
from fuselane import FuselaneError, register_transformers

register_transformers()

SHARED = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # so that scores are far from uniform
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = SHARED | {"num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 4},
    "qwen2": GROUPED | {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1},
    "qwen3": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt2": SHARED | {"scale_attn_by_inverse_layer_idx": True},
    "gpt_oss": GROUPED | {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
    "llama4_text": GROUPED | {"attention_chunk_size": 4, "moe_layers": [], "intermediate_size_mlp": 32},
    "bert": SHARED,
    "modernbert": SHARED | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    "bloom": SHARED,  # its own attention adds the mask to the scores
    "bart": SHARED | {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
    "t5": {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4},
}
DECODERS = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gpt2"]
MASKS = {
    "full": ["111111111", "111111111", "111111111"],
    "left": ["000111111", "111111111", "000000001"],
    "right": ["111110000", "111111111", "100000000"],
    "both": ["001111100", "000000000", "011111111"],
    "holes": ["110011101", "111111111", "010101011"],
}
POSITIONS = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 1, 2], [0, 1, 2, 3, 4, 5, 6, 7, 8], [0, 0, 1, 2, 3, 4, 5, 6, 0]])
IDS = torch.randint(2, 64, (3, 9), generator=torch.Generator().manual_seed(0))
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def mask_of(name):
    return torch.tensor([[int(flag) for flag in row] for row in MASKS[name]])


def build(family, implementation, **overrides):
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family] | overrides)
    encodes = family in ("bert", "modernbert", "bart", "t5")
    torch.manual_seed(0)
    auto = transformers.AutoModel if encodes else transformers.AutoModelForCausalLM
    return auto.from_config(config, attn_implementation=implementation).eval()


@cache
def twins(family):
    return build(family, "fuselane"), build(family, "eager")


def assert_match(family, real=..., ours=None, **inputs):
    """On the real tokens: in inference, and with every weight's gradient."""
    results = []
    for model in ours or twins(family)[0], twins(family)[1]:
        with torch.inference_mode():
            inferred = model(**inputs)[0]
        assert inferred.isfinite().all()
        out = model(**inputs)[0][real]
        model.zero_grad()
        out.sin().mean().backward()
        results.append((inferred[real], out, {name: x.grad for name, x in model.named_parameters()}))
    assert_close(*results, **CLOSE)


@pytest.mark.parametrize("padding", MASKS)
@pytest.mark.parametrize("family", [*DECODERS, "gpt_oss", "llama4_text", "bloom"])
def test_padded_decoders(family, padding):
    mask = mask_of(padding)
    assert_match(family, mask.bool(), input_ids=IDS, attention_mask=mask)


@pytest.mark.parametrize("padding", MASKS)
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_padded_encoders(family, padding):
    mask = mask_of(padding)
    assert_match(family, mask.bool(), input_ids=IDS, attention_mask=mask)


def test_an_encoder_computes_its_padded_positions_too():
    assert_match("bert", input_ids=IDS, attention_mask=mask_of("right"))


@pytest.mark.parametrize("family", ["llama", "mistral", "bert", "modernbert", "bloom"])
def test_no_mask(family):
    assert_match(family, input_ids=IDS)


def test_the_ids_of_padding_do_not_matter():
    model, mask = twins("llama")[0], torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])
    first, second = (model(IDS[:2, :4].where(mask.bool(), pad), attention_mask=mask).logits for pad in (0, 7))
    assert torch.equal(first[mask.bool()], second[mask.bool()])


@pytest.mark.parametrize("queries", [9, 5])
@pytest.mark.parametrize("family", ["bart", "t5"])
def test_cross_attention_and_position_bias(family, queries):
    """At equal lengths, a query at a padded key's position is still real."""
    targets = mask_of("left")[:, -queries:]
    decoder = {"decoder_input_ids": IDS.flip(0)[:, :queries], "decoder_attention_mask": targets}
    assert_match(family, targets.bool(), input_ids=IDS, attention_mask=mask_of("right"), **decoder)


def test_a_decoder_made_bidirectional():
    mask = mask_of("left")
    assert_match("llama", mask.bool(), input_ids=IDS, attention_mask=mask, is_causal=False)
    assert_match("llama", input_ids=IDS, is_causal=False)


@pytest.mark.parametrize("heads", [1, 4])
@pytest.mark.parametrize("family", ["llama", "gemma2", "bert"])
def test_a_users_mask_is_the_whole_pattern(family, heads):
    visible = (torch.rand(3, heads, 9, 9) < 0.5) | torch.eye(9, dtype=torch.bool)
    additive = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    assert_match(family, input_ids=IDS, attention_mask=additive + torch.randn(additive.shape))
    ours, eager = twins(family)
    assert_close(ours(IDS, attention_mask=visible)[0], eager(IDS, attention_mask=additive)[0], **CLOSE)


@pytest.mark.parametrize("family", DECODERS)
def test_packed_by_positions(family):
    assert_match(family, input_ids=IDS, position_ids=POSITIONS, use_cache=False)


@pytest.mark.parametrize("how", ["cache", "offsets", "offsets and mask", "offsets without a restart"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_packed_sequences_equal_their_solo_runs(family, how):
    ours, eager = twins(family)
    expected = torch.cat([eager(ids[None]).logits for ids in IDS[0].split([6, 3])], 1)
    inputs = {} if how == "offsets without a restart" else {"position_ids": POSITIONS[:1]}  # rotary is relative
    if how != "cache":
        inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = torch.tensor([0, 6, 9])
    if how == "offsets and mask":
        inputs["attention_mask"] = torch.tensor([[1] * 8 + [0]])
    assert_close(ours(IDS[:1], **inputs).logits[:, :8], expected[:, :8], **CLOSE)


def test_positions_that_start_late_are_one_sequence():
    assert_match("llama", input_ids=IDS[:1, :3], position_ids=torch.tensor([[5, 6, 7]]))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 4},
        {"prefill_chunk_size": 4, "cache_implementation": "static"},
        {"num_beams": 2},
    ],
    ids=lambda options: "-".join(options) or "dynamic",
)
@pytest.mark.parametrize(
    ("family", "padding"), [("llama", "full"), ("gpt2", "left"), ("gemma2", "left"), ("mistral", "holes")]
)
def test_generation(family, padding, options):
    inputs = {"attention_mask": mask_of(padding), "max_new_tokens": 4, "do_sample": False, **options}
    ours, eager = (m.generate(IDS, **inputs, output_logits=True, return_dict_in_generate=True) for m in twins(family))
    assert torch.equal(ours.sequences, eager.sequences)
    assert_close(ours.logits, eager.logits, **CLOSE)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_same_dropout(reentrant):
    model, gradients = build("gpt2", "fuselane", attn_pdrop=0.5).train(), []
    for _ in range(2):
        torch.manual_seed(1)
        model.zero_grad()
        model(IDS, attention_mask=mask_of("right"), labels=IDS, use_cache=False).loss.backward()
        gradients.append([x.grad for x in model.parameters()])
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(*gradients)


def test_autocast():
    mask = mask_of("left")
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        ours, eager = (model(IDS, attention_mask=mask).logits[mask.bool()] for model in twins("llama"))
    exact = twins("llama")[1](IDS, attention_mask=mask).logits[mask.bool()]
    assert (ours - exact).norm() < 2 * (eager - exact).norm()


@pytest.mark.parametrize("family", ["gemma2", "bert"])
def test_a_whole_model_compiles(family):
    mask, compiled = mask_of("left"), torch.compile(twins(family)[0], fullgraph=True, backend="eager")
    with torch.no_grad():
        ours, eager = (model(IDS, attention_mask=mask)[0][mask.bool()] for model in (compiled, twins(family)[1]))
    assert_close(ours, eager, **CLOSE)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_masks_built_ahead_enter_a_compiled_model(family):
    model = build(family, "fuselane", num_hidden_layers=1)
    inputs = {"attention_mask": mask_of("left"), "max_new_tokens": 5, "cache_implementation": "static"}
    expected, graphs = model.generate(IDS, **inputs), []
    model.forward = torch.compile(model.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch.equal(model.generate(IDS, **inputs), expected)
    assert len(graphs) == 2  # the prompt's, and one for every later step


def test_weights_are_refused():
    with pytest.raises(FuselaneError, match=r"output_attentions.*eager"):
        twins("llama")[0](IDS, output_attentions=True)


@pytest.mark.parametrize("mode", [[], ["--train"]])
def test_the_benchmark_runs(mode, capsys):
    sizes = ["--batches", "2", "--length", "8", "--layers", "1", "--seconds", "0", "--padding", "right"]
    transformers_models.main(["--models", "bert", "--dtype", "float32", "--device", "cpu", *sizes, *mode])
    assert "| bert | 2 | right |" in capsys.readouterr().out


def gpu_models():
    """Ours and eager in fp16, and eager in fp32."""
    geometry = {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.08}
    kinds = ("fuselane", torch.float16), ("eager", torch.float16), ("eager", torch.float32)
    return [build("llama", name, **geometry).half().to("cuda", dtype) for name, dtype in kinds]


def assert_as_good_as_eager(ours, eager, exact):
    assert (ours - exact).norm() <= 2 * (eager - exact).norm()


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [2, 16], ids=["masked", "ragged"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_padded_generation_on_a_gpu(batch, cache):
    ids = torch.randint(2, 64, (batch, 514), device="cuda")
    real = torch.arange(514, device="cuda") >= torch.randint(1, 500, (batch, 1), device="cuda")
    results = []
    for model in gpu_models():
        past = transformers.StaticCache(model.config, 576) if cache == "static" else transformers.DynamicCache()
        with torch.no_grad():
            steps = [
                model(ids[:, start:end], attention_mask=real[:, :end], past_key_values=past).logits[real[:, start:end]]
                for start, end in ((0, 512), (512, 513), (513, 514))
            ]
        results.append(steps)
    for step in zip(*results, strict=True):
        assert_as_good_as_eager(*(logits.float() for logits in step))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["padded", "packed"])
def test_training_on_a_gpu(kind):
    ids, steps = torch.randint(2, 64, (16, 512), device="cuda"), torch.arange(512, device="cuda")
    lengths = torch.randint(64, 512, (16, 1), device="cuda")
    real = steps < (lengths if kind == "padded" else torch.full_like(lengths, 512))
    inputs = {"attention_mask": real} if kind == "padded" else {"position_ids": steps % lengths}
    results = []
    for model in gpu_models():
        (model(ids, use_cache=False, **inputs).logits[real].float().sin().sum() / 256).backward()
        results.append(torch.cat([x.grad.flatten().float() for x in model.model.layers[0].self_attn.parameters()]))
    assert_as_good_as_eager(*results)
