"""Optional packages in tests: a user without one skips, CI fails."""

import importlib
import os

import pytest


def need(module):
    if os.environ.get("CI"):
        return importlib.import_module(module)
    return pytest.importorskip(module)
