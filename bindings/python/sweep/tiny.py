"""Builds a tiny random model of any type."""

import importlib
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from sweep.shrink import Recipe, tiny_config

_MOST_PARAMETERS = 30_000_000


def build(model_type: str, implementation: str, recipe: Recipe = Recipe.SMALLEST) -> Any:
    """Each implementation gets the same weights, in f32."""
    torch.manual_seed(0)
    model = _construct(model_type, implementation, recipe)
    # The default weights make attention nearly uniform, or gate it off, which would hide faults.
    for parameter in model.requires_grad_(False).parameters():
        if parameter.is_floating_point() and parameter.numel():
            noise = torch.randn_like(parameter)
            if parameter.ndim > 1:
                inputs = parameter[0].numel() if parameter.ndim > 3 else parameter.shape[-1]
                parameter.copy_(noise * max(inputs, 16) ** -0.5)
            else:
                parameter.add_(noise * 0.2)
    return model.eval()


def check_size(model_type: str, recipe: Recipe) -> None:
    """Raises if shrinking missed a setting, before that takes any memory."""
    with torch.device("meta"):
        model = _construct(model_type, "eager", recipe)
    count = sum(each.numel() for each in (*model.parameters(), *model.buffers()))
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")


def _construct(model_type: str, implementation: str, recipe: Recipe) -> Any:
    config = tiny_config(model_type, recipe)
    return _model_class(config)._from_config(
        config,
        attn_implementation=implementation,
        experts_implementation="eager",
        dtype=torch.float32,
    )


def _model_class(config: Any) -> Any:
    """The class that generates, or else the bare model, or else the model of a tower."""
    kind = type(config)
    heads = ["IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"]
    if kind not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING:
        heads.append("CAUSAL_LM")
    for name in (*(f"MODEL_FOR_{head}_MAPPING" for head in heads), "MODEL_MAPPING"):
        mapping = getattr(modeling_auto, name)
        if kind in mapping:
            found = mapping[kind]
            return found[0] if isinstance(found, tuple) else found
    source = importlib.import_module(kind.__module__.replace(".configuration_", ".modeling_"))
    for each in vars(source).values():
        is_model = isinstance(each, type) and issubclass(each, transformers.PreTrainedModel)
        if is_model and each.config_class is kind and "forward" in vars(each):
            return each
    raise LookupError("no model class has this config")
