"""One module gives every warning, at the user's own line."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from rollstore.notices import Notice

ROOT = Path(__file__).parent.parent
SOURCES = {
    file.relative_to(ROOT).as_posix(): file.read_text("utf-8")
    for file in [*ROOT.glob("python/**/*.py"), *ROOT.glob("rust/*/src/**/*.rs")]
    if file.name != "notices.py"
}
WARNS = re.compile(r"warnings\.warn|from warnings import|\.warning\(|PyErr::warn|PyErr_Warn")


def test_no_other_module_warns():
    assert "rust/bindings/src/lib.rs" in SOURCES
    assert [name for name, text in SOURCES.items() if WARNS.search(text)] == []


def test_every_notice_is_given_somewhere():
    text = "\n".join(SOURCES.values())
    assert [name for name in Notice.__members__ if f"Notice.{name}." not in text and f'"{name}"' not in text] == []


def add_a_float64(folder):
    buffer = rs.ReplayBuffer(8, spaces.Box(0, 1, (1,)), spaces.Discrete(2))
    buffer.add(np.array([0.1]), 0, 0.0, np.array([0.5]), False, False)


def collect_an_unseen_info(folder):
    rs.collect("CartPole-v1", None, folder / "data", steps=5, info=["misspelt"], progress=False)


@pytest.mark.parametrize("program", [add_a_float64, collect_an_unseen_info])
def test_a_warning_points_at_the_users_line(program, tmp_path):
    with pytest.warns(UserWarning) as caught:
        program(tmp_path)
    lines, first = inspect.getsourcelines(program)
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, first + len(lines) - 1)]
