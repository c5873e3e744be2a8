"""Other libraries' checkpoints, recognised by content and read as policies."""

from __future__ import annotations

import os
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rollstore.errors import FormatError, wrong_file
from rollstore.policies.checkpoints.locate import locate
from rollstore.policies.checkpoints.omnisafe import load_offline, load_omnisafe

if TYPE_CHECKING:
    import torch

    from rollstore.policies.base import Policy


def load(
    path: str | os.PathLike[str],
    *,
    model: torch.nn.Module | None = None,
    vecnormalize: str | os.PathLike[str] | Literal[False] | None = None,
    trust: bool = False,
) -> Policy:
    """Read another library's checkpoint as a policy that gives the env's actions.

    The observation normalizer stays as it was saved. The network's output, before it is scaled or clipped to the env's
    bounds, is the extra `policy_action`. Checkpoints load onto the CPU, whichever device saved them.

    A `torch.export` program is code, and a Stable-Baselines3 zip is unpickled: load those two only from a source that
    you trust. The other [checkpoint formats](policies.md#checkpoints) are read weights-only.

    Args:
        path: The checkpoint. Its format is recognised from the content. The suffix may be left out, and a folder with
            one checkpoint stands for that checkpoint.
        model: The network that a state dict or a DI-engine checkpoint belongs to. The weights go into a copy of it.
        vecnormalize: A Stable-Baselines3 model's `VecNormalize` file, or False for none. By default it is
            [looked for beside the zip](policies.md#stable-baselines3).
        trust: Let the file run its code, if it cannot be read otherwise.

    Raises:
        FileNotFoundError: There is no checkpoint at `path`, or a file that it needs is missing.
        FormatError: The file is damaged or of another kind. The message says what to pass instead.
    """
    file = locate(Path(path).expanduser())
    members = _zip_members(file)
    is_sb3 = "policy.pth" in members
    is_program = not members.isdisjoint({"archive_format", "serialized_exported_program.json"})
    if vecnormalize is not None and not is_sb3:
        raise ValueError(f"vecnormalize= is for Stable-Baselines3 zips, and {file} is not one")
    if model is not None and (is_sb3 or is_program):
        raise ValueError(f"{file} holds its own network: leave out model=")
    if is_sb3:
        from rollstore.policies.checkpoints.sb3 import load_sb3

        return load_sb3(file, vecnormalize)
    if is_program:
        from rollstore.policies.checkpoints.exported import ExportedPolicy

        return ExportedPolicy(file)
    if "constants.pkl" in members:
        import torch

        cure = "pass torch.jit.load(path) as the policy" if hasattr(torch.jit, "load") else "use an older torch"
        raise FormatError(f"{file} is a TorchScript archive: save the module with torch.export, or {cure}")
    if {"parameters", "parameter_list"} <= members:
        raise FormatError(
            f"{file} is from stable-baselines 2, for TensorFlow: load it there, and pass a function that calls predict"
        )
    with file.open("rb") as opened:
        if cause := wrong_file(opened.read(100)):
            raise FormatError(f"{file} is {cause}")
    return _load_weights(file, model, trust)


def _load_weights(file: Path, model: torch.nn.Module | None, trust: bool) -> Policy:
    from rollstore.policies.checkpoints.weights import read_checkpoint

    checkpoint = read_checkpoint(file, trust=trust)
    if model is None and set(checkpoint) == {"actor"}:
        return load_offline(file, checkpoint)
    if "pi" not in checkpoint:
        from rollstore.policies.checkpoints.ding import load_network

        return load_network(file, checkpoint, model)
    if model is not None:
        raise ValueError(f"{file} is an OmniSafe checkpoint, which loads alone: leave out model=")
    return load_omnisafe(file, checkpoint)


def _zip_members(file: Path) -> set[str]:
    """The last part of each member's name; nothing for a file that is no whole zip archive."""
    try:
        with zipfile.ZipFile(file) as archive:
            return {name.rpartition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile:
        return set()
