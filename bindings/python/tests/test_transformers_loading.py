"""Models that fmha cannot serve are found as they load, even ones that no release has yet."""

import importlib.util
import sys

import pytest
import torch
import transformers

import fmha.transformers  # noqa: F401
from plain import DEVICE, assert_matches, random
from sweep import tiny

MODEL = """
import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

def eager_attention_forward(module, query, key, value, attention_mask, gain=1, **kwargs):
    return (query @ key.mT * {factor}).softmax(-1) @ value, None

class NovelAttention(torch.nn.Module):
    is_causal = True

    def forward(self, q, **kwargs):
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, eager_attention_forward
        )
        return attend(self, q, q, q, None, {keywords} **kwargs)[0]

class Novel(PreTrainedModel):
    config_class = PreTrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = NovelAttention()
        self.layer.config = config
        self.post_init()
"""
NOVELTIES = {
    "decay": {"keywords": "decay=0.9,"},
    "gain": {"factor": "gain"},
    "module.sinks": {"factor": "module.sinks"},
    r"\*\*kwargs": {"factor": "kwargs['gain']"},
}


@pytest.fixture
def novel(tmp_path, monkeypatch):
    def load(implementation, factor="1", keywords=""):
        path = tmp_path / f"{tmp_path.name}.py"
        path.write_text(MODEL.format(factor=factor, keywords=keywords))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        return module.Novel(transformers.PreTrainedConfig(attn_implementation=implementation))

    return load


@pytest.mark.parametrize("name", NOVELTIES)
def test_a_novelty_is_refused_by_name(novel, name):
    with pytest.raises(ValueError, match=rf'^Novel does not support .*"fmha".* takes {name}\.'):
        novel("fmha", **NOVELTIES[name])


def test_a_config_that_was_changed_directly_is_refused_at_the_call(novel):
    model = novel("eager", **NOVELTIES["decay"])
    model.config._attn_implementation = "fmha"
    with pytest.raises(NotImplementedError, match=r"^decay "):
        model.layer(random(1, 2, 3, 64))


def test_what_eager_attention_ignores_is_ignored(novel):
    q = random(1, 2, 3, 64)
    out = novel("fmha").layer(q, meant_for_others=q, sliding_window=1, scaling=0.01)
    q = q[0].transpose(0, 1)
    assert_matches(out[0], None, q, q, q, softmax_scale=0.01)


def test_every_way_to_load_refuses(tmp_path):
    model = tiny.build("minimax_m3_vl_text", "eager")
    model.save_pretrained(tmp_path)
    for load in (
        lambda: model.set_attn_implementation("fmha"),
        lambda: type(model).from_pretrained(tmp_path, attn_implementation="fmha"),
        lambda: tiny.build("minimax_m3_vl_text", "fmha"),
    ):
        with pytest.raises(ValueError, match='"fmha": its attention takes block_indices'):
            load()
    assert model.config._attn_implementation == "eager"


@torch.no_grad()
@pytest.mark.parametrize("name", ["bloom", "gpt_neo"])
def test_a_model_with_its_own_attention_says_that_it_stays_eager(name):
    with pytest.warns(UserWarning, match='cannot use fmha, and runs with .*"eager"'):
        ours = tiny.build(name, "fmha").to(DEVICE)
    assert ours.config._attn_implementation == "eager"
    tokens = torch.randint(4, 32, (1, 9), device=DEVICE)
    assert torch.equal(ours(tokens).logits, tiny.build(name, "eager").to(DEVICE)(tokens).logits)
