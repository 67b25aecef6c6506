"""Shrinks the default config of any model type, going by the names of its settings."""

import copy
import enum
import re
from typing import Any

import transformers

VOCABULARY = 128
_MOST_LAYERS = 4
_DEPTH = r"(?!.*(shared|nextn|mtp|dense))((\w+_)?(n|num)_(\w+_)?layers?|(en|de)coder_layers|depth)"
# In these two, the first pattern that matches a whole-number setting gives its greatest value.
_COUNTS = {
    r"\w*vocab_size\w*": VOCABULARY,
    r"\w*(kv_shared|nextn_predict|mtp)\w*layers": 0,
    r"first_k_dense_replace|num_dense_layers|n_group|topk_group|num_expert_group": 1,
    r"\w*experts_per_tok\w*|moe_top_?k|moe_k|top_k_experts": 2,
    r"\w*(n|num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"\w*(intermediate|ffn|ff|mlp|inner)(_hidden)?(_size|_dim)\w*|d_ff|dff|d_inner|n_inner": 64,
    r"\w*d_state|\w*state_size|(mamba_)?chunk_size": 16,
    # Less than a prompt, so that these hide something.
    r"sliding_window(_size)?|attention_(chunk|window)_size|local_attention|index_topk": 8,
    r"index_kpool": 2,
    r"max_source_positions": 32,
}
_HIDDEN = r"\w*(hidden_size|embed_dim|hidden_dim)\w*|(word_)?embedding_(size|dim)|emb_dim|d_model"
_HEADS = r"(\w+_)?(n|num)_(\w+_)?heads?|\w*attention_heads"
_WIDTHS = {
    r"(mamba_)?n_groups|o_groups": 1,
    r"(mamba|ssm)_(n|num)_heads": 8,
    r"\w*(key_value|kv)_heads|n_head_kv": 2,
    _HEADS: 4,
    _HIDDEN + r"|n_embd|dim|word_embed_proj_dim|projection_(dim|size)|lru_width": 64,
    r"rotary_dim": 8,
    r"(global|index|qk)_head_dim|\w*lora_rank": 32,
    r"\w*head_dim|\w*d_head|d_kv|kv_channels": 16,
    r"mamba_d_ssm": 128,
}

_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_SHARED_KV = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "per_layer_config": {1: {"head_dim": 32}, 3: {"head_dim": 32}},
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_WHOLE_MROPE = {"rope_parameters": _MROPE | {"partial_rotary_factor": 1.0}}
# What the rules get wrong, what a default config lacks, and features that it leaves off.
_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE}, "logit_scale": 1.0},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": _EXPERTS | {"mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v2": _EXPERTS,
    "diffusion_gemma": {"canvas_length": 11},  # As long as the decoder's input.
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    "dots1": _EXPERTS,
    "dots3_note_text": {"head_dim": 32, "per_layer_config": {}},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 0},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma4_text": _SHARED_KV,
    "gemma4_unified_text": _SHARED_KV,
    "glm4v_moe_text": _WHOLE_MROPE | {"partial_rotary_factor": 1.0},
    "glm4v_text": _WHOLE_MROPE,
    "glm_image_text": _WHOLE_MROPE,
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_layers_per_stack": None, "H_cycles": 1, "L_cycles": 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "hunyuan_vl_text": {"head_dim": 16, "rope_parameters": _MROPE},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention"],
        "num_hidden_layers": 2,
        "index_layers": [1],
        "kv_source_layers": [0, 1],
        "index_compression": 2,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "mimi": {"upsample_groups": 64, "num_filters": 4, "codebook_size": 64, "num_quantizers": 4},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2, "head_dim": 16},
    "pegasus_x": {"block_size": 8, "num_global_tokens": 4},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "step3p5": {"sliding_window": 8},
    "xmod": {"default_language": "en_XX"},
}


class Recipe(enum.Enum):
    """Each leaves more alone than the first, for configs whose settings depend on each other."""

    SMALLEST = enum.auto()
    WIDE_HEADS = enum.auto()
    DEEP = enum.auto()
    WIDE = enum.auto()


def tiny_config(model_type: str, recipe: Recipe) -> Any:
    default = transformers.CONFIG_MAPPING[model_type]()
    return type(default).from_dict(_shrunk(default, recipe))


def _shrunk(config: Any, recipe: Recipe) -> dict[str, Any]:
    default: dict[str, Any] = config.to_dict()
    depths = {name: each for name, each in default.items() if _is_depth(name, each, recipe)}
    kept = {depth: _kept_layers(default, depth) for depth in depths.values()}
    settings = _sized(default, recipe) | {name: len(kept[each]) for name, each in depths.items()}
    for name, each in default.items():
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            settings[name] = _shrunk(part, recipe)
        elif isinstance(each, (list, tuple)) and len(each) in kept and len(each) > 2:
            settings[name] = [each[layer] for layer in kept[len(each)]]
        elif name in ("out_features", "out_indices") and "num_hidden_layers" in depths:
            settings[name] = None
    if per_layer := {int(at): each for at, each in default.get("per_layer_config", {}).items()}:
        depth = default["num_hidden_layers"]
        settings["per_layer_config"] = {
            new: _sized(per_layer[old], recipe)
            for new, old in enumerate(kept.get(depth, range(depth)))
            if old in per_layer
        }
    return settings | copy.deepcopy(_EXCEPTIONS.get(config.model_type, {}))


def _is_depth(name: str, setting: object, recipe: Recipe) -> bool:
    return recipe != Recipe.DEEP and type(setting) is int and re.fullmatch(_DEPTH, name) is not None


def _kept_layers(settings: dict[str, Any], depth: int) -> list[int]:
    """One of each kind, and at least two."""
    lists = [each for each in settings.values() if isinstance(each, list) and len(each) == depth]
    first = {str([each[layer] for each in lists]): layer for layer in reversed(range(depth))}
    kept = sorted(first.values())[:_MOST_LAYERS]
    return kept if len(kept) > 1 else list(range(min(depth, 2)))


def _sized(default: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    numbers = {name: each for name, each in default.items() if type(each) is int}
    limits = _COUNTS if recipe == Recipe.WIDE else _COUNTS | _WIDTHS
    if recipe == Recipe.WIDE_HEADS and {"hidden_size", "num_attention_heads"} <= numbers.keys():
        width = numbers.get("head_dim") or numbers["hidden_size"] // numbers["num_attention_heads"]
        limits = _COUNTS | {r"\w*key_value_heads": 1, _HEADS: 2, _HIDDEN: 2 * width}
    if isinstance(default.get("num_heads"), (list, tuple)):  # Stages, each with its own width.
        limits = _COUNTS
    elif "patch_size" in numbers:
        limits = limits | {"image_size": 8 * numbers["patch_size"]}
    sized = {name: _size(name, each, limits) for name, each in numbers.items()}
    # Some types have no grouped heads.
    if numbers.get("num_key_value_heads", 0) == numbers.get("num_attention_heads"):
        sized["num_key_value_heads"] = sized["num_attention_heads"]
    return default | sized


def _size(name: str, default: int, limits: dict[str, int]) -> int:
    if re.fullmatch(r"\w*token_(id|index)", name) and default >= VOCABULARY:
        return 0 if name.startswith("pad") else VOCABULARY - 1 - default % 32
    matches = (limit for pattern, limit in limits.items() if re.fullmatch(pattern, name))
    return min(next(matches, default), default)
