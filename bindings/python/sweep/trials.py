"""The ways in which a model is called. Each gives the outputs that padding does not excuse."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sweep.inputs import TOKENS, inputs, tokens

PADDING, STEPS = 5, 3
Trial = Callable[[Any], Tensor]


def whole(model: Any) -> Tensor:
    return _output(model(**inputs(model)))


def future(model: Any) -> Tensor:
    """The outputs before the last token, once that is changed."""
    given = inputs(model)
    name = "decoder_input_ids" if "decoder_input_ids" in given else "input_ids"
    given[name][:, -1] += 1
    return _output(model(**given))[:, :-1]


def right_padded(model: Any) -> Tensor:
    return _padded(model, slice(-PADDING, None))


def left_padded(model: Any) -> Tensor:
    return _padded(model, slice(PADDING))


def packed(model: Any) -> Tensor:
    positions = (torch.arange(TOKENS, device=model.device) % 9).expand(2, -1)
    return _output(model(tokens(model), position_ids=positions, use_cache=False))


def last_logits(model: Any) -> Tensor:
    _require(model, "logits_to_keep")
    return _output(model(**inputs(model), logits_to_keep=3))


def continued(model: Any) -> Tensor:
    """Several queries, after others that are in a cache."""
    _require(model, "use_cache")
    text = tokens(model)
    first = model(text[:, :4], use_cache=True)
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = first["cache" if "cache" in first else "past_key_values"]
    return _output(model(text[:, 4:7], use_cache=True, **{name: cache}))


def generated(model: Any) -> Tensor:
    return _generated(model, padding=0)


def generated_padded(model: Any) -> Tensor:
    return _generated(model, padding=PADDING)


def generated_static(model: Any) -> Tensor:
    return _generated(model, padding=0, cache_implementation="static")


def in_bf16(model: Any) -> Tensor:
    return whole(copy.deepcopy(model).bfloat16())


def under_autocast(model: Any) -> Tensor:
    with torch.autocast(model.device.type, torch.bfloat16):
        return whole(model)


EXACT: tuple[Trial, ...] = (
    *(whole, future, right_padded, left_padded, packed, last_logits, continued),
    *(generated, generated_padded, generated_static),
)
# These compute what `whole` does.
ROUNDED: tuple[Trial, ...] = (in_bf16, under_autocast)


def _padded(model: Any, padding: slice) -> Tensor:
    given = inputs(model)
    kept = torch.ones_like(given["input_ids"])
    kept[1, padding] = 0
    if hasattr(model, "get_text_features"):  # It pools at this token, or else perhaps at padding.
        given["input_ids"][:, TOKENS // 2] = model.config.text_config.eos_token_id or 2
    if hasattr(model.config, "canvas_length"):  # Its decoder reads the prompt under another mask.
        canvas = torch.ones_like(given["decoder_input_ids"])
        given["decoder_attention_mask"] = torch.cat([kept, canvas], dim=1)
    out = _output(model(**given, attention_mask=kept))
    if out.shape[:2] == (len(kept), kept.shape[1] + 1):  # It adds a token, at one end or the other.
        one = torch.ones_like(kept[:, :1])
        kept = torch.cat([kept, one], dim=1) & torch.cat([one, kept], dim=1)
    return out[kept.bool()] if out.shape[:2] == kept.shape else out


def _generated(model: Any, padding: int, **options: Any) -> Tensor:
    given, text = inputs(model), tokens(model)
    if given.pop("decoder_input_ids", None) is not None:
        options["decoder_start_token_id"] = 2
    if "input_ids" in given:
        given["attention_mask"] = torch.ones_like(text)
        given["attention_mask"][1, :padding] = 0
    result = model.generate(
        **given,
        max_new_tokens=STEPS,
        do_sample=False,
        num_beams=1,
        # The tokens are forced, so that two models cannot part ways.
        prefix_allowed_tokens_fn=lambda row, so_far: [10 + row + len(so_far)],
        output_logits=True,
        return_dict_in_generate=True,
        disable_compile=True,
        **options,
    )
    return torch.stack(result.logits).float()


def _require(model: Any, parameter: str) -> None:
    if parameter not in inspect.signature(model.forward).parameters:
        raise TypeError(f"it takes no {parameter}")


def _output(result: Any) -> Tensor:
    if isinstance(result, Tensor):
        return result.float()
    if hasattr(result, "logits_per_image"):  # Those are too few numbers to judge a rounding by.
        return torch.cat([result.text_embeds.flatten(), result.image_embeds.flatten()]).float()
    return _output(result[0])
