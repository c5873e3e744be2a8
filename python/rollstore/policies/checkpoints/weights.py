"""Reads torch checkpoints without running their code."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch

from rollstore.errors import FormatError


def load_weights_only(file: IO[bytes], name: object) -> Any:
    """``torch.load`` onto the CPU, allowing only tensors and plain containers."""
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # On damaged input torch raises a dozen unrelated types.
        # torch's own message advises turning the protection off, so only the name is passed on.
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise FormatError(
                f"{name} holds the Python object {refused[1]}, and checkpoints are read "
                "weights-only. Save a state_dict() instead, or load the file yourself and pass "
                "the module as the policy"
            ) from None
        raise FormatError(
            f"{name} is damaged, or is no torch checkpoint, torch.export program or Stable-Baselines3 zip"
        ) from error


def read_checkpoint(path: Path) -> Mapping[str, Any]:
    """The dict in a torch checkpoint."""
    with path.open("rb") as file:
        checkpoint = load_weights_only(file, path)
    if not isinstance(checkpoint, Mapping):
        raise FormatError(f"{path}: expected a dict of weights, got {type(checkpoint).__name__}")
    return checkpoint


def is_state_dict(value: object) -> bool:
    """Whether ``value`` maps names to tensors."""
    return isinstance(value, Mapping) and all(
        isinstance(key, str) and isinstance(item, torch.Tensor) for key, item in value.items()
    )
