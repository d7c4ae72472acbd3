"""The mask function that transformers calls once a forward pass for each kind of layer.

Models slice masks, join them and add them to scores of their own, and all of them can do so with eager attention's.
So the mask returned here is that one. It is only built if something other than fuselane's attention reads it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from fuselane.integrations.transformers_plans import Plan

# transformers describes a pattern as nested closures. All those from one factory share their code object.
_AND = masking_utils.and_masks().__code__
_BEHIND = masking_utils.sliding_window_overlay(1).__code__
_AROUND = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_PACKED = masking_utils.packed_sequence_mask_function(None).__code__
_remap = getattr(masking_utils, "remap_positions_for_packed_sequence", None)  # not in the oldest transformers supported
_REMAPPED = _remap(None, None).__code__ if _remap else None


class Mask(Tensor):
    """An additive mask [batch, 1, queries, keys] that has no storage until an operator reads it."""

    plan: Plan | None  # None once the values may have been changed
    sizes: tuple[int, ...]  # the shape, in a form that torch.compile can read
    _visible: Callable[[], Tensor]
    _built: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: Any, plan: Plan, visible: Callable[[], Tensor], sizes: tuple[int, ...], dtype: torch.dtype, device: Any
    ) -> "Mask":
        mask = Tensor._make_wrapper_subclass(cls, sizes, dtype=dtype, device=device)
        mask.plan, mask.sizes, mask._visible, mask._built = plan, sizes, visible, None
        return mask

    def built(self) -> Tensor:
        if self._built is None:
            self._built = _additive(self._visible().to(self.device), self.dtype).contiguous()
        return self._built

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Gradient checkpointing detaches a layer's arguments, and a device map moves them.
        if operator in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default):
            mask, device = args[0], kwargs.get("device", args[0].device)
            if mask.plan is not None and kwargs.get("dtype", mask.dtype) == mask.dtype:
                plan = tree_map_only(Tensor, lambda x: x.to(device), mask.plan)
                return Mask(plan, mask._visible, mask.sizes, mask.dtype, device)

        def read(mask: Mask) -> Tensor:
            if operator.is_view or operator._schema.is_mutable:
                mask.plan = None
            return mask.built()

        args, kwargs = tree_map_only(Mask, read, (args, kwargs))
        return operator(*args, **kwargs)


class _Pattern(NamedTuple):
    """A query sees keys from `left` before its position to `right` after it, if they have its id."""

    left: int | None = None
    right: int | None = None
    ids: Tensor | None = None  # [batch, length]


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **others: Any,
) -> Tensor | None:
    """The arguments are those of transformers' `eager_mask`."""
    unmasked = attention_mask is None and mask_function is masking_utils.bidirectional_mask_function
    if unmasked and allow_is_bidirectional_skip:
        return None
    visible = partial(
        masking_utils.sdpa_mask,
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        allow_is_causal_skip=False,
        device=device,
        **others,
    )
    if is_tracing(attention_mask):
        return _additive(visible(), dtype)

    sizes, plan, pattern = (batch_size, 1, q_length, kv_length), None, _recognize(mask_function)
    # A static cache's steps may be compiled, so their plans must be alike. transformers forbids skipping the mask in
    # those that decode. In the others, the offset is a tensor.
    if pattern and (allow_is_causal_skip or allow_is_bidirectional_skip or pattern.ids is not None):
        if isinstance(q_offset, Tensor) and not q_offset.any():
            q_offset = 0
            visible = partial(visible, q_offset=0)  # the cache is about to advance the tensor in place
        if isinstance(q_offset, int) and isinstance(kv_offset, int):
            plan = _plan(pattern, attention_mask, sizes, q_offset, kv_offset, device)
    if plan is None:
        general = visible()
        return Mask(Plan(mask=general), lambda: general, tuple(general.shape), dtype, device)
    return Mask(plan, visible, sizes, dtype, device)


def _plan(
    pattern: _Pattern, real: Tensor | None, sizes: tuple[int, ...], q_offset: int, kv_offset: int, device: Any
) -> Plan | None:
    """None if it takes a general mask."""
    (left, right, ids), (batch, _, queries, capacity) = pattern, sizes
    causal = right == 0
    # fuselane lines the last query up with the last key. Under a causal mask, any keys after that one can be cut off.
    keys = capacity if left is right is None else q_offset + queries - kv_offset
    if keys != capacity and not (causal and queries <= keys < capacity):
        return None
    if causal and left is not None and left >= keys - 1:
        left = None
    window = None if left is None and not right else (left, right)
    whole = real is None and queries == keys and q_offset == kv_offset == 0
    plan = Plan(causal, window, keys if keys < capacity else None, None, None, whole and causal and queries > 1)

    if ids is not None:
        if not whole or ids.shape != (batch, queries):
            return None
        numbers = ids.cpu().numpy()
        if (numbers[:, 1:] < numbers[:, :-1]).any():  # an id may come back later in its row
            return None
        return plan.packed(numbers[:, 1:] != numbers[:, :-1], device)
    if real is None:
        return plan
    if real.ndim != 2 or len(real) != batch or real.dtype is not torch.bool:
        return None
    if kv_offset or real.shape[1] != keys:
        real = masking_utils.prepare_padding_mask(real, keys, kv_offset)[:, kv_offset : kv_offset + keys]
    return plan.padded(real, queries)


def _recognize(function: Callable, packed: bool = False) -> _Pattern | None:
    """None unless every part of the function is known."""
    if function is masking_utils.causal_mask_function:
        return _Pattern(right=0)
    if function is masking_utils.bidirectional_mask_function:
        return _Pattern()
    if (code := getattr(function, "__code__", None)) is None:
        return None
    if code is _BEHIND or code is _AROUND:
        size = _captured(function, "sliding_window")
        if not isinstance(size, int) or size < 1:
            return None
        return _Pattern(size - 1) if code is _BEHIND else _Pattern(size, size)
    if code is _PACKED:
        return _Pattern(ids=_captured(function, "packed_sequence_mask"))
    if code is _REMAPPED and packed:  # positions rise by one within a sequence, so distances are as they were
        inner = _recognize(_captured(function, "mask_function"))
        return inner if inner and inner.ids is None else None
    if code is not _AND:
        return None
    functions = _captured(function, "mask_functions")
    packed = any(getattr(each, "__code__", None) is _PACKED for each in functions)
    parts = [part for each in functions if (part := _recognize(each, packed))]
    lefts = [part.left for part in parts if part.left is not None]
    rights = [part.right for part in parts if part.right is not None]
    ids = [part.ids for part in parts if part.ids is not None]
    if len(parts) < len(functions) or len(ids) > 1:
        return None
    return _Pattern(min(lefts, default=None), min(rights, default=None), *ids)


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)
