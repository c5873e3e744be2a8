"""Other libraries' checkpoints, recognised by content and read as policies."""

from __future__ import annotations

import os
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from rollstore.arguments import flag
from rollstore.errors import FormatError, wrong_file
from rollstore.policies.checkpoints.locate import locate
from rollstore.policies.checkpoints.omnisafe import load_offline, load_omnisafe
from rollstore.storage.folder import local_path

if TYPE_CHECKING:
    import torch

    from rollstore.policies.base import Policy


def load(
    path: str | os.PathLike[str],
    *,
    model: torch.nn.Module | None = None,
    vecnormalize: str | os.PathLike[str] | Literal[False] | None = None,
    activation: torch.nn.Module | str | None = None,
    trust: bool = False,
) -> Policy:
    """Read another library's checkpoint as a policy that gives the env's actions.

    The observation normalizer stays as it was saved. The network's output, before it is scaled or clipped to the env's
    bounds, is the extra `policy_action`. Checkpoints load onto the CPU, whichever device saved them.

    None of the file's code runs, [unless you trust it](policies.md#trust).

    Args:
        path: The checkpoint. Its format is recognised from the content. The suffix may be left out, and a folder with
            one checkpoint stands for that checkpoint.
        model: The network that a state dict or a DI-engine checkpoint belongs to. The weights go into a copy of it.
        vecnormalize: A Stable-Baselines3 model's `VecNormalize` file, or False for none. By default it is
            [looked for beside the zip](policies.md#stable-baselines3).
        activation: A DI-engine DQN's activation, which its weights do not show: a module, or a name such as "relu".
            By default it is read from the experiment's config.
        trust: Let the file run its code, as one with a class of your own or a whole pickled module needs to.

    Raises:
        FileNotFoundError: There is no checkpoint at `path`, or a file that it needs is missing.
        FormatError: The file is damaged, is of another kind, or needs `trust=True`. The message says which.
    """
    trust = flag("trust", trust)
    file = locate(local_path(path))
    members = _zip_members(file)
    is_sb3 = "policy.pth" in members
    is_program = not members.isdisjoint({"archive_format", "serialized_exported_program.json"})
    is_script = "constants.pkl" in members
    if vecnormalize is not None and not is_sb3:
        raise ValueError(f"vecnormalize= is for Stable-Baselines3 zips, and {file} is not one")
    if model is not None and (is_sb3 or is_program or is_script):
        raise ValueError(f"{file} holds its own network: leave out model=")
    if activation is not None and (is_sb3 or is_program or is_script or model is not None):
        raise ValueError("activation= is for a DI-engine DQN checkpoint without model=: leave it out")
    if is_sb3:
        from rollstore.policies.checkpoints.sb3 import load_sb3

        return load_sb3(file, vecnormalize, trust)
    if is_program:
        from rollstore.policies.checkpoints.exported import ExportedPolicy

        return ExportedPolicy(file.name, file.read_bytes(), trust)
    if is_script:
        return _load_script(file, trust)
    if {"parameters", "parameter_list"} <= members:
        raise FormatError(
            f"{file} is from stable-baselines 2, for TensorFlow: load it there, and pass a function that calls predict"
        )
    with file.open("rb") as opened:
        if cause := wrong_file(opened.read(100)):
            raise FormatError(f"{file} is {cause}")
    return _load_weights(file, model, activation, trust)


def _load_script(file: Path, trust: bool) -> Policy:
    import torch

    from rollstore.policies.checkpoints.network import NetworkPolicy
    from rollstore.policies.checkpoints.weights import untrusted

    jit: Any = torch.jit
    if not hasattr(jit, "load"):
        raise FormatError(f"{file} is a TorchScript archive: save the module with torch.export, or use an older torch")
    if not trust:
        raise untrusted(file, "a TorchScript program")
    try:
        module = jit.load(file, map_location="cpu")
    except RuntimeError as error:
        raise FormatError(f"{file} is damaged, or torch {torch.__version__} cannot read it: {error}") from error
    return NetworkPolicy(module, name=file.name, act_scale=True)


def _load_weights(
    file: Path, model: torch.nn.Module | None, activation: torch.nn.Module | str | None, trust: bool
) -> Policy:
    import torch

    from rollstore.policies.checkpoints.network import NetworkPolicy
    from rollstore.policies.checkpoints.weights import as_checkpoint, read_saved

    with file.open("rb") as opened:
        saved = read_saved(opened, file, trust=trust)
    if model is None and isinstance(saved, torch.nn.Module):
        return NetworkPolicy(saved, name=file.name, act_scale=True)
    checkpoint = as_checkpoint(saved, file)
    is_offline = model is None and set(checkpoint) in ({"actor"}, {"vae"})
    if activation is not None and (is_offline or "pi" in checkpoint):
        raise ValueError(f"{file} is an OmniSafe checkpoint, whose config names its activation: leave out activation=")
    if is_offline:
        return load_offline(file, checkpoint)
    if "pi" not in checkpoint:
        from rollstore.policies.checkpoints.ding import load_network

        return load_network(file, checkpoint, model, activation)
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
