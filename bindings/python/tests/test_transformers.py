"""Small random models on fmha, against the same models on transformers' own attention."""

import copy

import pytest
import torch
import transformers

import fmha.transformers  # noqa: F401
from fmha import _launch
from plain import DEVICE, assert_matches, ints, needs_gpu, random

PROMPT, STEPS, WINDOW = 36, 2, 8
SMALL = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
HYBRID = SMALL | {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
}
# Each with its peer: SDPA has no softcap and no sinks. Every expert is used, since a choice among
# them would turn a rounding into a jump.
MODELS = {
    "llama": ("sdpa", SMALL),
    "gemma2": ("eager", HYBRID | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 32}),
    "gemma3_text": ("sdpa", HYBRID | {"query_pre_attn_scalar": 32}),
    "gpt_oss": ("eager", HYBRID | {"num_local_experts": 2, "num_experts_per_tok": 2}),
}
attend = transformers.AttentionInterface()["fmha"]


def models(name):
    """The model on fmha, on its peer, and on its peer in f32."""
    peer, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(settings))
    ours = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="fmha", experts_implementation="eager", dtype=torch.bfloat16
    )
    for path, parameter in ours.named_parameters():
        if path.endswith("sinks"):
            torch.nn.init.normal_(parameter, mean=2)
    theirs = copy.deepcopy(ours.to(DEVICE).eval())
    theirs.set_attn_implementation(peer)
    assert (ours.config._attn_implementation, theirs.config._attn_implementation) == ("fmha", peer)
    return ours, theirs, copy.deepcopy(theirs).float()


def assert_as_accurate(ours, theirs, exact):
    error, peer_error = ((logits.float() - exact).abs().max().item() for logits in (ours, theirs))
    assert error <= 2 * peer_error


def batch(padding=None):
    tokens = torch.randint(1, 64, (2, PROMPT + STEPS + 1)).to(DEVICE)
    kept = torch.ones_like(tokens[:, :PROMPT])
    if padding:
        kept[1, {"left": slice(11), "right": slice(-11, None)}[padding]] = 0
    return tokens, kept


def generated_logits(model, tokens, kept, **options):
    """Each step's logits, with the choice of tokens forced so that models cannot part ways."""
    result = model.generate(
        tokens[:, :PROMPT],
        attention_mask=kept,
        max_new_tokens=STEPS + 1,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda b, so_far: [tokens[b, len(so_far)].item()],
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(result.logits)


@torch.no_grad()
@pytest.mark.parametrize("padding", [None, "right"])
@pytest.mark.parametrize("name", MODELS)
def test_prefill(name, padding):
    tokens, kept = batch(padding)
    logits = [model(tokens[:, :PROMPT], attention_mask=kept).logits for model in models(name)]
    assert_as_accurate(*(each[kept.bool()] for each in logits))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("name", MODELS)
def test_generation(name, padding, cache):
    inputs, options = batch(padding), {"cache_implementation": cache, "disable_compile": True}
    assert_as_accurate(*(generated_logits(model, *inputs, **options) for model in models(name)))


@needs_gpu
def test_generation_from_compiled_graphs():
    ours, *peers = models("llama")
    inputs = batch("left")
    logits = generated_logits(ours, *inputs, cache_implementation="static")
    assert_as_accurate(logits, *(generated_logits(peer, *inputs) for peer in peers))


@torch.no_grad()
def test_a_model_compiles_whole():
    ours, *_ = models("gemma2")
    tokens, kept = batch("left")
    inputs = {"input_ids": tokens[:, :PROMPT], "attention_mask": kept, "use_cache": False}
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    assert torch.equal(compiled(**inputs).logits, ours(**inputs).logits)


@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_with_a_position_bias(additive):
    q, k, bias = random(1, 2, 3, 64), random(1, 2, 37, 64), random(1, 37, 3, 2).transpose(1, 3)
    kept = random(1, 1, 3, 37) > 0
    hiding = torch.where(kept, 0, -torch.inf)
    out, _ = attend(None, q, k, k, hiding if additive else kept, position_bias=bias)
    q, k = q[0].transpose(0, 1), k[0].transpose(0, 1)
    assert_matches(out[0], None, q, k, k, bias=(bias + hiding)[0])


def test_heads_of_512():
    q, k = random(1, 2, 3, 512), random(1, 1, 37, 512)
    kept = random(1, 1, 3, 37) > 0
    out, _ = attend(None, q, k, -k, kept)
    q, k = q[0].transpose(0, 1), k[0].transpose(0, 1)
    assert_matches(out[0], None, q, k, -k, bias=torch.where(kept[0], 0, -torch.inf))


@pytest.mark.parametrize("name", ["dropout", "output_attentions", "cache", "never_heard_of"])
def test_refusals(name):
    q = random(1, 2, 3, 64)
    with pytest.raises(NotImplementedError, match=f"^{name} "):
        attend(None, q, q, q, None, **{name: 1})


def one_sequence(*tensors):
    return (each[0].transpose(0, 1) for each in tensors)


@torch.no_grad()
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_an_f32_model_under_autocast(name):
    ours, _, exact = models(name)
    tokens, _ = batch()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        logits = [model(tokens).logits for model in (ours.float(), exact)]
    assert_as_accurate(*logits, exact(tokens).logits)


def test_f32_without_autocast_is_refused():
    q = random(1, 2, 3, 64).float()
    with pytest.raises(TypeError, match=r"^query has type torch.float32.*torch.autocast$"):
        attend(None, q, q, q, None)


def test_f32_queries_and_keys_take_the_type_of_the_values():
    q, k, v = random(3, 1, 2, 5, 64, dtype=torch.float16)
    out, _ = attend(None, q.float(), k.float(), v, None, is_causal=False)
    assert_matches(out[0], None, *one_sequence(q, k, v))


def test_heads_of_any_width():
    q, k, v = random(1, 2, 3, 20), random(1, 1, 37, 20), random(1, 1, 37, 12)
    out, _ = attend(None, q, k, v, None, is_causal=False)
    assert_matches(out[0], None, *one_sequence(q, k, v))


def test_queries_that_a_batch_shares():
    q, k = random(1, 2, 3, 64), random(2, 2, 37, 64)
    out, _ = attend(None, q, k, k, None, is_causal=False)
    assert_matches(out[1], None, *one_sequence(q, k[1:], k[1:]))


def test_a_sink_for_each_query():
    q, k, sinks = random(1, 2, 3, 64), random(1, 1, 37, 64), random(1, 2, 3, 1) + 4
    out, _ = attend(None, q, k, -k, None, is_causal=False, sinks=sinks)
    q, k = one_sequence(q, k)
    for row in range(3):
        rows = slice(row, row + 1)
        assert_matches(out[0, rows], None, q[rows], k, -k, sinks=sinks[0, :, row, 0])


def test_indices_hide_the_other_keys():
    q, k = random(1, 2, 2, 64), random(1, 1, 37, 64)
    kept = torch.arange(37, device=DEVICE).expand(1, 1, 2, 37) != 9
    out, _ = attend(None, q, k, -k, kept, indices=ints([[[3, 9, 36], [-1, 0, 5]]]))
    bias = torch.full((2, 37), -torch.inf, device=DEVICE)
    bias[0, [3, 36]] = bias[1, [0, 5]] = 0
    assert_matches(out[0], None, *one_sequence(q, k, -k), bias=bias)


def test_with_no_eager_function_to_follow_no_mask_is_causal():
    q, k = random(2, 1, 2, 20, 64)
    out, _ = attend(None, q, k, -k, None, sliding_window=WINDOW)
    assert_matches(out[0], None, *one_sequence(q, k, -k), causal=True, window_size=(WINDOW - 1, 0))


@torch.no_grad()
def test_a_mask_enters_a_compiled_layer():
    ours, *_ = models("llama")
    tokens, kept = batch("left")
    inputs = {"input_ids": tokens[:, :PROMPT], "attention_mask": kept, "use_cache": False}
    wanted = ours(**inputs).logits
    ours.model.layers[0].compile(backend="eager", fullgraph=True)
    assert torch.equal(ours(**inputs).logits, wanted)


@torch.no_grad()
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_plain_prompt_needs_no_mask(cache, monkeypatch):
    ours, *_ = models("llama")
    calls, launch = [], _launch.attention
    monkeypatch.setattr(_launch, "attention", lambda call, out: calls.append(call) or launch(call))
    generated_logits(ours, *batch(), cache_implementation=cache, disable_compile=True)
    assert (calls[0].causal, calls[0].mask, calls[0].bias) == (True, None, None)


@torch.no_grad()
@pytest.mark.parametrize("padding", [None, "left", "right"])
def test_windows_and_padding_need_no_mask_of_queries_by_keys(padding, monkeypatch):
    ours, *_ = models("gemma3_text")
    calls, launch = [], _launch.attention
    monkeypatch.setattr(_launch, "attention", lambda call, out: calls.append(call) or launch(call))
    tokens, kept = batch(padding)
    ours(tokens[:, :PROMPT], attention_mask=kept)
    assert [(call.causal, call.window_left) for call in calls] == [(True, WINDOW - 1), (True, -1)]
    shapes = [None if call.mask is None else call.mask.shape for call in calls]
    assert shapes == [padding and (2, 1, 1, PROMPT)] * 2
    assert all(call.bias is None for call in calls)


@torch.no_grad()
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_continuous_batching_gives_the_greedy_tokens(name, monkeypatch):
    ours, _, exact = models(name)
    calls, launch = [], _launch.attention
    monkeypatch.setattr(_launch, "attention", lambda call, out: calls.append(call) or launch(call))
    prompts = [torch.randint(1, 64, (length,)).tolist() for length in (PROMPT, 3, 17)]
    results = ours.generate_batch(
        prompts,
        generation_config=transformers.GenerationConfig(
            max_new_tokens=4, do_sample=False, eos_token_id=-1
        ),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            num_blocks=16, max_batch_tokens=32
        ),
        progress_bar=False,
    )
    assert ours.config._attn_implementation == "fmha"
    assert any(call.cu_seqlens_q is not None and len(call.k) > len(call.q) for call in calls)
    assert sorted(result.prompt_ids for result in results.values()) == sorted(prompts)
    for result in results.values():
        chosen = torch.tensor(result.generated_tokens, device=DEVICE)
        whole = torch.tensor([result.prompt_ids + result.generated_tokens], device=DEVICE)
        logits = exact(whole).logits[0, -5:-1]
        shortfall = logits.amax(1) - logits.gather(1, chosen[:, None])[:, 0]
        assert len(chosen) == 4 and shortfall.max() <= 0.1 * logits.std()  # Only near-ties differ.
