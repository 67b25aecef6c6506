"""Bad input raises the usual exception, which starts with the argument's name."""

import pytest
import torch

import fmha
from fmha import _launch
from plain import ints, random

Q, K, NEW = random(2, 1, 4, 64), random(2, 8, 2, 64), random(2, 1, 2, 64)
LENGTHS, F32 = ints([3, 4]), random(4, dtype=torch.float32)
LISTS = ints([[[0, 1, 2]], [[2, 1, 0]]])
APPEND = {"k": NEW, "v": NEW, "cache_seqlens": LENGTHS}


def refused(error, start):
    return pytest.raises(error, match=rf"^(the stride of )?{start}\b")


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (TypeError, "q", Q.float()),
        (TypeError, "q", None),
        (ValueError, "q", Q[0]),
        (ValueError, "q", random(2, 1, 4, 68)[..., :64]),
        (ValueError, "q", random(2, 1, 4, 72)[..., 1:65]),
        (RuntimeError, "q", Q.clone().requires_grad_()),
        (TypeError, "k_cache", K.half()),
        (TypeError, "k_cache", [1]),
        (ValueError, "k_cache", K.to("meta")),
        (ValueError, "k_cache", K[:1]),
        (ValueError, "k_cache", K[..., :32]),
        (ValueError, "v_cache", K[:, :7]),
        (TypeError, "v_cache", [1]),
        (RuntimeError, "v_cache", K.clone().requires_grad_()),
        (TypeError, "cache_seqlens", LENGTHS.long()),
        (TypeError, "cache_seqlens", [3, 4]),
        (ValueError, "cache_seqlens", LENGTHS[:1]),
        (ValueError, "cache_seqlens", 9),
        (ValueError, "block_table", LENGTHS),
        (TypeError, "page_table", LENGTHS[:, None].long()),
        (ValueError, "cache_batch_idx", ints([0])),
        (TypeError, "sinks", F32.half()),
        (ValueError, "alibi_slopes", F32[:3]),
        (ValueError, "softmax_scale", float("nan")),
        (TypeError, "softmax_scale", "1"),
        (ValueError, "softcap", -1.0),
        (TypeError, "window_size", (1.5, 0)),
        (TypeError, "window_size", 5),
        (ValueError, "attention_chunk", -1),
        (ValueError, "num_splits", 500),
        (ValueError, "value_dim", 32),
        (TypeError, "indices", LISTS.long()),
        (ValueError, "indices", LISTS[:, 0]),
        (ValueError, "indices", LISTS[:1]),
        (ValueError, "indices", LISTS[..., :2]),
        (TypeError, "compressed", (K, 4)),
        (ValueError, "k_descale", F32[:2]),
        (ValueError, "score_offsets", random(2, 4, 1, dtype=torch.float32)),
        (TypeError, "sage", 16),
        (TypeError, "sage", (1, 16.0, 128)),
        (ValueError, "sage", (1, 8, 128)),
        (ValueError, "skip_softmax", -1.0),
        (TypeError, "skip_counts", LENGTHS.long()),
        (ValueError, "skip_counts", ints([0, 0, 0])),
        (ValueError, "rotary_cos", F32),
        (ValueError, "rotary_sin", F32),
        (TypeError, "cache_leftpad", LENGTHS.long()),
        (ValueError, "out", Q[:1]),
        (ValueError, "out", Q[..., :32]),
        (ValueError, "out", Q),
        (ValueError, "sm_margin", -1),
        (ValueError, "index_lens", LENGTHS),
        (ValueError, "k_pe", K[..., :32]),
        (TypeError, "sink", F32),
    ],
)
def test_kvcache(error, name, value):
    with refused(error, name):
        fmha.flash_attn_with_kvcache(**{"q": Q, "k_cache": K, "v_cache": K, name: value})


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (ValueError, "k", None),
        (TypeError, "k", NEW.half()),
        (ValueError, "v", NEW[:1]),
        (ValueError, "v", NEW[..., :32]),
        (ValueError, "cache_seqlens", None),
        (ValueError, "rotary_cos", random(8, 32)),
        (RuntimeError, "k", NEW.clone().requires_grad_()),
    ],
)
def test_append(error, name, value):
    cache = K.clone()
    with refused(error, name):
        fmha.flash_attn_with_kvcache(Q, cache, cache, **APPEND | {name: value})
    assert torch.equal(cache, K)


@pytest.mark.parametrize(
    ("error", "name", "arguments"),
    [
        (ValueError, "value_dim", {"value_dim": 72}),
        (ValueError, "value_dim", {"value_dim": -8}),
        (ValueError, "value_dim", {"value_dim": 12}),
        (TypeError, "value_dim", {"value_dim": 8.0}),
        (ValueError, "v", APPEND),
    ],
)
def test_values_in_keys(error, name, arguments):
    with refused(error, name):
        fmha.flash_attn_with_kvcache(Q, K.clone(), None, **arguments)


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (TypeError, "v_cache", K),
        (ValueError, "q_descale", F32[:1]),
        (TypeError, "k_descale", 0.5),
        (TypeError, "k_descale", F32[:2].half()),
        (ValueError, "k_descale", F32),
        (ValueError, "k_descale", F32[::2]),
        (ValueError, "v_descale", F32.view(2, 2).t()),
        (ValueError, "k_token_descale", F32.view(2, 2)),
    ],
)
def test_fp8_cache(error, name, value):
    cache = K.to(torch.float8_e4m3fn)
    with refused(error, name):
        fmha.flash_attn_with_kvcache(**{"q": Q, "k_cache": cache, "v_cache": cache, name: value})


def test_only_rows_that_are_quantised_take_factors():
    with refused(ValueError, "k_descale"):
        fmha.append_to_cache(K.clone(), None, NEW[:, 0], None, LENGTHS, k_descale=F32[:1])


@pytest.mark.parametrize(("v_cache", "v"), [(K, None), (None, NEW[:, 0])])
def test_new_values_go_with_a_cache_of_them(v_cache, v):
    with refused(ValueError, "v"):
        fmha.append_to_cache(K.clone(), v_cache, NEW[:, 0], v, LENGTHS)


@pytest.mark.parametrize(
    ("error", "field", "value"),
    [
        (TypeError, "entries", None),
        (TypeError, "entries", K.half()),
        (ValueError, "entries", K[:1]),
        (ValueError, "entries", K[:, :, :1]),
        (ValueError, "entries", random(2, 8, 2, 68)[..., :64]),
        (RuntimeError, "entries", K.clone().requires_grad_()),
        (ValueError, "ratio", 0),
        (TypeError, "ratio", None),
        (TypeError, "ratio", 4.0),
        (ValueError, "block_table", LISTS[:, 0, :2]),
        (ValueError, "indices", LISTS[:1]),
    ],
)
def test_compressed(error, field, value):
    pool = fmha.CompressedCache(**{"entries": K, "ratio": 4, field: value})
    with refused(error, f"compressed.{field}"):
        fmha.flash_attn_with_kvcache(Q, K, None, compressed=pool)


@pytest.mark.parametrize(("name", "value"), [("v_cache", K), ("alibi_slopes", F32)])
def test_what_a_compressed_pool_excludes(name, value):
    good = {"v_cache": None, "compressed": fmha.CompressedCache(K, 4)}
    with refused(ValueError, name):
        fmha.flash_attn_with_kvcache(Q, K, **good | {name: value})


def test_dropout():
    with refused(NotImplementedError, "dropout_p"):
        fmha.flash_attn_func(Q, K, K, 0.1)


def test_packed_tensors_have_their_parts():
    with refused(ValueError, "qkv has 2 parts"):
        fmha.flash_attn_qkvpacked_func(random(1, 4, 2, 2, 64))


@pytest.mark.parametrize(
    ("name", "value"),
    [("cu_seqlens_q", ints([])), ("cu_seqlens_k", ints([0, 4, 8])), ("max_seqlen_q", -1)],
)
def test_varlen(name, value):
    good = {"cu_seqlens_q": ints([0, 1]), "cu_seqlens_k": ints([0, 8]), "max_seqlen_q": 1}
    with refused(ValueError, name):
        fmha.flash_attn_varlen_func(Q[0], K[0], K[0], max_seqlen_k=8, **good | {name: value})


@pytest.mark.parametrize(
    ("name", "value"), [("n_comp", -1), ("swa_len", -1), ("attn_sink", F32[:2]), ("v", K[0])]
)
def test_decode(name, value):
    good = {"q": Q.transpose(1, 2), "k": K.transpose(1, 2), "v": K.permute(0, 2, 3, 1)}
    with refused(ValueError, name):
        fmha.decode(scale=1.0, **good | {name: value})


def test_a_cpu_tensor_is_an_error_for_users(monkeypatch):
    monkeypatch.setattr(_launch, "gpus", {})
    with refused(ValueError, "q is on cpu, but must be on a CUDA device"):
        fmha.flash_attn_func(Q.cpu(), K.cpu(), K.cpu())


def test_parameters_are_accepted_when_gradients_are_off():
    with torch.no_grad():
        out = fmha.flash_attn_func(torch.nn.Parameter(Q), K, K, sinks=torch.nn.Parameter(F32))
    assert torch.equal(out, fmha.flash_attn_func(Q, K, K, sinks=F32))
