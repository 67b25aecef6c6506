"""The pool of compressed entries that DeepSeek-V4 reads beside its window of tokens."""

from dataclasses import dataclass

from torch import Tensor

from fmha._checks import check_tensor

NAMES = {
    "compressed": "compressed.entries",  # as in the library's `compressed_strides`
    "compressed_k": "compressed.entries",
    "compress_ratio": "compressed.ratio",
    "compressed_page_table": "compressed.block_table",
    "compressed_indices": "compressed.indices",
}


@dataclass(frozen=True, eq=False)
class CompressedCache:
    """Entries that share one softmax with a call's keys. Each is both a key and a value.

    Entry `c` stands for tokens `c * ratio` to `(c + 1) * ratio - 1`. A query sees it if all of
    those are in its sequence and none is after the query, whatever the window.

    Attributes:
        entries: `[batch, max_entries, kv_heads, dim]`, or with `block_table`
            `[pages, page_size, kv_heads, dim]`.
        ratio: How many tokens an entry stands for.
        block_table: Contiguous int32 `[batch, pages]`.
        indices: The only entries that each query may read, shaped as the call's own `indices` are.
    """

    entries: Tensor
    ratio: int
    block_table: Tensor | None = None
    indices: Tensor | None = None


def unpack(
    pool: CompressedCache | None,
) -> tuple[Tensor | None, int | None, Tensor | None, Tensor | None]:
    """Its fields, or None for each. An operator cannot take the pool itself."""
    if pool is None:
        return None, None, None, None
    if not isinstance(pool, CompressedCache):
        raise TypeError(f"compressed is a {type(pool).__name__}, but must be a CompressedCache")
    check_tensor("compressed.entries", pool.entries)
    if pool.ratio is None:
        raise TypeError("compressed.ratio is None, but must be an int")
    return pool.entries, pool.ratio, pool.block_table, pool.indices
