"""The custom operators, under opcheck and PyTorch's tracers."""

import copy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fmha
from fmha import fa3
from fmha._launch import Call, Write
from plain import DEVICE, ints, needs_hopper, random

# On a CPU, Inductor would spend most of a minute in the C++ compiler.
BACKEND = "inductor" if DEVICE.type == "cuda" else "aot_eager"


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


def test_opcheck_attention():
    q, k, sinks = random(2, 1, 4, 64), random(2, 9, 2, 64), random(4, dtype=torch.float32)
    for call in [
        Call(q, k, k, mask=random(2, 1, 1, 9) > 0),
        Call(q, k, k, ints([9, 3]), ints([[1], [0]]), sinks=sinks, window_left=4, with_lse=True),
        Call(q[:, 0], k[0], k[1], None, None, ints([0, 2]), ints([0, 9]), with_lse=True),
        Call(q, k, None, value_dim=32, compressed_k=-k, compress_ratio=2),
        Call(q, k, k, with_skip_counts=True),
    ]:
        torch.library.opcheck(torch.ops.fmha.attention.default, tuple(call))


def test_opcheck_append():
    caches, new = (random(2, 4, 2, 64), random(2, 4, 2, 64)), random(2, 2, 64)
    for rows in [(*caches, new, new), (caches[0], None, new, None)]:
        torch.library.opcheck(torch.ops.fmha.append.default, tuple(Write(*rows, ints([6, 1]))))


def test_opcheck_what_writes_to_an_output():
    q, k = random(2, 1, 4, 64), random(2, 9, 2, 64)
    torch.library.opcheck(torch.ops.fmha.attention_into.default, (q.clone(), *Call(q, k, k)))
    lse = random(2, 4, 1, dtype=torch.float32)
    torch.library.opcheck(
        torch.ops.fmha.merge.default, ([q, -q], [lse, -lse], q.clone(), None, True)
    )


def sdpa(length):
    q, k = random(2, 3, length, 20), random(2, 3, length + 1, 20)
    return (q, k, -k, random(length, length + 1) > -1), {}


def serving(length):
    q, k = random(length, 4, 64), random(4, 8, 2, 64)
    table, lengths = ints([[3, 0], [1, 2]]), ints([13, length])
    options = {"block_table": table, "seqused_k": lengths, "s_aux": random(4), "causal": True}
    return (q, k, -k, ints([0, 2, length])), options | {"out": torch.empty_like(q)}


def dense(length):
    q, k, v = random(2, length, 4, 64), random(2, length + 3, 2, 64), random(2, length + 3, 2, 64)
    return (q, k, v), {"causal": True, "window_size": (length, 0), "return_softmax_lse": True}


def varlen(length):
    q, k, starts = random(length, 4, 64), random(length, 2, 64), ints([0, 2, length])
    return (q, k, -k, starts, starts.clone(), length, length), {"return_softmax_lse": True}


def decode(length):
    q, k, v = random(2, 4, 1, 64), random(2, 2, length, 64), random(2, 2, 64, length)
    return (q, k, v, 0.2, 2, length - 2), {}


def kvcache(length):
    q, k, v = random(2, 1, 4, 64), random(2, 20, 2, 64), random(2, 20, 2, 64)
    return (q, k, v), {"cache_seqlens": length}


def sparse(length):
    q, k, lists = random(2, 1, 4, 64), random(2, length, 2, 64), ints([[[0, 2, 5]], [[6, -1, 1]]])
    pool = fmha.CompressedCache(random(2, 6, 2, 64), 2, indices=lists.flip(0))
    return (q, k, None), {"value_dim": 32, "indices": lists, "compressed": pool}


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (fmha.flash_attn_func, dense),
        (fmha.flash_attn_varlen_func, varlen),
        (fmha.decode_with_lse, decode),
        (fmha.scaled_dot_product_attention, sdpa),
        (fa3.flash_attn_varlen_func, serving),
        (fmha.flash_attn_with_kvcache, kvcache),
        (fmha.flash_attn_with_kvcache, sparse),
    ],
)
def test_one_graph_serves_every_length(function, inputs):
    compiled = torch.compile(function, backend=BACKEND, fullgraph=True, dynamic=True)
    for length in (7, 9, 12):
        args, kwargs = inputs(length)
        wanted = copy.deepcopy(function(*args, **kwargs))
        if "out" in kwargs:
            kwargs["out"].zero_()
        with torch.compiler.set_stance("default" if length == 7 else "fail_on_recompile"):
            torch.testing.assert_close(compiled(*args, **kwargs), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_step_appends_in_place(dynamic):
    def step(q, k_cache, v_cache, new, lengths, table):
        return fmha.flash_attn_with_kvcache(
            q, k_cache, v_cache, new, -new, cos, sin, lengths, block_table=table
        )

    cos, sin = random(2, 32, 16)
    q, new = random(2, 1, 4, 64), random(2, 1, 2, 64)
    caches = [random(4, 16, 2, 64), random(4, 16, 2, 64)]
    copies = [cache.clone() for cache in caches]
    rest = (new, ints([16, 3]), ints([[3, 0], [1, 2]]))
    out = torch.compile(step, backend=BACKEND, fullgraph=True, dynamic=dynamic)(q, *caches, *rest)
    assert torch.equal(out, step(q, *copies, *rest))
    torch.testing.assert_close(caches, copies, rtol=0, atol=0)


def test_a_compiled_append_needs_no_values():
    cache, new = random(2, 4, 1, 576), random(1, 1, 576)
    torch.compile(fmha.append_to_cache, backend=BACKEND, fullgraph=True)(
        cache, None, new, None, ints([6])
    )
    assert torch.equal(cache[1, 2], new[0])


def test_gradients_are_refused_when_compiling():
    q = random(1, 1, 2, 64).requires_grad_()
    with pytest.raises(RuntimeError, match="q requires grad, but fmha has no backward pass"):
        torch.compile(fmha.flash_attn_func, backend=BACKEND, fullgraph=True)(q, q, q)


def test_a_tracer_of_real_tensors_sees_the_operator():
    q, k = random(1, 1, 2, 64), random(1, 5, 2, 64)
    graph = make_fx(lambda q, k: fmha.flash_attn_func(q, k, k))(q, k)
    assert torch.equal(graph(q, -k), fmha.flash_attn_func(q, -k, -k))


def test_a_compiled_step_quantises_and_counts_tiles():
    def step(q, cache, new, descale, counts):
        options = {"k_descale": descale.expand(2, 2), "skip_softmax": 0.5, "skip_counts": counts}
        return fmha.flash_attn_with_kvcache(q, cache, None, new, cache_seqlens=3, **options)

    q, new, descale = random(2, 1, 4, 64), random(2, 1, 2, 64), torch.rand(2, device=DEVICE) + 0.1
    cache = random(2, 4, 2, 64, dtype=torch.float8_e4m3fn)
    copy, counts, wanted_counts = cache.clone(), ints([0, 0]), ints([0, 0])
    out = torch.compile(step, backend=BACKEND, fullgraph=True)(q, cache, new, descale, counts)
    assert torch.equal(out, step(q, copy, new, descale, wanted_counts))
    assert torch.equal(cache.float(), copy.float())
    assert torch.equal(counts, wanted_counts)
    assert counts[1] > 0


@needs_hopper
def test_sage_compiles_with_its_blocks():
    q, k = random(1, 3, 2, 64), random(1, 20, 1, 64)
    compiled = torch.compile(fmha.flash_attn_func, backend=BACKEND, fullgraph=True)
    wanted = fmha.flash_attn_func(q, k, -k, sage=(2, 32, 128))
    assert torch.equal(compiled(q, k, -k, sage=(2, 32, 128)), wanted)
