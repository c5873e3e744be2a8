"""Finds the checkpoint file that a path stands for."""

from __future__ import annotations

import re
from pathlib import Path

_SUFFIXES = (".pt", ".pt2", ".pth", ".pth.tar", ".zip")


def locate(path: Path) -> Path:
    """The file at ``path``, at ``path`` plus a usual suffix, or the natural choice in a folder."""
    if path.is_file():
        return path
    completed = [file for suffix in _SUFFIXES if (file := Path(f"{path}{suffix}")).is_file()]
    if path.is_dir() and (chosen := _choose(path)):
        return chosen
    if len(completed) == 1:
        return completed[0]
    folder = path if path.is_dir() else path.parent
    names = ", ".join(str(file.relative_to(folder)) for file in _checkpoints(folder))
    if path.is_dir() and names:
        raise ValueError(f"{path} holds several checkpoints; name one of: {names}")
    hint = f"; its folder holds: {names}" if names else ""
    raise FileNotFoundError(f"no checkpoint at {path}{hint}")


def _choose(folder: Path) -> Path | None:
    """An OmniSafe run's last epoch, a DI-engine experiment's best, or the only checkpoint."""
    files = _checkpoints(folder)
    epochs = {int(match[1]): file for file in files if (match := re.fullmatch(r"epoch-(\d+)\.pt", file.name))}
    if epochs:
        return epochs[max(epochs)]
    best = [file for file in files if file.name == "ckpt_best.pth.tar"] or files
    return best[0] if len(best) == 1 else None


def _checkpoints(folder: Path) -> list[Path]:
    places = (folder / "torch_save", folder / "ckpt", folder)
    found = (sorted(file for file in place.glob("[!.]*") if file.name.endswith(_SUFFIXES)) for place in places)
    return next(filter(None, found), [])
