"""Other projects' collectors under their own names and arguments: `omnisafe`, `openrl`, `ding` and `qlib`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollstore.compat import ding, omnisafe, openrl, qlib

__all__ = ["ding", "omnisafe", "openrl", "qlib"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
