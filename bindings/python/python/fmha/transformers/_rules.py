"""Recognises the mask functions of transformers that are a window, and so need no mask."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils as masks

MaskFunction = Callable[..., Any]

_AND = masks.and_masks().__code__
_LEFT_EDGE = masks.sliding_window_overlay(1).__code__
_BOTH_EDGES = masks.sliding_window_bidirectional_overlay(1).__code__


def edges(function: MaskFunction) -> tuple[int, int] | None:
    """How far it lets a query see to its left and right, where -1 is no bound. None if unknown."""
    if function is masks.causal_mask_function:
        return -1, 0
    if function is masks.bidirectional_mask_function:
        return -1, -1
    # The compiler cannot look into a closure.
    if torch.compiler.is_compiling() or getattr(function, "__code__", None) is not _AND:
        return None
    match _held_by(function):
        case (overlay, masks.causal_mask_function) if _size(overlay, _LEFT_EDGE) > 0:
            return _size(overlay, _LEFT_EDGE) - 1, 0
        case (overlay, masks.bidirectional_mask_function) if _size(overlay, _BOTH_EDGES) > 0:
            return _size(overlay, _BOTH_EDGES), _size(overlay, _BOTH_EDGES)
    return None


def _size(overlay: MaskFunction, code: object) -> int:
    """That of the window of an overlay that runs this `code`, and otherwise 0."""
    size = _held_by(overlay) if getattr(overlay, "__code__", None) is code else None
    return size if isinstance(size, int) else 0


def _held_by(function: Any) -> Any:
    """The one variable of a closure."""
    cells = list(function.__closure__ or ())
    return cells[0].cell_contents if len(cells) == 1 else None
