"""Attention as a module, which a quantizer can find, measure and swap."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from fuselane.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from fuselane.flash_attn.checks import check_indices, check_range, readable
from fuselane.ops import options, sdpa, validation
from fuselane.ops.forms import Form
from fuselane.ops.operators import run

__all__ = ["ModuleFusedSDPA"]


class ModuleFusedSDPA(torch.nn.Module):
    """The weightless attention module of models written for Gaudi, on any device. Quantizers know it by this name.

    Args:
        fusedSDPA: Habana's autograd function, for `hpu` tensors. The default is the installed one.
        scale: For calls that give none.
        attention_dropout: In training, for calls that give no `dropout_p`.
        enable_recompute: For calls that give no `recompute_mode`.
        flash_attention_fp8: Refuse to run until `fuselane.quantize` measures or converts this module.
    """

    def __init__(
        self,
        fusedSDPA: Any = None,
        scale: float | None = None,
        attention_dropout: float = 0.0,
        enable_recompute: bool | None = None,
        flash_attention_fp8: bool = False,
    ):
        super().__init__()
        if fusedSDPA is None and find_spec("habana_frameworks") is not None:
            fusedSDPA = import_module("habana_frameworks.torch.hpex.kernels").FusedSDPA
        if fusedSDPA is not None and not hasattr(fusedSDPA, "apply"):
            raise ArgumentTypeError(f"fusedSDPA is {fusedSDPA!r:.80}; use Habana's FusedSDPA, or None")
        self._hpu_kernel_fsdpa = fusedSDPA  # Habana's quantizer reads this attribute
        self.scale, self.enable_recompute = scale, enable_recompute
        self.attention_dropout = options.probability("attention_dropout", attention_dropout)
        self.flash_attention_fp8 = options.flag("flash_attention_fp8", flash_attention_fp8)
        self.form: Form | None = None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float | None = None,
        is_causal: bool = False,
        scale: float | None = None,
        softmax_mode: str = "None",
        recompute_mode: bool | None = None,
        valid_sequence_lengths: Tensor | None = None,
        padding_side: str = "left",
    ) -> Tensor:
        """`fuselane.scaled_dot_product_attention`, with grouped heads allowed, and Gaudi's further arguments.

        Args:
            query: [batch, heads, queries, dim].
            key, value: [batch, kv_heads, keys, dim].
            softmax_mode: "None", "fast" or "fp32". Off Gaudi, each gives a softmax in fp32.
            recompute_mode: Whether the backward pass may recompute the probabilities. Off Gaudi, it always does.
            valid_sequence_lengths: [batch]: the real tokens of each row, for causal self-attention with no mask.
                The other rows give zeros.
            padding_side: "left" or "right": where those other rows are.
        """
        scale = self.scale if scale is None else scale
        dropout_p = self.attention_dropout * self.training if dropout_p is None else dropout_p
        recompute_mode = self.enable_recompute if recompute_mode is None else recompute_mode
        _choice("softmax_mode", softmax_mode, "None", "fast", "fp32")
        if recompute_mode is not None:
            options.flag("recompute_mode", recompute_mode)
        # Gaudi's models pass "None" when there are no lengths.
        side = _choice("padding_side", padding_side, "left", "right", *["None"] * (valid_sequence_lengths is None))
        is_causal = options.flag("is_causal", is_causal)
        if valid_sequence_lengths is not None and (attn_mask is not None or not is_causal):
            raise ArgumentError("valid_sequence_lengths needs is_causal=True and no attn_mask; or put them in the mask")

        common = query, key, value, attn_mask, dropout_p, is_causal, scale
        if isinstance(query, Tensor) and query.device.type == "hpu":
            return self._on_gaudi(*common, softmax_mode, recompute_mode, valid_sequence_lengths, padding_side)
        if self.form is None and self.flash_attention_fp8:
            raise ArgumentError(
                "flash_attention_fp8 is True, but this module has no scales; "
                "calibrate under fuselane.quantize.measure, then call fuselane.quantize.convert"
            )
        if valid_sequence_lengths is not None:
            return self._padded(query, key, value, dropout_p, scale, valid_sequence_lengths, side == "left")
        if self.form is None:
            return sdpa.scaled_dot_product_attention(*common, True)
        return sdpa.through(self.form, *common, True)

    def extra_repr(self) -> str:
        return "" if self.form is None else type(self.form).__name__

    def _on_gaudi(self, *arguments: Any) -> Tensor:
        if self._hpu_kernel_fsdpa is None:
            raise UnsupportedError("query is on an hpu, which needs Habana's FusedSDPA; install habana_frameworks")
        if self.form is not None:
            raise UnsupportedError("on an hpu, measure and convert with Intel Neural Compressor, not fuselane.quantize")
        return self._hpu_kernel_fsdpa.apply(*arguments)

    def _padded(
        self, query: Tensor, key: Tensor, value: Tensor, dropout: float, scale: Any, lengths: Tensor, left: bool
    ) -> Tensor:
        """Each row becomes two sequences of a ragged batch: its tokens, and its padding, which is zeroed."""
        tensors, axes = {"query": query, "key": key, "value": value}, ("batch", "heads", "length", "dim")
        (batch, _, length, _), *others = shapes = [validation.shape_of(name, x, axes) for name, x in tensors.items()]
        if any(shape[0] != batch or shape[2] != length for shape in others):
            raise ArgumentError(
                f"query, key and value have shapes {', '.join(str(list(shape)) for shape in shapes)}; "
                "with valid_sequence_lengths they need one batch and one length"
            )
        options.check_device("key", key, query)
        options.check_device("value", value, query)
        check_indices("valid_sequence_lengths", lengths, query.device, batch=batch)
        if readable(lengths):
            check_range("valid_sequence_lengths", lengths, length, f"{length} keys")
        cuts = (length - lengths if left else lengths).clamp(0, length)
        before = torch.arange(length, device=cuts.device) < cuts[:, None]
        padding = (before if left else ~before)[:, :, None, None]
        q, k, v = (x.transpose(1, 2).masked_fill(padding, 0).flatten(0, 1) for x in tensors.values())

        starts = torch.arange(batch + 1, device=cuts.device) * length
        offsets = torch.cat([torch.stack([starts[:-1], starts[:-1] + cuts], 1).flatten(), starts[-1:]])
        chosen = sdpa.options_of(True, scale, None, None, options.probability("dropout_p", dropout))
        out, _ = (self.form or run)(validation.ragged(q, k, v, offsets, None, chosen))
        return out[0].unflatten(0, (batch, length)).transpose(1, 2)


def _choice(name: str, value: object, *choices: str) -> str:
    """In lower case, since Gaudi takes any."""
    if not isinstance(value, str) or value.lower() not in [choice.lower() for choice in choices]:
        raise ArgumentError(f"{name} is {value!r:.80}; use one of {', '.join(map(repr, choices))}")
    return value.lower()
