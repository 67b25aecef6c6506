"""Loads the builds of fmha and the peers, and finds their versions."""

import importlib
import importlib.metadata
import importlib.util
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
from torch import Tensor

from results import OURS, describe_failure
from timing import Calls

# Each peer's module, and the distribution that brings it.
PACKAGES = {
    "cudnn": ("torch", "torch"),
    "fa2": ("torch", "torch"),
    "fa2-cache": ("flash_attn", "flash-attn"),
    "fa3": ("fa3_fwd_interface", "fa3-fwd"),
    "fa3-paged": ("flash_attn_interface", "tokenspeed-fa3"),
    "flashinfer": ("flashinfer", "flashinfer-python"),
    "flashmla": ("flash_mla", "sgl-flash-mla"),
    "fmha_v2": ("flashinfer", "flashinfer-python"),
}


class Libraries:
    """What a run times. A peer that cannot be loaded is in `missing`, and not in `peers`."""

    def __init__(self, peers: Iterable[str], beside: Mapping[str, Path]) -> None:
        """Raises ValueError if there is no GPU, or if a build of fmha cannot be loaded."""
        if not torch.cuda.is_available():
            raise ValueError("timing needs a GPU, and PyTorch finds none")
        try:
            self.builds = {OURS: importlib.import_module(OURS)}
        except ImportError as failure:
            raise ValueError(f"cannot import the package fmha: {failure}") from None
        self.versions = {"PyTorch": str(torch.__version__), OURS: _installed_version(OURS)}
        for name, folder in beside.items():
            self.builds[name] = _load_build(folder)
            self.versions[name] = f"(fmha in {folder})"

        self.peers: dict[str, ModuleType] = {}
        self.missing: dict[str, str] = {}
        for name in peers:
            try:
                module = importlib.import_module(PACKAGES[name][0])
                self.versions[name] = _peer_version(name)
                self.peers[name] = module
            except Exception as failure:  # A package with native code fails to load in many ways.
                package, distribution = PACKAGES[name]
                is_absent = isinstance(failure, ModuleNotFoundError) and failure.name == package
                why = f"{distribution} is not installed" if is_absent else describe_failure(failure)
                self.missing[name] = why

    def ours(self, attend: Callable[[ModuleType], Tensor]) -> Calls:
        """A call for each build. `attend` is given the build's package."""
        return {name: partial(attend, package) for name, package in self.builds.items()}


def card() -> str:
    """The GPU's name."""
    return str(torch.cuda.get_device_name())


def driver() -> str:
    """The version of NVIDIA's driver."""
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, check=True, timeout=30)
        return answer.stdout.split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown"


def _peer_version(name: str) -> str:
    if name == "cudnn":
        number = torch.backends.cudnn.version()
        if number is None:
            raise ImportError("this PyTorch has no cuDNN")
        return f"{number // 10000}.{number // 100 % 100}.{number % 100}"
    if name == "fa2":
        return "(PyTorch's)"
    distribution = PACKAGES[name][1]
    return f"({distribution} {_installed_version(distribution)})"


def _installed_version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "of unknown version"


def _load_build(folder: Path) -> ModuleType:
    """Imports the package in an unpacked wheel, and leaves `import fmha` as it was.

    The build registers no operators, since their names are taken. It needs none here: only traced
    calls go through PyTorch's dispatcher, and eager or captured ones reach its own native module.
    """
    file = folder.resolve() / OURS / "__init__.py"
    spec = importlib.util.spec_from_file_location(OURS, file)
    if not file.is_file() or spec is None or spec.loader is None:
        raise ValueError(f"{folder} is not an unpacked wheel: it has no fmha/__init__.py")
    installed = _forget_modules()
    try:
        package = sys.modules[OURS] = importlib.util.module_from_spec(spec)
        ignore = dict.fromkeys(("define", "impl", "register_fake"), mock.DEFAULT)
        with mock.patch.multiple(torch.library, **ignore):
            spec.loader.exec_module(package)
    except ImportError as failure:
        raise ValueError(f"cannot import fmha from {folder}: {failure}") from None
    finally:
        _forget_modules()
        sys.modules.update(installed)
    return package


def _forget_modules() -> dict[str, ModuleType]:
    """Takes fmha's modules out of `sys.modules`, and returns them."""
    names = [name for name in sys.modules if name.partition(".")[0] == OURS]
    return {name: sys.modules.pop(name) for name in names}
