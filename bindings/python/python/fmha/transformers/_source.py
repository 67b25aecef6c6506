"""Reads a model's source, to find what it asks of its attention function.

The keywords of one call cannot tell: a model passes on all that it was given, and most of that is
meant for others. What matters is what it passes by name, and what its eager function reads.
"""

import ast
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

HONOURED = frozenset(
    {"query", "key", "value", "attention_mask", "dropout", "scaling", "softcap"}
    | {"s_aux", "sinks", "position_bias", "indices", "output_attentions"}
)
# These repeat what the mask says, or tune FlashAttention. Eager attention ignores them.
IGNORED = frozenset(
    {"is_causal", "sliding_window", "position_ids", "deterministic"}
    | {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
)
_LAYER_ATTRIBUTES = frozenset({"training", "num_key_value_groups", "head_dim"})
_POSITIONAL = 5  # The layer, query, key, value and mask.
_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_EAGER = "eager_attention_forward"


class Source(NamedTuple):
    """What one Python module does about attention."""

    has_layers: bool
    calls_registry: bool
    has_eager_function: bool
    unserved: tuple[str, ...]  # What its attention takes, and fmha does not.


@functools.cache
def read_source(module_name: str) -> Source | None:
    """None if there is none to read, as for a class that was typed at a prompt."""
    try:
        text = inspect.getsource(sys.modules[module_name])
    except (KeyError, OSError, TypeError):
        return None
    return Source(
        has_layers=re.search(r"^class \w*Attention\w*\(.*Module\)", text, re.MULTILINE) is not None,
        calls_registry=_REGISTRY in text,
        has_eager_function=_EAGER in text,
        unserved=_unserved(text) if _REGISTRY in text else (),
    )


def _unserved(text: str) -> tuple[str, ...]:
    nodes = list(ast.walk(ast.parse(text)))
    passed = set(_passed_by_name(nodes))
    read = {name for function in _eager_functions(nodes) for name in _read_by(function)}
    if passed & {"s_aux", "sinks"}:
        read.discard("module.sinks")
    return tuple(sorted((passed - HONOURED - IGNORED) | (read - HONOURED)))


def _passed_by_name(nodes: list[ast.AST]) -> Iterator[str]:
    functions = {
        ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
        for node in nodes
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and _is_look_up(node.value)
    }
    for node in nodes:
        if isinstance(node, ast.Call) and (
            _is_look_up(node.func)
            or (isinstance(node.func, ast.Name) and node.func.id in functions)
        ):
            yield from (keyword.arg for keyword in node.keywords if keyword.arg)


def _is_look_up(node: ast.AST | None) -> bool:
    """Whether it is `REGISTRY[...]` or `REGISTRY.method(...)`."""
    if isinstance(node, ast.Call):
        node = node.func
    return (
        isinstance(node, (ast.Attribute, ast.Subscript))
        and isinstance(node.value, ast.Name)
        and node.value.id == _REGISTRY
    )


def _eager_functions(nodes: list[ast.AST]) -> Iterator[ast.FunctionDef]:
    for node in nodes:
        if isinstance(node, ast.FunctionDef) and node.name.endswith(_EAGER):
            yield node


def _read_by(function: ast.FunctionDef) -> Iterator[str]:
    """The keywords, and the attributes of the layer, that an eager function uses."""
    parameters = [each.arg for each in (*function.args.args, *function.args.kwonlyargs)]
    keywords, rest = parameters[_POSITIONAL:], function.args.kwarg
    for node in ast.walk(function):
        if isinstance(node, ast.Name) and node.id in keywords:
            yield node.id
        elif isinstance(node, ast.Name) and rest is not None and node.id == rest.arg:
            yield f"**{rest.arg}"
        elif (
            isinstance(node, ast.Attribute)
            and isinstance(node.value, ast.Name)
            and node.value.id in parameters[:1]
            and node.attr not in _LAYER_ATTRIBUTES
        ):
            yield f"module.{node.attr}"
