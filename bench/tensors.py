"""What the decode and the prefill peers share."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

DEVICE = "cuda"
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
SDPA_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
}


def randn(*shape: int, dtype: str = "bf16") -> Tensor:
    """Normal values. Zeros would flatter the timings, since they draw less power."""
    return torch.randn(*shape, device=DEVICE, dtype=DTYPES[dtype])


def ints(values: list[int]) -> Tensor:
    """`values` as int32 on the GPU."""
    return torch.tensor(values, device=DEVICE, dtype=torch.int32)


def sdpa(
    peer: str, q: Tensor, k: Tensor, v: Tensor, causal: bool = False, mask: Tensor | None = None
) -> Tensor:
    """One back end of PyTorch's attention, on [B, S, H, D] tensors."""
    grouped = q.shape[2] != k.shape[2]
    with sdpa_kernel(SDPA_BACKENDS[peer]):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)
        return out.transpose(1, 2)
