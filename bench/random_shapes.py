"""Draws shapes of the kinds in models.json, from real models' heads and dims."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from shapes import Shape, scatter

KINDS = ("decode", "draft", "extend", "prompt", "encoder")
PAGES = (16, 16, 16, 16, 32, 64, 128, 256)
# These limits keep a shape to a fraction of a second. They are for all the calls of one turn.
MOST_WORK = 8e11
MOST_BYTES = 4e9


@dataclass(frozen=True)
class Decoder:
    """A language model's attention."""

    name: str
    heads: int
    kv_heads: int
    dim: int
    # The numbers of GPUs that it is served on.
    splits: Sequence[int] = (1,)
    softcap: float = 0.0
    value_dim: int | None = None


@dataclass(frozen=True)
class Encoder:
    """Attention with no mask, in a model of text, images, sound or video."""

    name: str
    heads: int
    dim: int
    # The usual lengths of a sequence.
    tokens: Sequence[int]
    largest_batch: int
    # Whether lengths scatter about the usual one, in a packed batch.
    ragged: bool = False
    # The length of the text, if some layers attend to one.
    cross: int | None = None


DECODERS = (
    Decoder("llama2-7b", 32, 32, 128, (1, 2)),
    Decoder("llama3-1b", 32, 8, 64),
    Decoder("llama3-3b", 24, 8, 128),
    Decoder("llama3-8b", 32, 8, 128, (1, 2)),
    Decoder("llama3-70b", 64, 8, 128, (2, 4, 8)),
    Decoder("llama3-405b", 128, 8, 128, (8, 16)),
    Decoder("llama4", 40, 8, 128, (2, 4, 8)),
    Decoder("qwen2.5-0.5b", 14, 2, 64),
    Decoder("qwen2.5-1.5b", 12, 2, 128),
    Decoder("qwen2.5-7b", 28, 4, 128, (1, 2, 4)),
    Decoder("qwen3-30b", 32, 4, 128, (1, 2, 4)),
    Decoder("qwen3-235b", 64, 4, 128, (4, 8)),
    Decoder("qwen3-next", 16, 2, 256, (1, 2, 4)),
    Decoder("qwen3.5", 32, 2, 256, (1, 4, 8)),
    Decoder("glm4.5", 96, 8, 128, (4, 8)),
    Decoder("gpt-oss", 64, 8, 64, (1, 2, 4, 8)),
    Decoder("gemma2-9b", 16, 8, 256, (1, 2), softcap=50.0),
    Decoder("gemma2-27b", 32, 16, 128, (1, 2, 4), softcap=50.0),
    Decoder("gemma3-1b", 4, 1, 256),
    Decoder("gemma3-12b", 16, 8, 256, (1, 2)),
    Decoder("phi2", 32, 32, 80),
    Decoder("phi3", 32, 32, 96, (1, 2)),
    Decoder("falcon-7b", 71, 1, 64),
    Decoder("starcoder", 48, 1, 128, (1, 2)),
)
# Its other steps read the latent cache, which latent.py times.
DEEPSEEK = Decoder("deepseek", 128, 128, 192, (8, 16), value_dim=128)
ENCODERS = (
    Encoder("minilm", 12, 32, (20, 60, 128), 512, ragged=True),
    Encoder("bert-base", 12, 64, (20, 50, 128, 256), 512, ragged=True),
    Encoder("bert-large", 16, 64, (30, 128, 384), 256, ragged=True),
    Encoder("vit-b", 12, 64, (50, 197, 577), 256),
    Encoder("vit-l", 16, 64, (257, 577, 1370), 128),
    Encoder("vit-h", 16, 80, (257,), 128),
    Encoder("vit-g", 16, 88, (257,), 128),
    Encoder("vit-bigg", 16, 104, (257, 1025), 64),
    Encoder("siglip", 16, 72, (256, 729, 1024, 4096), 32),
    Encoder("qwen-vl", 16, 80, (256, 1024, 4096), 8, ragged=True),
    Encoder("whisper", 20, 64, (1500,), 32),
    Encoder("sd1.5-top", 8, 40, (4096,), 8, cross=77),
    Encoder("sd1.5-middle", 8, 80, (1024,), 16, cross=77),
    Encoder("sdxl-top", 10, 64, (4096,), 8, cross=77),
    Encoder("sdxl-middle", 20, 64, (1024,), 16, cross=77),
    Encoder("dit-xl", 16, 72, (256, 1024), 64),
    Encoder("flux", 24, 128, (1536, 2816, 4608), 2),
    Encoder("wan", 12, 128, (4680, 7800, 32760), 2, cross=512),
)


def random_shapes(count: int, seed: int) -> list[Shape]:
    """The kinds take turns. A larger count gives the same shapes, and then more."""
    draw = random.Random(seed)
    shapes = []
    for index, kind in zip(range(count), itertools.cycle(KINDS)):
        while not _is_small(shape := _shape(draw, f"{index}-{kind}", kind)):
            pass
        shapes.append(shape)
    return shapes


def _is_small(shape: Shape) -> bool:
    # The peers' contiguous cache gives every sequence the room of the longest.
    tokens = shape.batch * max(shape.keys) if shape.page else sum(shape.keys)
    return (
        shape.work * shape.copies * shape.passes <= MOST_WORK
        and tokens * shape.token_bytes * shape.copies <= MOST_BYTES
    )


def _shape(draw: random.Random, prefix: str, kind: str) -> Shape:
    if kind == "encoder":
        return _encoder(draw, prefix)
    model = draw.choice((*DECODERS, DEEPSEEK) if kind == "prompt" else DECODERS)
    split = draw.choice(model.splits)
    q_lens, lens = _lengths(draw, kind)
    return Shape(
        name=f"{prefix}-{model.name}" + (f"-tp{split}" if split > 1 else ""),
        kind=kind,
        batch=len(lens),
        lens=lens,
        q_lens=q_lens,
        heads=model.heads // split,
        # With more GPUs than KV heads, each GPU holds a copy of one.
        kv_heads=max(1, model.kv_heads // split),
        dim=model.dim,
        value_dim=model.value_dim,
        page=None if kind == "prompt" else draw.choice(PAGES),
        softcap=model.softcap,
    )


def _lengths(draw: random.Random, kind: str) -> tuple[list[int], list[int]]:
    """The query and key counts of each sequence in a language model's step."""
    if kind == "decode":
        return [1], _batch(draw, _between(draw, 1, 256), 128, 65536)
    if kind == "draft":
        drafts = draw.choice((2, 3, 4, 5, 6, 8, 16, 32, 64))
        return [drafts], _batch(draw, _between(draw, 1, 64), 512, 32768)
    if kind == "prompt":
        lens = _batch(draw, draw.choice((1, _between(draw, 2, 64))), 64, 16384)
        return lens, lens
    chunks = [_between(draw, 16, 4096) for _ in range(draw.choice((1, 1, 1, 2, 4, 8)))]
    contexts = [chunk + _between(draw, 512, 131072) for chunk in chunks]
    # Half of the steps are mixed: other sequences decode beside the chunks.
    decoding = _batch(draw, draw.choice((0, _between(draw, 4, 128))), 256, 8192)
    return chunks + [1] * len(decoding), contexts + decoding


def _encoder(draw: random.Random, prefix: str) -> Shape:
    model = draw.choice(ENCODERS)
    lens = [draw.choice(model.tokens)] * _between(draw, 1, model.largest_batch)
    if model.ragged:
        lens = scatter(lens, 0.6, draw)
    cross = draw.choice((None, model.cross))
    return Shape(
        name=f"{prefix}-{model.name}" + ("-cross" if cross else ""),
        kind="encoder",
        batch=len(lens),
        lens=[cross] if cross else lens,
        q_lens=lens,
        heads=model.heads,
        kv_heads=model.heads,
        dim=model.dim,
        causal=False,
    )


def _batch(draw: random.Random, count: int, shortest: int, longest: int) -> list[int]:
    """Lengths about one in the range. A third of the batches are even."""
    lens = [_between(draw, shortest, longest)] * count
    return scatter(lens, draw.choice((0, 0, 0.3, 0.5, 0.7, 1.0)), draw)


def _between(draw: random.Random, low: int, high: int) -> int:
    """A count whose logarithm is uniform."""
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))
