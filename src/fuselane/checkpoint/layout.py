"""Which stored tensors make up which part of the model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from torch import Tensor

from fuselane.checkpoint.arena import Arena
from fuselane.checkpoint.part import Part
from fuselane.kernels.problems import Norm
from fuselane.model.config import ModelConfig
from fuselane.model.linear import Linear, Unfused
from fuselane.model.llama import Layer, Llama
from fuselane.model.shard import WHOLE, Shard
from fuselane.progress import progress

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
Shapes = dict[str, tuple[int, ...]]
# Given the whole model's config, the embedding and the shard, returns what converts each layer in turn.
Converter = Callable[[ModelConfig, Tensor, Shard], Callable[[Layer], Layer]]


@dataclass(frozen=True, slots=True)
class Projection:
    """The stored modules that fuse into one Linear."""

    parts: dict[str, Part]  # by module
    bias: bool
    norm: str | None = None
    gated: bool = False  # the modules' rows alternate, instead of following each other

    @property
    def modules(self) -> dict[str, int]:
        """The rows of each, as stored."""
        return {module: part.outputs for module, part in self.parts.items()}

    @property
    def outputs(self) -> int:
        return sum(self.modules.values())

    @property
    def inputs(self) -> int:
        return next(iter(self.parts.values())).inputs


class Source(Protocol):
    """Supplies a model's parts, on its device and in its dtype."""

    def gain(self, name: str, size: int) -> Tensor: ...

    def linear(self, projection: Projection, norm: Norm | None) -> Linear | Unfused: ...

    def embedding_and_head(self) -> tuple[Tensor, Tensor]: ...


def projections(config: ModelConfig, layer: int, shard: Shard = WHOLE) -> dict[str, Projection]:
    """A layer's projections, by their names in Layer."""
    hidden, at = config.hidden_size, f"model.layers.{layer}"
    queries = Part.whole(config.heads * config.head_dim, hidden)._replace(rows=shard.queries(config))
    keys = Part.whole(config.kv_heads * config.head_dim, hidden)._replace(rows=shard.keys(config))
    mlp = Part.whole(config.mlp_size, hidden)._replace(rows=shard.mlp(config))
    qkv = {f"{at}.self_attn.q_proj": queries, f"{at}.self_attn.k_proj": keys, f"{at}.self_attn.v_proj": keys}
    gate_up = {f"{at}.mlp.gate_proj": mlp, f"{at}.mlp.up_proj": mlp}
    return {
        "qkv": Projection(qkv, config.qkv_bias, f"{at}.input_layernorm.weight"),
        "output": Projection({f"{at}.self_attn.o_proj": queries.transposed}, config.output_bias),
        "gate_up": Projection(gate_up, config.mlp_bias, f"{at}.post_attention_layernorm.weight", gated=True),
        "down": Projection({f"{at}.mlp.down_proj": mlp.transposed}, config.mlp_bias),
    }


def head_norms(config: ModelConfig, layer: int) -> dict[str, str]:
    return {name: f"model.layers.{layer}.self_attn.{name}.weight" for name in ("q_norm", "k_norm") if config.qk_norm}


def tensor_shapes(config: ModelConfig) -> Shapes:
    """Every tensor that a float checkpoint must hold. A tied one may hold HEAD as well."""
    shapes: Shapes = {EMBEDDING: (config.vocab_size, config.hidden_size), FINAL_NORM: (config.hidden_size,)}
    if not config.tied_embeddings:
        shapes[HEAD] = shapes[EMBEDDING]
    for layer in range(config.layers):
        shapes |= dict.fromkeys(head_norms(config, layer).values(), (config.head_dim,))
        for projection in projections(config, layer).values():
            if projection.norm:
                shapes[projection.norm] = (projection.inputs,)
            for module, rows in projection.modules.items():
                shapes[f"{module}.weight"] = (rows, projection.inputs)
                if projection.bias:
                    shapes[f"{module}.bias"] = (rows,)
    return shapes


def matrix_parts(config: ModelConfig, shard: Shard = WHOLE) -> dict[str, Part]:
    """Of every module that may be quantized."""
    every = (projection for layer in range(config.layers) for projection in projections(config, layer, shard).values())
    return {module: part for projection in every for module, part in projection.parts.items()}


def matrix_shapes(config: ModelConfig) -> dict[str, tuple[int, int]]:
    return {module: part.shape for module, part in matrix_parts(config).items()}


def read_layer(config: ModelConfig, source: Source, index: int, shard: Shard = WHOLE) -> Layer:
    def read(p: Projection) -> Any:
        return source.linear(p, _norm(config, source, p.norm, p.inputs) if p.norm else None)

    own = projections(config, index, shard)
    parts = {name: read(own[name]) for name in ("qkv", "output", "down")}
    if (order := parts["down"].order) is None:
        parts["gate_up"] = read(own["gate_up"])
    else:  # its inputs can be made in that order, at no cost. A shard's are then scattered through all the rows.
        gate_up = read(projections(config, index)["gate_up"])
        parts |= {"gate_up": gate_up.with_outputs(order), "down": replace(parts["down"], order=None)}
    parts |= {name: _norm(config, source, at, config.head_dim) for name, at in head_norms(config, index).items()}
    return shard.connect(Layer(**parts, window=config.windows[index]), config)


def read_ends(config: ModelConfig, source: Source) -> tuple[Tensor, Linear]:
    """The embedding, and the head with the final norm."""
    embedding, head = source.embedding_and_head()
    return embedding, Linear(head, norm=_norm(config, source, FINAL_NORM, config.hidden_size))


def assemble(
    config: ModelConfig, source: Source, shard: Shard, converter: Converter | None, arena: Arena | None
) -> Llama:
    """Build the model, converting each layer before the next is read."""
    embedding, head = read_ends(config, source)
    convert = converter(config, embedding, shard) if converter else lambda layer: layer
    hold = arena.hold if arena else lambda layer: layer
    layers = []
    with progress("Loading", config.layers) as advance:
        for index in range(config.layers):
            layers.append(hold(convert(read_layer(config, source, index, shard))))
            advance(1)
    return Llama(shard.config(config), embedding, layers, head)


def _norm(config: ModelConfig, source: Source, name: str, size: int) -> Norm:
    return Norm(source.gain(name, size), config.norm_eps)
