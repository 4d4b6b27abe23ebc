"""Import modules of the released packages that `fuse` knows, which `make test-peers` installs without dependencies."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
import types
from unittest import mock

import pytest
import torch

_PACKAGES = "onmt", "eole", "joeynmt", "torchnlp", "speechbrain", "torchaudio", "espnet", "doctr", "yoyodyne"


def _unchanged[Decorated](decorated: Decorated) -> Decorated:
    return decorated


class _AnyClass(type):
    def __getattr__(cls, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return mock.MagicMock()


class _Absent(types.ModuleType):
    """Stands in for a dependency that is not installed, such as a tokeniser. No model or search uses it."""

    __path__: list[str] = []

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "LightningModule":  # yoyodyne's modules use nothing of it that a plain one lacks
            return torch.nn.Module
        if name == "_IS_TORCHAUDIO_EXT_AVAILABLE":
            return False
        if name == "typechecked":  # ESPnet's constructors are wrapped in it
            return _unchanged
        return _AnyClass(name, (), {"__init__": lambda *_, **__: None}) if name[0].isupper() else mock.MagicMock()


class _StandIns:
    """The last finder to be asked. It answers only the released packages' own imports."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_globals["__name__"].startswith(("importlib", "_frozen")):
            frame = frame.f_back
        asked_by_peer = frame.f_globals["__name__"].startswith(_PACKAGES)
        is_optional = name.startswith((*_PACKAGES, "flash_attn", "apex", "bitsandbytes", "fla", "awq", "vllm"))
        if is_optional or not asked_by_peer:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return _Absent(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        """There is nothing to run."""


def released(path: str, bare: int = 0) -> types.ModuleType:
    """The module at `path`, or a skip. The `__init__` files of its first `bare` packages are not run."""
    parts = path.split(".")
    if parts[0] not in sys.modules and importlib.util.find_spec(parts[0]) is None:
        pytest.skip(f"{parts[0]} is not installed: run make test-peers")
    for name in (".".join(parts[: count + 1]) for count in range(bare)):
        if name not in sys.modules:
            sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))  # type: ignore[arg-type]
    sys.modules.setdefault("torch.utils.tensorboard", _Absent("tensorboard"))  # JoeyNMT's, for logging
    sys.modules.setdefault("torchaudio._extension", _Absent("extension"))  # its binaries fit only a recent PyTorch
    os.environ.setdefault("SB_DISABLE_QUIRKS", "allow_tf32")  # or SpeechBrain's import enables TF32 for the process
    try:
        with (
            mock.patch.object(sys, "meta_path", [*sys.meta_path, _StandIns()]),
            mock.patch("torch.jit.script", _unchanged, create=True),  # eole's import needs it, and PyTorch dropped it
        ):
            return importlib.import_module(path)
    finally:
        for name in [name for name, module in sys.modules.items() if type(module) is _Absent]:
            del sys.modules[name]
