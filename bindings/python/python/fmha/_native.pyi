from typing import final

import torch
from torch import Tensor

from fmha._launch import Call, Write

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
def append(gpu: Gpu, stream: int, write: Write) -> None: ...
def merge(
    gpu: Gpu,
    stream: int,
    outs: list[Tensor],
    lses: list[Tensor],
    out: Tensor,
    lse: Tensor | None,
    by_head: bool,
) -> None: ...
def pack_mask(gpu: Gpu, stream: int, mask: Tensor, words: Tensor) -> None: ...
