"""Late imports of the packages that come with an extra."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {module}, which comes with an extra: pip install 'rollstore[{extra}]' ({error})",
            name=error.name,
        ) from error
