"""Attention over keys that are sharded over the ranks of a `torch.distributed` group.

Every rank makes the same call, and gives all of the sinks. Windows, chunks, ALiBi and lists go by
a key's place in the whole sequence, which a rank does not know, and are refused.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fmha import _flash, _kvcache
from fmha._checks import check_axes, unsupported
from fmha._merge import MAX_PARTS, merge_states

__all__ = ["flash_attn_func", "flash_attn_with_kvcache", "merge_across_ranks"]

_BY_POSITION = ("window_size", "attention_chunk", "alibi_slopes", "indices", "compressed")


def merge_across_ranks(
    out: Tensor, lse: Tensor, group: dist.ProcessGroup | None = None
) -> tuple[Tensor, Tensor]:
    """Gives every rank the merge of all ranks' results, which are as `merge_states` takes them."""
    ranks = dist.get_world_size(group)
    gathered = []
    for own in (out, lse):
        every = own.new_empty(ranks * own.shape[0], *own.shape[1:])
        dist.all_gather_into_tensor(every, own.contiguous(), group=group)
        gathered.append(every.view(ranks, *own.shape).unbind())
    return merge_states(*gathered)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    newest_rank: int = -1,
    causal: bool = False,
    sinks: Tensor | None = None,
    return_softmax_lse: bool = False,
    **options: Any,
) -> Any:
    """Decode: every rank has the same `q`, and any share of the keys. Each gets the whole result.

    The other arguments are those of `fmha.flash_attn_with_kvcache`, and describe this rank's cache.

    Args:
        newest_rank: The rank whose last keys are the queries' own, counted from the end if it is
            negative. It alone appends `k` and `v`, and applies the causal mask.
    """
    _refuse(options, (*_BY_POSITION, "rotary_cos", "rotary_sin", "out"))
    ranks = dist.get_world_size(group)
    if not -ranks <= newest_rank < ranks:
        raise ValueError(f"newest_rank is {newest_rank}, but the group has {ranks} ranks")
    if dist.get_rank(group) == newest_rank % ranks:
        options.update(k=k, v=v, causal=causal, sinks=sinks)
    out, lse = _kvcache.flash_attn_with_kvcache(
        q, k_cache, v_cache, return_softmax_lse=True, **options
    )
    out, lse = merge_across_ranks(out, lse, group)
    return (out, lse) if return_softmax_lse else out


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    causal: bool = False,
    zigzag: bool = False,
    sinks: Tensor | None = None,
    return_softmax_lse: bool = False,
    **options: Any,
) -> Any:
    """A long prompt, by ring attention: each rank has as many tokens, and gets their output.

    Keys and values pass round the ranks, each step beside the attention of the step before. The
    other arguments are those of `fmha.flash_attn_func`.

    Args:
        zigzag: The sequence is cut into twice as many chunks as there are ranks, and rank `r` has
            chunk `r` and then chunk `r` from the end. That evens out causal work. Otherwise rank
            `r` has the `r`th run of tokens.
    """
    _refuse(options, (*_BY_POSITION, "k_descale", "v_descale", "k_token_descale", "out"))
    for name, states in (("q", q), ("k", k), ("v", v)):
        check_axes(name, states, "batch", "tokens", "heads", "dim")
    if k.shape[1] != q.shape[1] or (zigzag and q.shape[1] % 2):
        wanted = "the same even number" if zigzag else "the same number"
        raise ValueError(f"q and k have {q.shape[1]} and {k.shape[1]} tokens, but need {wanted}")
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)

    def chunks(owner: int, states: Tensor) -> list[tuple[int, Tensor]]:
        """The parts of a rank's tokens, each with its number in the sequence."""
        numbers = (owner, 2 * ranks - 1 - owner) if zigzag else (owner,)
        return list(zip(numbers, states.chunk(len(numbers), dim=1), strict=True))

    parts: list[list[tuple[Tensor, Tensor]]] = [[] for _ in chunks(rank, q)]
    for step in range(ranks):
        arriving = [_pass_on(x, rank, ranks, group) for x in (k, v) if step + 1 < ranks]
        owner = (rank - step) % ranks
        for (own, queries), results in zip(chunks(rank, q), parts, strict=True):
            for (other, keys), (_, values) in zip(chunks(owner, k), chunks(owner, v), strict=True):
                if causal and other > own:
                    continue
                if len(results) == MAX_PARTS:
                    results[:] = [_merged(results)]
                once = {"causal": causal, "sinks": sinks} if other == own else {}
                call: dict[str, Any] = options | once | {"return_softmax_lse": True}
                results.append(_flash.flash_attn_func(queries, keys, values, **call))
        for _, work in arriving:
            if work is not None:
                work.wait()
        if arriving:
            k, v = arriving[0][0], arriving[1][0]

    outs, lses = zip(*(_merged(results) for results in parts), strict=True)
    out = torch.cat(outs, dim=1) if zigzag else outs[0]
    return (out, torch.cat(lses, dim=2)) if return_softmax_lse else out


def _merged(results: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    return merge_states([out.contiguous() for out, _ in results], [lse for _, lse in results])


def _pass_on(
    states: Tensor, rank: int, ranks: int, group: dist.ProcessGroup | None
) -> tuple[Tensor, Any]:
    """Starts sending to the next rank. Returns where the last one's will arrive, and the work."""
    sent = states.contiguous()
    arriving = torch.empty_like(sent)
    rows_from, rows_to = (
        [len(sent) * (peer == (rank + way) % ranks) for peer in range(ranks)] for way in (-1, 1)
    )
    # The compiler takes only blocking calls, and overlaps them by itself.
    is_async = not torch.compiler.is_compiling()
    work = dist.all_to_all_single(
        arriving, sent, rows_from, rows_to, group=group, async_op=is_async
    )
    return arriving, work if is_async else None


def _refuse(options: dict[str, Any], names: tuple[str, ...]) -> None:
    for name in names:
        value = options.get(name)
        if isinstance(value, Tensor) or value not in (None, 0, (-1, -1)):
            raise unsupported(name, "leave it out when keys are sharded")
