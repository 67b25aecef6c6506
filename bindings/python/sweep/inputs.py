"""Makes up the inputs of a model, going by the names of its parameters."""

import inspect
from typing import Any

import torch
from torch import Tensor

from sweep.shrink import VOCABULARY

TOKENS = 14


def tokens(model: Any) -> Tensor:
    # Special tokens are at either end of the vocabulary.
    generator = torch.Generator().manual_seed(0)
    return torch.randint(4, VOCABULARY // 4, (2, TOKENS), generator=generator).to(model.device)


def inputs(model: Any) -> dict[str, Any]:
    """A model that generates from text gets no image or sound, unless it demands one."""
    parameters = inspect.signature(model.forward).parameters
    made = {name: tokens(model) for name in ("input_ids", "qformer_input_ids")}
    made["decoder_input_ids"] = tokens(model)[:, :11].flip(0)
    reads_text = model.main_input_name == "input_ids" and "input_ids" in parameters
    if "grid_thw" in parameters:
        made |= _patches(model)
    elif model.main_input_name == "input_features":
        made["input_features"] = _spectrogram(model)
    elif not (reads_text and (model.can_generate() or hasattr(model.config, "image_token_id"))):
        made |= {"input_values": _noise(model, 2, 2000), "pixel_values": _images(model)}
    return {name: each for name, each in made.items() if name in parameters}


def _images(model: Any) -> Tensor:
    vision = getattr(model.config, "vision_config", model.config)
    side = getattr(vision, "image_size", None) or 64
    sides = (side, side) if isinstance(side, int) else side
    frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
    return _noise(model, 2, *frames, getattr(vision, "num_channels", 3), *sides)


def _patches(model: Any) -> dict[str, Tensor]:
    """Two images, of 16 patches and 8, in one sequence."""
    config = model.config
    patches = _noise(
        model, 24, 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
    )
    grid = torch.tensor([[1, 4, 4], [1, 2, 4]], device=model.device)
    return {"hidden_states": patches, "pixel_values": patches, "grid_thw": grid}


def _spectrogram(model: Any) -> Tensor:
    config = getattr(model.config, "encoder_config", model.config)
    if hasattr(config, "input_feat_per_channel"):
        return _noise(model, 2, 64, config.input_feat_per_channel)
    if hasattr(config, "max_source_positions"):
        return _noise(model, 2, config.num_mel_bins, 2 * config.max_source_positions)
    return _noise(model, 2, 64, config.num_mel_bins)


def _noise(model: Any, *shape: int) -> Tensor:
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return noise.to(model.device, model.dtype)
