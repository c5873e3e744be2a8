"""Finds the envs, policies, noises, tasks and functions that arguments name."""

from __future__ import annotations

import json
import operator
import os
import re
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import gymnasium

from rollstore import policies
from rollstore.errors import FormatError
from rollstore.policies.noise import Noise

_REFERENCE = re.compile(r"(?P<module>[\w.]+|.+\.py):(?P<name>[^\W\d][\w.]*)")
_NOISES = {"gaussian": policies.GaussianNoise, "ou": policies.OrnsteinUhlenbeckNoise, "epsilon": policies.EpsilonGreedy}


def find(text: str) -> Any:
    """The object that `module:name` or `file.py:name` names."""
    match = _REFERENCE.fullmatch(text)
    if match is None:
        raise ValueError(f"expected module:name or file.py:name, got {text!r}")
    module = _import(match["module"])
    try:
        return operator.attrgetter(match["name"])(module)
    except AttributeError:
        raise ImportError(f"{match['module']} has nothing named {match['name']!r}") from None


def _import(name: str) -> Any:
    """Import a file, or a module that may lie in the working folder. Workers inherit the path that this extends."""
    file = Path(name).expanduser().resolve() if name.endswith(".py") else None
    if file is not None and not file.is_file():
        raise FileNotFoundError(f"there is no file {name}")
    if (folder := str(file.parent) if file else os.getcwd()) not in sys.path:
        sys.path.insert(0, folder)
    module = import_module(file.stem if file else name)
    if file is not None and Path(getattr(module, "__file__", None) or "").resolve() != file:
        raise ImportError(f"{name} cannot be imported, because another module is called {file.stem}: rename the file")
    return module


def env(text: str) -> Any:
    """An id, which as in Gymnasium may follow the module that registers it, or what makes an env."""
    module, colon, name = text.rpartition(":")
    if not colon:
        return text
    _import(module)
    if _REFERENCE.fullmatch(text) and name not in gymnasium.registry:
        return find(text)
    return f"{Path(module).stem if module.endswith('.py') else module}:{name}"


def _is_reference(text: str) -> bool:
    return _REFERENCE.fullmatch(text) is not None and not Path(text).exists()


def is_checkpoint(text: str) -> bool:
    return text != "random" and not _is_reference(text)


def policy(text: str, model: str | None = None, vecnormalize: str | None = None, **loading: Any) -> Any:
    """Random actions, the user's own object, or a checkpoint, which `loading` goes to."""
    if text == "random":
        return None
    if _is_reference(text):
        found = find(text)
        return found() if isinstance(found, type) else found
    network = None if model is None else find(model)
    if network is not None and (isinstance(network, type) or not hasattr(network, "state_dict")):
        network = network()
    return policies.load(text, model=network, vecnormalize=False if vecnormalize == "none" else vecnormalize, **loading)


def noise(text: str) -> Noise:
    """An exploration noise from its kind and size, such as gaussian:0.1."""
    kind, _, size = text.partition(":")
    if kind in _NOISES and size:
        made: Noise = _NOISES[kind](float(size))
        return made
    raise ValueError(f"expected gaussian:SIGMA, ou:SIGMA or epsilon:PROBABILITY, got {text!r}")


def tasks(text: str) -> Any:
    """The list in a JSON file, or the user's own iterable, or what a function without arguments returns."""
    if _is_reference(text):
        found = find(text)
        return found() if callable(found) else found
    try:
        return json.loads(Path(text).expanduser().read_bytes())
    except ValueError as error:
        raise FormatError(f"tasks: expected {text} to hold a JSON list ({error})") from error
