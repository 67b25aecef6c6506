"""Importing this module adds `attn_implementation="fmha"` to Hugging Face transformers.

What a model computes under `"eager"` is the definition of what it must compute under `"fmha"`.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from fmha.transformers import _attention, _batching, _loading, _mask

__all__: list[str] = []

AttentionInterface.register(_loading.NAME, _attention.attention)
AttentionMaskInterface.register(_loading.NAME, _mask.make_mask)
AttentionInterface.register(_batching.NAME, _attention.attention)
_loading.check_models_as_they_load()
_batching.keep_fmha_in_continuous_batching()
