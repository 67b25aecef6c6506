"""The custom operators, and the short cut past the dispatcher that eager calls take."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from fmha import _launch
from fmha._checks import check_indices, check_tensor, refuse_gradients, rename_argument
from fmha._launch import Call, Write

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "SymInt?",
    list[int] | None: "SymInt[]?",
    float: "float",
    float | None: "float?",
    bool: "bool",
}
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
_ERRORS = (TypeError, ValueError, RuntimeError)


def attention(
    call: Call,
    names: Mapping[str, str],
    skip_counts: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Runs a call. `names` gives the user's name for each field that has another."""
    if skip_counts is not None:
        _check_skip_counts(skip_counts, call.q)
        call = call._replace(with_skip_counts=True)
    if not _is_traced(call.q):
        try:
            out, lse, counts = _launch.attention(call, out)
        except _ERRORS as error:
            rename_argument(error, names)
            raise
    elif out is None:
        out, lse, counts = torch.ops.fmha.attention(*call)
    else:
        lse, counts = torch.ops.fmha.attention_into(out, *call)
    if skip_counts is not None and counts is not None:
        skip_counts.add_(counts)  # Outside the operator, which then changes none of its arguments.
    return out, lse if call.with_lse else None


def append(write: Write, names: Mapping[str, str]) -> None:
    if _is_traced(write.k):
        torch.ops.fmha.append(*write)
        return
    try:
        _launch.append(write)
    except _ERRORS as error:
        rename_argument(error, names)
        raise


def merge(
    outs: list[Tensor], lses: list[Tensor], out: Tensor, lse: Tensor | None, by_head: bool
) -> None:
    for part in outs:
        refuse_gradients(outs=part)
    run = torch.ops.fmha.merge if _is_traced(out) else _launch.merge
    run(outs, lses, out, lse, by_head)


def _check_skip_counts(counts: Tensor, q: Tensor) -> None:
    check_tensor("q", q)
    check_indices("skip_counts", counts, q, "2")
    if counts.shape[0] != 2:
        raise ValueError(f"skip_counts has {counts.shape[0]} entries, but must have 2")


def _is_traced(tensor: Tensor) -> bool:
    """Whether anything may be watching operators. The dispatcher costs more than a launch does."""
    return (
        torch.compiler.is_compiling()
        or (type(tensor) is not Tensor and isinstance(tensor, Tensor))
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._get_tracing_state() is not None
    )


def _arguments(fields: type, written: Collection[str] = ()) -> str:
    """The fields of a named tuple, as the arguments of a schema."""
    kinds = {name: _SCHEMA_TYPES[kind] for name, kind in fields.__annotations__.items()}
    for name, alias in zip(written, "abcdefgh", strict=False):
        kinds[name] = kinds[name].replace("Tensor", f"Tensor({alias}!)")
    return ", ".join(f"{kind} {name}" for name, kind in kinds.items())


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    torch.library.define(f"fmha::{name}", schema, tags=_TAGS)
    torch.library.impl(f"fmha::{name}", "default", real)
    torch.library.register_fake(f"fmha::{name}", fake)


def _tensors(out: Tensor, *optional: Tensor | None) -> tuple[Tensor, ...]:
    """An operator returns an empty tensor for an output that was not asked for."""
    return out, *(out.new_empty(0, dtype=torch.float32) if x is None else x for x in optional)


_define(
    "attention",
    f"({_arguments(Call)}) -> (Tensor, Tensor, Tensor)",
    lambda *fields: _tensors(*_launch.attention(Call(*fields))),
    lambda *fields: _tensors(*_launch.outputs(Call(*fields))),
)
_define(
    "attention_into",
    f"(Tensor(a!) out, {_arguments(Call)}) -> (Tensor, Tensor)",
    lambda out, *fields: _tensors(*_launch.attention(Call(*fields), out))[1:],
    lambda out, *fields: _tensors(*_launch.outputs(Call(*fields), out))[1:],
)
_define(
    "append",
    f"({_arguments(Write, _launch.WRITTEN)}) -> ()",
    lambda *fields: _launch.append(Write(*fields)),
    lambda *fields: _launch.refuse_written_gradients(Write(*fields)),
)
_define(
    "merge",
    "(Tensor[] outs, Tensor[] lses, Tensor(a!) out, Tensor(b!)? lse, bool by_head) -> ()",
    _launch.merge,
    lambda *_: None,
)
