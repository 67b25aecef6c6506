"""Tests run on a GPU if there is one, and otherwise on CPU tensors through the emulator."""

import pytest
import torch

from fmha import _launch, _native
from plain import DEVICE


@pytest.fixture(autouse=True, scope="session")
def emulator():
    if DEVICE.type == "cpu":
        _launch.gpus[DEVICE] = _native.Gpu.emulated()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
