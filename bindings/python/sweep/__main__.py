"""Runs the sweep: `python -m sweep [model_type ...]`. Fails if any model is wrong."""

import argparse
import collections
import os
import sys
import warnings

import torch

# Some default configs name a checkpoint on the Hub. This is read when transformers is imported.
os.environ["HF_HUB_OFFLINE"] = "1"

import transformers

from fmha import _launch, _native
from sweep.verdict import Verdict, judge


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m sweep", description=__doc__)
    parser.add_argument("model_types", nargs="*", help="by default, all")
    parser.add_argument(
        "--kernel",
        choices=["cuda", "emulator", "stand-in"],
        default="cuda" if torch.cuda.is_available() else "stand-in",
        help="the stand-in is plain PyTorch on the CPU, and tests all but the kernels",
    )
    options = parser.parse_args()
    device = torch.device("cuda" if options.kernel == "cuda" else "cpu")
    if options.kernel == "emulator":
        _launch.gpus[device] = _native.Gpu.emulated()
    # The comparison in f32 is too tight for TF32, which convolutions use by default.
    torch.backends.cudnn.allow_tf32 = False
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")

    counts: collections.Counter[Verdict] = collections.Counter()
    for model_type in options.model_types or sorted(transformers.CONFIG_MAPPING.keys()):
        verdict, detail = judge(model_type, device, has_kernel=options.kernel != "stand-in")
        counts[verdict] += 1
        print(f"{model_type}: {verdict.value}: {detail}", flush=True)

    print(f"\ntransformers {transformers.__version__}, kernel: {options.kernel}")
    for verdict in Verdict:
        print(f"{counts[verdict]:4} {verdict.value}")
    return int(counts[Verdict.WRONG] > 0)


sys.exit(main())
