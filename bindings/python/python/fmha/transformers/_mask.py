"""The masks that a model gets: eager attention's, but not written out until the model reads one.

SDPA's masks would be as cheap, but are bools, or None for "causal". A model that adds its mask to
scores, slices it, or has a wrong `is_causal` on a layer then silently computes something else.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import causal_mask_function, prepare_padding_mask, sdpa_mask
from transformers.utils import is_tracing

from fmha.transformers._rules import edges

# How far a query sees to its left and right, where -1 is no bound, and the unused keys at the end.
# The last query stands at the key before those.
Window = tuple[int, int, int]

# What may be asked without writing the mask out. torch.compile asks most of it of an input.
_QUESTIONS = (
    *("shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad", "_base", "_is_view"),
    *("size", "dim", "numel", "stride", "storage_offset", "untyped_storage"),
    *(name for name in dir(Tensor) if name.startswith("is_") and name != "is_nonzero"),
)
_METADATA = tuple(
    each if callable(each := getattr(Tensor, name)) else each.__get__ for name in _QUESTIONS
)


class LazyMask(Tensor):
    """To every operator, an additive mask of [batch, 1, queries, keys]."""

    # A key is seen if both of these keep it. The bools may have one row for all queries.
    window: Window | None
    visible: Tensor | None
    # Once this exists it is the mask, since the model may have changed it in place.
    written: Tensor | None

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        # `generate` and the hooks of `device_map` call these on every mask.
        if func is Tensor.contiguous and args[0].written is None:
            return args[0]
        if func is Tensor.to and _only_moves(args):
            return _moved(args[0], args[1], kwargs)
        args, kwargs = tree_map_only(LazyMask, _write, (args, kwargs))
        return func(*args, **kwargs)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any] = causal_mask_function,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    allow_is_causal_skip: bool = True,
    **kwargs: Any,
) -> Tensor | None:
    """Takes the arguments of transformers' `eager_mask`, and is None only where that is."""
    shape = (batch_size, 1, q_length, kv_length)
    # One query's row is small, and as a bias needs no launch to pack it.
    if q_length > 1 and (parts := _in_parts(mask_function, q_length, kv_length, kwargs)):
        return _lazy(*parts, shape, dtype, device)
    may_be_causal = (
        allow_is_causal_skip
        and not kwargs.get("allow_is_bidirectional_skip")
        and (mask_function is causal_mask_function or kwargs.get("local_size") is not None)
    )
    visible: Tensor | None = sdpa_mask(
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        mask_function=mask_function,
        device=device,
        allow_is_causal_skip=may_be_causal,
        **kwargs,
    )
    if visible is None:
        # Several queries are then the first keys, perhaps of a static cache with room for more.
        window = (-1, 0, max(kv_length - q_length, 0)) if q_length > 1 else None
        return _lazy(window, None, shape, dtype, device) if may_be_causal else None
    if q_length == 1:
        return _additive(visible, dtype)
    return _lazy(None, visible, visible.shape, dtype, device)


def _in_parts(
    function: Callable[..., Any], q_length: int, kv_length: int, kwargs: dict[str, Any]
) -> tuple[Window | None, Tensor | None] | None:
    """The mask as a window and one row of padding for each sequence, if it is no more than that."""
    reach, first_query, first_key = (
        edges(function),
        kwargs.get("q_offset", 0),
        kwargs.get("kv_offset", 0),
    )
    if reach is None or any(
        isinstance(x, Tensor) and is_tracing(x) for x in (first_query, first_key)
    ):
        return None
    first_query, first_key = (
        int(x) if isinstance(x, Tensor) else x for x in (first_query, first_key)
    )
    spare = kv_length - (first_query - first_key + q_length)
    window = None if reach == (-1, -1) else (*reach, spare)
    # Keys after the last query may be cut off only if no query sees them.
    if window is not None and not (spare == 0 or (0 < spare < kv_length and reach[1] == 0)):
        return None
    kept = prepare_padding_mask(kwargs.get("attention_mask"), kv_length, first_key)
    if kept is not None:
        kept = kept[:, None, None, first_key : first_key + kv_length].bool()
        used = kv_length if window is None else kv_length - spare
        if not is_tracing(kept) and kept[..., :used].all():
            kept = None
    # Where eager attention may get no mask at all, transformers decides.
    size = kwargs.get("local_size")
    if (
        kwargs.get("allow_is_bidirectional_skip")
        and kept is None
        and (size is None or kv_length < size)
    ):
        return None
    return window, kept


def _lazy(
    window: Window | None,
    visible: Tensor | None,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device | str,
) -> Tensor:
    # NaN, so that whatever reads the memory behind PyTorch's back fails loudly.
    placeholder = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)
    if type(placeholder) is not Tensor:  # A fake one, as in torch.export, can have no subclass.
        return _additive(_bools(window, visible, placeholder), dtype)
    mask = placeholder.as_subclass(LazyMask)
    mask.window, mask.visible, mask.written = window, visible, None
    return mask


def _only_moves(args: tuple[Any, ...]) -> bool:
    return len(args) == 2 and isinstance(args[1], (torch.device, str, int))


def _moved(mask: LazyMask, device: torch.device | str, options: dict[str, Any]) -> Tensor:
    if mask.written is not None or any(name != "non_blocking" for name in options):
        return _write(mask).to(device, **options)
    if torch.device(device) == mask.device:
        return mask
    visible = None if mask.visible is None else mask.visible.to(device, **options)
    return _lazy(mask.window, visible, mask.shape, mask.dtype, device)


def _write(mask: LazyMask) -> Tensor:
    if mask.written is None:
        mask.written = _additive(_bools(mask.window, mask.visible, mask), mask.dtype)
    return mask.written


def _bools(window: Window | None, visible: Tensor | None, like: Tensor) -> Tensor:
    seen = torch.ones(like.shape, dtype=torch.bool, device=like.device)
    if window is not None:
        left, right, spare = window
        diagonal = like.shape[3] - spare - like.shape[2]
        seen = seen if left < 0 else seen.triu(diagonal - left)
        seen = seen if right < 0 else seen.tril(diagonal + right)
    return seen if visible is None else seen & visible


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)
