"""Models from transformers, exported by torch as their users export them."""

import warnings

import torch
import transformers

TINY = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
_GROUPED = {"intermediate_size": 32, "num_key_value_heads": 2, "max_position_embeddings": 128}
SETTINGS = {
    "llama": _GROUPED,
    "mistral": _GROUPED,
    "qwen3": {**_GROUPED, "head_dim": 16},
    "gpt2": {"n_positions": 128, "n_inner": 32, "bos_token_id": 0, "eos_token_id": 0},
    "bert": {"intermediate_size": 32, "max_position_embeddings": 128},
}


def tiny(family, attention, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**TINY, **SETTINGS.get(family, _GROUPED), **settings})
    model = transformers.AutoModel.from_config(config, attn_implementation=attention).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    return model


class Flat(torch.nn.Module):
    """The exporters take and return tensors, not a cache object."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, inputs):
        past = [tensor for name, tensor in inputs.items() if name.startswith("past")]
        plain = {name: tensor for name, tensor in inputs.items() if not name.startswith("past")}
        if not past:
            return self.model(**plain, use_cache=False)[0]
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(**plain, past_key_values=cache, use_cache=True)[0]
        return result, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def export(model, path, *, dynamo, cache=False, positions=False, opset=18, output="output"):
    config, past, new = model.config, 5 * cache, 3
    inputs = {"input_ids": torch.randint(9, (2, new)), "attention_mask": torch.ones(2, past + new, dtype=torch.int64)}
    inputs["attention_mask"][1, 0] = 0
    axes = {"input_ids": {0: "batch", 1: "new"}, "attention_mask": {0: "batch", 1: "total" if cache else "new"}}
    outputs = [output]
    if positions:
        inputs["position_ids"] = torch.arange(past, past + new).repeat(2, 1)
        axes["position_ids"] = axes["input_ids"]
    if cache:
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        for name in (f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")):
            inputs[f"past_key_values.{name}"] = torch.randn(2, heads, past, dim, dtype=model.dtype)
            axes[f"past_key_values.{name}"] = {0: "batch", 2: "past"}
            outputs.append(f"present.{name}")
    if dynamo:
        shapes = {"dynamic_shapes": (axes,), "external_data": False, "verbose": False}
    else:
        shapes = {"dynamic_axes": axes | {name: {0: "batch", 2: "total"} for name in outputs[1:]}}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            Flat(model).eval(),
            (inputs, {}),
            path,
            input_names=list(inputs),
            output_names=outputs,
            opset_version=opset,
            dynamo=dynamo,
            **shapes,
        )
    return path
