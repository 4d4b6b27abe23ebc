"""Save and load a model with its settings."""

import dataclasses
import os
import pickle
import re
import zipfile
from pathlib import Path
from typing import TypedDict, cast

import torch
from torch import Tensor

from .model import Seq2Seq, Settings

FORMAT = 2


class _Checkpoint(TypedDict):
    format: int
    settings: dict[str, object]
    state: dict[str, Tensor]


def _partial(path: Path) -> Path:
    return path.with_name(f"{path.name}.{os.getpid()}.partial")


def check_writable(path: Path) -> None:
    """So that a bad path fails before training, not after it."""
    if path.is_dir():
        raise ValueError(f"the checkpoint must be a file, but {path} is a directory")
    path.parent.mkdir(parents=True, exist_ok=True)
    _partial(path).touch()
    _partial(path).unlink()


def save(model: Seq2Seq, path: Path) -> None:
    """An earlier file at `path` stays whole until the new one is complete."""
    saved = {"format": FORMAT, "settings": dataclasses.asdict(model.settings), "state": model.state_dict()}
    try:
        with _partial(path).open("wb") as file:
            torch.save(saved, file)
            file.flush()
            os.fsync(file.fileno())
        _partial(path).replace(path)
    finally:
        _partial(path).unlink(missing_ok=True)


def _from_format_1(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """In format 1 the decoder's parts belong to the model itself."""
    in_decoder = {re.sub(r"^(attention|attentional_state)\.", r"decoder.\g<0>", name): x for name, x in state.items()}
    return {re.sub(r"^cell\.", "decoder.cells.0.", name): x for name, x in in_decoder.items()}


def _read(path: Path) -> _Checkpoint:
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("it is not a file of torch.save, or has been cut short")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it holds pickled objects, such as a whole model") from None
    if not isinstance(saved, dict) or set(saved) != {"format", "settings", "state"}:
        raise ValueError("it does not hold a format, settings and a state")
    if saved["format"] not in (1, FORMAT):
        raise ValueError(f"it has format {saved['format']}, and this version reads formats 1 and {FORMAT}")
    return cast(_Checkpoint, saved)


def load(path: Path) -> Seq2Seq:
    try:
        saved = _read(path)
        model = Seq2Seq(Settings(**saved["settings"]))  # type: ignore[arg-type]
        model.load_state_dict(_from_format_1(saved["state"]) if saved["format"] == 1 else saved["state"])
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a checkpoint of the train command: {error}") from None
    return model
