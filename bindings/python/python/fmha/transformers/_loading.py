"""Decides, as a model is built or switched, whether fmha can serve it."""

import functools
import sys
import warnings
from typing import Any

from transformers import PreTrainedModel

from fmha.transformers._source import read_source

NAME = "fmha"


def check_models_as_they_load() -> None:
    # transformers checks its own implementations here, and has no hook for a registered one.
    original = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(original)
    def checked(model: Any, *args: Any, **kwargs: Any) -> str:
        name: str = original(model, *args, **kwargs)
        return _implementation_for(type(model)) if name == NAME else name

    PreTrainedModel.get_correct_attn_implementation = checked


def _implementation_for(model_class: type) -> str:
    lineage = (each for each in model_class.__mro__ if PreTrainedModel in each.__mro__[1:])
    sources = {
        each.__module__: source for each in lineage if (source := read_source(each.__module__))
    }
    for source in sources.values():
        if source.unserved:
            raise ValueError(
                f'{model_class.__name__} does not support attn_implementation="{NAME}": its '
                f"attention takes {', '.join(source.unserved)}. Use another attn_implementation."
            )
    has_layers = any(source.has_layers for source in sources.values())
    if has_layers and not any(source.calls_registry for source in sources.values()):
        # Not an error, since it may be one tower of a model whose others fmha serves.
        warnings.warn(
            f"{model_class.__name__} does not call an attention function, so it cannot use {NAME}, "
            'and runs with attn_implementation="eager".',
            stacklevel=2,
        )
        return "eager"
    for module_name in sources:
        _complete_tables(module_name)
    return NAME


def _complete_tables(module_name: str) -> None:
    """Some layers are picked from a table of implementations, and would raise a KeyError."""
    for name, table in vars(sys.modules[module_name]).items():
        if name.endswith("ATTENTION_CLASSES") and "eager" in table:
            table.setdefault(NAME, table["eager"])
