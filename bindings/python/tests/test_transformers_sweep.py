"""A sample of `python -m sweep`, with one model for each way in which a model may differ."""

import pytest
import transformers
from transformers import masking_utils

from plain import DEVICE
from sweep.verdict import Verdict, judge

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot use fmha")

TEXT = {"whole", "future", "right_padded", "left_padded"}
GENERATES = TEXT | {"generated", "generated_padded"}
# The verdict, and trials that must not have been skipped.
SAMPLE = {
    # These add the mask to scores of their own.
    "bloom": (Verdict.UNUSED, GENERATES),
    "xglm": (Verdict.UNUSED, GENERATES),
    "mpt": (Verdict.UNUSED, GENERATES),
    # Their decoders' layers do not say that they are causal.
    "pegasus_x": (Verdict.AGREES, GENERATES),
    "nllb-moe": (Verdict.AGREES, GENERATES),
    # Its layers say that they are causal, and are not.
    "phi4_multimodal_vision": (Verdict.AGREES, {"whole"}),
    # Its last layers take only the last queries.
    "gemma4_text": (Verdict.AGREES, GENERATES | {"last_logits", "generated_static"}),
    # It has a sink for each query.
    "inkling2_text": (Verdict.AGREES, GENERATES | {"under_autocast"}),
    # It passes indices.
    "deepseek_v32": (Verdict.AGREES, GENERATES),
    # It joins the mask to one for compressed entries.
    "deepseek_v4": (Verdict.AGREES, GENERATES),
    # It picks some layers from a table of implementations.
    "git": (Verdict.UNUSED, TEXT),
}


@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_model_agrees_with_eager_attention(model_type):
    if model_type == "inkling2_text" and transformers.__version__ == "5.17.0":
        pytest.skip("this release has no Inkling 2")
    wanted, trials = SAMPLE[model_type]
    verdict, detail = judge(model_type, DEVICE, has_kernel=True)
    assert verdict == wanted, detail
    assert trials <= set(detail.split())


def test_the_sweep_finds_a_lost_causal_mask(monkeypatch):
    masks = transformers.AttentionMaskInterface._global_mapping
    monkeypatch.setitem(masks, "fmha", masking_utils.sdpa_mask)
    verdict, detail = judge("llama", DEVICE, has_kernel=False)
    assert verdict == Verdict.WRONG
    assert "future: ValueError: off by" in detail
