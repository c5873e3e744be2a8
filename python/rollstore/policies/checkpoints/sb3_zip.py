"""Builds the network in a Stable-Baselines3 zip. Only the entries that acting needs are unpickled."""

from __future__ import annotations

import base64
import importlib
import io
import json
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from rollstore import unpickling
from rollstore.errors import FormatError
from rollstore.policies.checkpoints.weights import read_saved, untrusted

# Where the classes are that a zip may name: they build networks, and do nothing else.
_NETWORK_MODULES = re.compile(
    r"stable_baselines3\.(common|dqn|sac|td3)\.policies|stable_baselines3\.common\.torch_layers"
    r"|sb3_contrib\.(ars|crossq|qrdqn|tqc|common\.maskable|common\.recurrent)\.policies"
    r"|torch\.nn\.modules\.(activation|linear)"
)
_FOR_TRAINING = ("optimizer_class", "optimizer_kwargs", "device")


class SavedModel:
    """A model's zip.

    Attributes:
        entries: The algorithm's attributes as the zip has them: as JSON, or else as a pickle inside JSON.
    """

    def __init__(self, file: Path, trust: bool) -> None:
        self.file = file
        self._trust = trust
        try:
            with zipfile.ZipFile(file) as archive:
                self.entries: dict[str, Any] = dict(json.loads(archive.read("data")))
                self._weights = archive.read("policy.pth")
        except (KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
            raise FormatError(f"{file} is damaged, or is no Stable-Baselines3 model: {error}") from error

    def get(self, name: str) -> Any:
        """An entry's value, or None if the zip lacks it."""
        entry = self.entries.get(name)
        if not (isinstance(entry, dict) and ":serialized:" in entry):
            return entry
        try:
            return _with_classes(unpickling.loads(base64.b64decode(entry[":serialized:"]), inert=True))
        except ImportError as error:
            raise ModuleNotFoundError(f"{self.file} needs a package: pip install sb3-contrib") from error
        except Exception as error:  # A stand-in may fail in any way to do what the pickle asks of the real class.
            if not self._trust:
                found = error.name if isinstance(error, unpickling.Refused) else "objects that are not plain data"
                raise untrusted(self.file, f"{found} in its {name}") from error
        try:
            return pickle.loads(base64.b64decode(entry[":serialized:"]))
        except Exception as error:  # Unpickling can raise anything.
            raise FormatError(f"{self.file}: cannot read its {name} ({type(error).__name__}: {error})") from error

    def network(self) -> Any:
        """The policy with its weights. The algorithm's own `load` would also reseed the global generators."""
        kind = self.get("policy_class")
        spaces = self.get("observation_space"), self.get("action_space")
        options = self.get("policy_kwargs")
        weights = read_saved(io.BytesIO(self._weights), self.file, trust=self._trust)
        try:
            options = {name: value for name, value in options.items() if name not in _FOR_TRAINING}
            if self.entries.get("use_sde"):
                options["use_sde"] = True
            if not any(base.__name__ == "ARSPolicy" for base in kind.__mro__):  # It has no optimizer.
                options["lr_schedule"] = lambda _: 0.0
            with torch.random.fork_rng(devices=[]):
                network = kind(*spaces, **options)
            network.load_state_dict(weights)
        except Exception as error:  # The classes check few of their arguments.
            raise FormatError(f"Stable-Baselines3 cannot build the network in {self.file}: {error!r}") from error
        return network


def _with_classes(value: Any) -> Any:
    """`value` with the real class for each network's that it names. Any other stand-in is refused."""
    if isinstance(value, dict):
        return {key: _with_classes(item) for key, item in value.items() if key not in _FOR_TRAINING}
    if type(value) in (list, tuple):
        return type(value)(map(_with_classes, value))
    if isinstance(value, unpickling.Inert):
        raise unpickling.Refused("an object is not on the allow-list", value.name)
    if not (isinstance(value, type) and issubclass(value, unpickling.Inert)):
        return value
    module, _, name = str(value.name).rpartition(".")
    if _NETWORK_MODULES.fullmatch(module):
        found = vars(importlib.import_module(module)).get(name)
        if isinstance(found, type) and issubclass(found, torch.nn.Module) and found.__module__ == module:
            return found
    raise unpickling.Refused("a class is not on the allow-list", value.name)
