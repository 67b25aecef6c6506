"""The pool of compressed entries that DeepSeek-V4 reads beside its window of tokens."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fmha._checks import check_tensor

NAMES = {
    "compressed": "compressed.entries",  # as in the library's `compressed_strides`
    "compressed_k": "compressed.entries",
    "compress_ratio": "compressed.ratio",
    "compressed_page_table": "compressed.block_table",
    "compressed_indices": "compressed.indices",
    "compressed_index_lens": "compressed.index_lens",
}


@dataclass(frozen=True, eq=False)
class CompressedCache:
    """Entries that share one softmax with a call's keys. Each is both a key and a value.

    Entry `c` stands for tokens `c * ratio` to `(c + 1) * ratio - 1`. A query sees it if all of
    those are in its sequence and none is after the query, whatever the window.

    Attributes:
        entries: `[batch, max_entries, kv_heads, dim]`, or with `block_table` or `slot_indices`
            `[pages, page_size, kv_heads, dim]`. It has the format of the call's keys.
        ratio: How many tokens an entry stands for. It is needed unless there are `slot_indices`.
        block_table: Contiguous int32 `[batch, pages]`.
        indices, slot_indices, index_lens: As the call's own. A query sees every listed slot.
    """

    entries: Tensor
    ratio: int | None = None
    block_table: Tensor | None = None
    indices: Tensor | None = None
    slot_indices: Tensor | None = None
    index_lens: Tensor | None = None


def fields(pool: CompressedCache) -> dict[str, Any]:
    """What it sets in a `Call`. An operator cannot take the pool itself."""
    if not isinstance(pool, CompressedCache):
        raise TypeError(f"compressed is a {type(pool).__name__}, but must be a CompressedCache")
    check_tensor("compressed.entries", pool.entries)
    names_slots = pool.slot_indices is not None
    if names_slots and pool.indices is not None:
        raise ValueError("compressed.indices is given, but must be None beside slot_indices")
    if pool.ratio is None and not names_slots:
        raise TypeError("compressed.ratio is None, but must be an int")
    return {
        "compressed_k": pool.entries,
        "compress_ratio": 1 if pool.ratio is None else pool.ratio,
        "compressed_page_table": pool.block_table,
        "compressed_indices": pool.slot_indices if names_slots else pool.indices,
        "compressed_index_lens": pool.index_lens,
        "compressed_slots": names_slots,
    }
