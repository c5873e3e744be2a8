"""Runs code in a new interpreter, for what would end or change the test's own."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

TESTS = Path(__file__).parent


def run_script(folder, text, *arguments):
    """Returns what it printed. It must exit with 0."""
    (folder / "script.py").write_text(dedent(text))
    path = os.pathsep.join([str(TESTS), str(TESTS / "collection"), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "script.py", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, f"exit code {done.returncode}: {done.stderr}"
    return done.stdout
