"""What a test needs beyond rollstore: a user who lacks it skips the test, and CI fails it."""

import importlib
import os
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[3] / "shared"


def need(module):
    """An optional package."""
    if os.environ.get("CI"):
        return importlib.import_module(module)
    return pytest.importorskip(module)


def unavailable(reason):
    """Ends a test for which this machine lacks something, such as the right to make a namespace."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def shared_fixture(name):
    """The path of a file that may not be part of the repository, such as "public/cartpole.csv"."""
    if not SHARED.is_dir():
        pytest.skip(f"{name} is kept beside the repository, in ../shared")
    path = SHARED / "fixtures" / name
    if not path.exists():
        unavailable(f"../shared has no fixtures/{name}")
    return path
