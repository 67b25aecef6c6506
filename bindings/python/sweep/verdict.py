"""Puts one model type through the trials, on fmha and on eager attention."""

import copy
import enum
from typing import Any

import torch
from torch import Tensor

from sweep import tiny, trials
from sweep.kernel import intercepted
from sweep.shrink import Recipe

_F32_SHARE = 1e-3


class Verdict(enum.Enum):
    AGREES = "agrees"
    UNUSED = "agrees, but never calls fmha"
    REFUSED = "refused at load"
    UNBUILT = "could not be built or run on eager attention"
    WRONG = "WRONG"


@torch.no_grad()
def judge(model_type: str, device: torch.device, has_kernel: bool) -> tuple[Verdict, str]:
    """The text names the trials that passed, or says what failed."""
    try:
        recipe, on_cpu = _on_eager(model_type)
        eager = on_cpu if device.type == "cpu" else copy.deepcopy(on_cpu).to(device)
        exact = _run(trials.whole, eager)
    except Exception as error:
        return Verdict.UNBUILT, _describe(error)
    try:
        ours = tiny.build(model_type, "fmha", recipe).to(device)
    except Exception as error:
        is_clear = 'does not support attn_implementation="fmha"' in str(error)
        return Verdict.REFUSED if is_clear else Verdict.WRONG, _describe(error)

    passed, faults = [], []
    with intercepted(has_kernel) as calls:
        for trial in (*trials.EXACT, *trials.ROUNDED):
            if trial in trials.ROUNDED and not calls:
                continue
            try:
                if eager is not on_cpu:  # On a GPU, one bad index would end the whole sweep.
                    _run(trial, on_cpu)
                wanted = exact if trial is trials.whole else _run(trial, eager)
            except Exception:  # The model has no such use.
                continue
            try:
                got = _run(trial, ours)
                if trial in trials.ROUNDED:
                    _check_as_accurate(got, wanted, exact)
                else:
                    _check_close(got, wanted)
                passed.append(trial.__name__)
            except Exception as error:
                faults.append(f"{trial.__name__}: {_describe(error)}")
    if faults:
        return Verdict.WRONG, "; ".join(faults)
    return Verdict.AGREES if calls else Verdict.UNUSED, " ".join(passed)


def _on_eager(model_type: str) -> tuple[Recipe, Any]:
    """The first recipe that works, and its model."""
    errors = []
    for recipe in Recipe:
        try:
            tiny.check_size(model_type, recipe)
            model = tiny.build(model_type, "eager", recipe)
            _run(trials.whole, model)
            return recipe, model
        except Exception as error:
            errors.append(error)
            if "required positional" in str(error):  # No size would help.
                break
    raise errors[0]


def _run(trial: trials.Trial, model: Any) -> Tensor:
    torch.manual_seed(0)  # Some models draw random numbers even in inference.
    out = trial(model)
    if not out.isfinite().any() or out.isnan().any():
        raise ValueError("the output is not finite")
    return out.where(out.abs() < 1e30, 0)  # Some rule out tokens with the lowest number.


def _check_close(got: Tensor, wanted: Tensor) -> None:
    error, largest = (got - wanted).abs().max(), wanted.abs().max()
    if got.shape != wanted.shape or not error <= _F32_SHARE * largest:
        raise ValueError(f"off by {error:.2g}, where the largest output is {largest:.2g}")


def _check_as_accurate(got: Tensor, eager: Tensor, exact: Tensor) -> None:
    # Medians, since a rounding may send a few tokens to other experts.
    error, eager_error = ((each - exact).abs().median() for each in (got, eager))
    if not error <= 3 * eager_error:
        raise ValueError(f"typically off by {error:.2g}, and eager attention by {eager_error:.2g}")


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
