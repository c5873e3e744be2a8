"""Reads what `torch.save` wrote, running its code only if it is trusted."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch

from rollstore import unpickling
from rollstore.errors import FormatError


def untrusted(name: object, content: str) -> FormatError:
    """The error for a file whose `content` is not on the allow-list."""
    return FormatError(f"{name} holds {content}, which could run code. If you trust the file, pass trust=True")


def read_saved(file: IO[bytes], name: object, *, trust: bool = False) -> Any:
    """What `torch.save` wrote, with its tensors on the CPU."""
    try:
        if trust:
            return torch.load(file, map_location="cpu", weights_only=False)
        return unpickling.read_torch(file, torch.from_numpy)
    except unpickling.Refused as error:
        raise untrusted(name, f"the Python object {error.name}") from None
    except (ImportError, AttributeError) as error:
        raise FormatError(f"{name} is damaged, or needs code that is not here: {error}") from error
    except Exception as error:  # A damaged pickle can end in any exception at all.
        raise FormatError(
            f"{name} is damaged, or is no torch checkpoint, torch.export program or Stable-Baselines3 zip"
        ) from error


def read_checkpoint(path: Path, *, trust: bool = False) -> Mapping[str, Any]:
    """The dict in a torch checkpoint."""
    with path.open("rb") as file:
        return as_checkpoint(read_saved(file, path, trust=trust), path)


def as_checkpoint(saved: Any, path: Path) -> Mapping[str, Any]:
    if not isinstance(saved, Mapping):
        raise FormatError(f"{path}: expected a dict of weights, got {type(saved).__name__}")
    return saved


def is_state_dict(value: object) -> bool:
    """Whether ``value`` maps names to tensors."""
    return isinstance(value, Mapping) and all(
        isinstance(key, str) and isinstance(item, torch.Tensor) for key, item in value.items()
    )
