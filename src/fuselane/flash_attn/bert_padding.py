"""Between a padded batch and its tokens packed end to end. Everything here is differentiable."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselane.flash_attn.checks import check_shape


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, but for the values at their indices."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_copy_(0, indices.long(), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The tokens of hidden_states [batch, length, ...] where either mask [batch, length] is nonzero.

    Returns:
        The tokens, their indices in the flattened batch, `cu_seqlens`, the longest length, and each sequence's
        count under `attention_mask` alone.
    """
    _check_mask("attention_mask", attention_mask, hidden_states)
    kept = attention_mask.bool()
    lengths = used = kept.sum(1, dtype=torch.int32)
    if unused_mask is not None:
        _check_mask("unused_mask", unused_mask, hidden_states)
        kept = kept | unused_mask.bool()
        lengths = kept.sum(1, dtype=torch.int32)
    return *_pack(hidden_states, kept, lengths), used


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four results of `unpad_input`, where a row holds several sequences and then its padding.

    Each row of attention_mask_in_length [batch, length] lists the lengths of its sequences, and then zeros.
    """
    _check_mask("attention_mask_in_length", lengths := attention_mask_in_length, hidden_states)
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _pack(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`, with zeros as the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def _check_mask(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    check_shape(name, mask, batch=hidden_states.shape[0], length=hidden_states.shape[1])


def _pack(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices, lengths = kept.flatten().nonzero()[:, 0], F.pad(lengths, (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())
