"""The files in tests/data/robot, with what their own loaders gave."""

import json
import shutil
from pathlib import Path

import numpy as np

import rollstore as rs

ROBOT = Path(__file__).parents[1] / "data/robot"


def expected(folder):
    return dict(np.load(folder / "expected.npz")), json.loads((folder / "expected.json").read_text())


def convert(source, path, format, **options):
    data = rs.convert(source, path / "data", progress=False, overwrite=True, **options)
    assert data.metadata["source"]["format"] == format
    return data


def notes(data):
    return " ".join(data.metadata["source"]["notes"])


def copied(name, path):
    return Path(shutil.copytree(ROBOT / name, path / "source"))
