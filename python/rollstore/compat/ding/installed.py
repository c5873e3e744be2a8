"""What calls into an installed DI-engine have in common."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rollstore.errors import FormatError
from rollstore.policies.checkpoints.ding.config import Config


def is_installed() -> bool:
    """Whether DI-engine can be imported."""
    return importlib.util.find_spec("ding") is not None


def easy_dict(settings: Mapping[str, Any]) -> Any:
    """A copy of nested dicts whose keys are also attributes, as DI-engine expects its configs."""
    return importlib.import_module("easydict").EasyDict(settings)


@contextlib.contextmanager
def refused_on_failure(config: Config, what: str) -> Iterator[None]:
    """Say which config DI-engine fails on. It checks little, so its errors are of any type, and often bare."""
    try:
        yield
    except FormatError:
        raise
    except Exception as error:
        message = f"{config.name}: DI-engine's own {what} fails with these settings and weights ({error!r})"
        if not config.trusted:
            message += ". If it needs the file's import_names, pass trust=True"
        raise ValueError(message) from error


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators that DI-engine draws from, and put them back afterwards."""
    state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed % 2**32)
            yield
    finally:
        np.random.set_state(state)
