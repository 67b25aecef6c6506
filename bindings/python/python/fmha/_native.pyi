from typing import final

import torch
from torch import Tensor

from fmha._launch import Call

@final
class Gpu:
    @staticmethod
    def cuda(place: torch.device) -> Gpu: ...
    @staticmethod
    def emulated() -> Gpu: ...

def attention(
    gpu: Gpu,
    stream: int,
    call: Call,
    out: Tensor,
    lse: Tensor | None,
    skip_counts: Tensor | None,
) -> None: ...
def append(
    gpu: Gpu,
    stream: int,
    k_cache: Tensor,
    v_cache: Tensor | None,
    k: Tensor,
    v: Tensor | None,
    slots: Tensor,
    scales: tuple[Tensor | None, Tensor | None],
) -> None: ...
def pack_mask(gpu: Gpu, stream: int, mask: Tensor, words: Tensor) -> None: ...
