"""Each way of computing causal attention that accuracy.py compares, and the exact answer."""

import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

LARGEST_E4M3 = 448
# The exact scores of this many queries are held at once.
QUERIES_AT_ONCE = 256

# Tensors by their names in the files of `fmha run`. Q, K and V are [1, S, H, D].
Tensors = dict[str, Tensor]


def quantised(tensors: Tensors, names: str, per_token: bool = False) -> Tensors:
    """Rounds the named tensors to e4m3. A scale takes the largest value that it covers to 448."""
    result = dict(tensors)
    for name in names:
        values = tensors[name].float()
        largest = values.abs().amax(-1) if per_token else values.abs().max().reshape(1)
        scale = largest / LARGEST_E4M3
        scaled = (values / scale[..., None]).clamp(-LARGEST_E4M3, LARGEST_E4M3)
        result[name] = scaled.to(torch.float8_e4m3fn)
        result[f"{name}_scale"] = scale
    return result


def exact(tensors: Tensors) -> Tensor:
    """The output in f64, for the values that the tensors stand for."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    scales = {name: tensors.get(f"{name}_scale", torch.ones(1))[..., None] for name in "qkv"}
    q, k, v = ((tensors[name].double() * scales[name])[0].to(device) for name in "qkv")
    keys = torch.arange(len(k), device=device)
    grouped = q.unflatten(1, (k.shape[1], -1)) * q.shape[-1] ** -0.5
    parts = []
    for queries, positions in zip(
        grouped.split(QUERIES_AT_ONCE), keys[-len(q) :].split(QUERIES_AT_ONCE), strict=True
    ):
        scores = torch.einsum("qkgd,nkd->kgqn", queries, k)
        weights = scores.masked_fill(keys > positions[:, None], -torch.inf).softmax(-1)
        parts.append(torch.einsum("kgqn,nkd->qkgd", weights, v).flatten(1, 2))
    return torch.cat(parts)[None].cpu()


@dataclass(frozen=True)
class Fmha:
    """The command line, on one device."""

    binary: str
    device: str
    options: Sequence[str] = ()

    def __call__(self, tensors: Tensors) -> Tensors:
        """What `fmha run` writes."""
        with tempfile.TemporaryDirectory() as folder:
            given, written = Path(folder, "in"), Path(folder, "out")
            save_file(tensors, given)
            words = [self.binary, "run", str(given), "--out", str(written), "--causal"]
            # So few heads would else go to a decode kernel, which has no FP8 products.
            words += ["--splits", "1"]
            words += ["--device", self.device, *self.options]
            run = subprocess.run(words, capture_output=True, text=True, check=False)
            if run.returncode != 0:
                raise RuntimeError(run.stderr.strip())
            return {name: tensor.clone() for name, tensor in load_file(written).items()}


def fa3(tensors: Tensors) -> Tensors:
    """FlashAttention-3 on e4m3 tensors. It takes a scale for each sequence and KV head."""
    from fa3_fwd_interface import flash_attn_func

    kv_heads = tensors["k"].shape[2]
    scales = {f"{x}_descale": tensors[f"{x}_scale"].repeat(1, kv_heads).cuda() for x in "qkv"}
    return {
        "out": flash_attn_func(*(tensors[x].cuda() for x in "qkv"), causal=True, **scales).cpu()
    }
