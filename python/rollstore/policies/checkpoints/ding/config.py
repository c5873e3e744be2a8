"""DI-engine's pair of configs, from a file or from dicts."""

from __future__ import annotations

import math
import runpy
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from rollstore.errors import FormatError
from rollstore.policies.checkpoints.ding.source import ADVICE, Unread, read_variables


@dataclass(frozen=True)
class Config:
    """Looks settings up by dotted name: in ``main`` first, as DI-engine merges the two.

    Attributes:
        trusted: Whether the modules that it names may be imported.
    """

    main: Mapping[str, Any]
    create: Mapping[str, Any]
    name: str = "input_cfg"
    trusted: bool = False

    def get(self, key: str, default: Any = None, *, unread: bool = False) -> Any:
        """A setting, or ``default`` if it is absent or None. ``unread`` lets an Unread through."""
        for value in (self.main, self.create):
            found: Any = value
            for part in key.split("."):
                self._refuse_unread(key, found)
                found = found.get(part) if isinstance(found, Mapping) else None
            if found is not None:
                if not unread:
                    self._refuse_unread(key, found)
                return found
        return default

    def count(self, key: str, default: int) -> int:
        """A setting that is a whole number from 1 up."""
        value = self.get(key, default)
        if not _is_number(value) or not 1 <= value < 2**63 or value != int(value):
            raise self.error(key, "a whole number from 1 up")
        return int(value)

    def fraction(self, key: str, default: float | None) -> float:
        """A setting that is a number from 0 to 1."""
        value = self.get(key, default)
        if not _is_number(value) or not 0 <= value <= 1:
            raise self.error(key, "a number from 0 to 1")
        return float(value)

    def number(self, key: str, default: float) -> float:
        """A setting that is a finite number from 0 up."""
        value = self.get(key, default)
        if not _is_number(value) or not 0 <= value < math.inf:
            raise self.error(key, "a number from 0 up")
        return float(value)

    def flag(self, key: str, *, default: bool = False) -> bool:
        """A setting that is True or False."""
        value = self.get(key, default)
        if value not in (True, False):
            raise self.error(key, "True or False")
        return bool(value)

    def error(self, key: str, expected: str) -> ValueError:
        """The exception for a setting with a wrong value."""
        return ValueError(f"{self.name}: expected {key} to be {expected}, got {self.get(key)!r}")

    def section(self, key: str) -> dict[str, Any]:
        """All the settings under ``key``, from both configs. Some may be Unread."""
        return {
            **Config({}, self.create, self.name).get(key, {}),
            **Config(self.main, {}, self.name).get(key, {}),
        }

    def _refuse_unread(self, key: str, value: object) -> None:
        if isinstance(value, Unread):
            raise FormatError(f"{self.name}, line {value.node.lineno}: {key} depends on `{value!r}`. {ADVICE}")


def read_config(path: Path, *, trust: bool = False) -> Config:
    """The ``main_config`` and ``create_config`` of a Python file, which is run only with ``trust``."""
    variables = runpy.run_path(str(path), run_name=path.stem) if trust else read_variables(path)
    for name in ("main_config", "create_config"):
        value = variables.get(name)
        if isinstance(value, Unread):
            raise FormatError(f"{path}, line {value.node.lineno}: {name} is `{value!r}`. {ADVICE}")
        if not isinstance(value, dict):
            raise FormatError(f"{path}: expected it to set {name} to a dict, got {value!r}")
    return Config(variables["main_config"], variables["create_config"], str(path), trusted=trust)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
