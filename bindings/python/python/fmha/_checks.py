"""The refusals that are made in Python. The native module makes the rest."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be a tensor")


def check_axes(name: str, tensor: Tensor, *axes: str) -> None:
    check_tensor(name, tensor)
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} has {tensor.ndim} axes, but must be [{', '.join(axes)}]")


def check_indices(name: str, tensor: Tensor, q: Tensor, *axes: str) -> None:
    """Checks an index tensor that PyTorch's own operators, with vaguer errors, will read."""
    check_axes(name, tensor, *axes)
    if tensor.dtype != torch.int32:
        raise TypeError(f"{name} has type {tensor.dtype}, but must have int32")
    if tensor.device != q.device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {q.device}")
    if axes[0] == "batch" and tensor.shape[0] != q.shape[0]:
        raise ValueError(
            f"{name} has {tensor.shape[0]} on its batch axis, but must have {q.shape[0]}"
        )


def refuse_gradients(**tensors: Tensor | None) -> None:
    if not torch.is_grad_enabled():
        return
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            raise RuntimeError(
                f"{name} requires grad, but fmha has no backward pass: "
                "call it under torch.no_grad() or torch.inference_mode()"
            )


def unsupported(name: str, advice: str) -> NotImplementedError:
    return NotImplementedError(f"{name} is not supported: {advice}")


def rename_argument(error: Exception, names: Mapping[str, str]) -> None:
    """Rewrites an error that starts with an inner name, to name the argument that the user gave."""
    pattern = r"^(failed to extract field \w+\.)?([a-z_]+?)(_strides)?\b"
    match = re.match(pattern, str(error))
    if match is None:
        return
    is_mistyped, field, strides = match.groups()
    name = names.get(field, field)
    if is_mistyped:
        error.args = (f"{name} has the wrong type: {error.__cause__}",)
    else:
        subject = f"the stride of {name}" if strides else name
        error.args = (subject + str(error)[match.end() :],)
