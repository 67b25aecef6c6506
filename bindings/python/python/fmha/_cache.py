"""Writing new keys and values into a cache."""

from torch import Tensor

from fmha import _ops
from fmha._checks import check_tensor
from fmha._launch import Write
from fmha._options import NAMES

CACHE_NAMES = NAMES | {
    "k": "k_cache",
    "v": "v_cache",
    "kv_lens": "cache_seqlens",
    "left_padding": "cache_leftpad",
}
WRITE_NAMES = CACHE_NAMES | {
    "new_k": "k",
    "new_v": "v",
    "new_q": "q",
    "cu_seqlens_q": "cu_seqlens_k_new",
    "appended_keys": "the length of k",
    "cos": "rotary_cos",
    "sin": "rotary_sin",
    "rope_dim": "twice the width of rotary_cos",
}
_SLOT_NAMES = WRITE_NAMES | {"k_pe": "k_pe_cache", "new_k_pe": "k_pe"}


def append_to_cache(
    k_cache: Tensor,
    v_cache: Tensor | None,
    k: Tensor,
    v: Tensor | None,
    slots: Tensor,
    *,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    k_token_descale: Tensor | None = None,
    v_token_descale: Tensor | None = None,
    k_pe: Tensor | None = None,
    k_pe_cache: Tensor | None = None,
) -> None:
    """Writes each token's key and value to its slot of the caches, in one launch.

    Args:
        k_cache, v_cache: `[pages, page_size, kv_heads, dim]`. In a dense cache, a page is a
            sequence. A `k_cache` of bytes that is 656 or 584 wide gets DeepSeek's rows.
        k, v: `[tokens, kv_heads, dim]`. If the values are in the keys, `v` and `v_cache` are None.
        slots: int32 or int64 `[tokens]`, each `page * page_size + offset`. One outside the cache,
            such as -1, is skipped.
        k_descale, v_descale: For float8_e4m3fn caches and 16-bit `k` and `v`, which are divided by
            these, held within 448 and rounded. One, or `[kv_heads]`.
        k_token_descale, v_token_descale: In their place, where to write the factor that is found
            for each row: float32 `[pages, page_size, kv_heads]`.
        k_pe, k_pe_cache: The last 64 columns of MLA's keys, if `k` or `k_cache` lacks them.
    """
    check_tensor("slots", slots)
    scales = (k_descale, v_descale, k_token_descale, v_token_descale)
    _ops.append(Write(k_cache, v_cache, k, v, slots, *scales, k_pe_cache, k_pe), _SLOT_NAMES)
