"""Merging the results of the same queries over different keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmha import _ops
from fmha._checks import check_tensor

MAX_PARTS = 16  # For one launch.


def merge_states(
    outs: Sequence[Tensor],
    lses: Sequence[Tensor],
    *,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    heads_first: bool = True,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp over all the keys that the parts saw. Give one part the sinks.

    Args:
        outs: Contiguous `[batch, queries, heads, dim]` or `[tokens, heads, dim]`, in 16 bits.
        lses: Contiguous float32, as the calls return them. A part that saw no key has `-inf`.
        out, lse: Where to write the results. `out` may be one of `outs`.
        heads_first: Whether each log-sum-exp has its heads before its queries.
    """
    outs, lses = list(outs), list(lses)
    if not outs or len(lses) != len(outs):
        raise ValueError(
            f"outs and lses have {len(outs)} and {len(lses)} tensors, but must pair up"
        )
    check_tensor("outs", outs[0])
    check_tensor("lses", lses[0])
    while len(outs) > MAX_PARTS:
        part, part_lse = merge_states(outs[:MAX_PARTS], lses[:MAX_PARTS], heads_first=heads_first)
        outs, lses = [*outs[MAX_PARTS:], part], [*lses[MAX_PARTS:], part_lse]
    if out is None:
        out = outs[0].new_empty(outs[0].shape)
    if lse is None:
        lse = lses[0].new_empty(lses[0].shape, dtype=torch.float32)
    _ops.merge(outs, lses, out, lse, heads_first)
    return out, lse
