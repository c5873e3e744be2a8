"""Runs code in a new interpreter, for what would end or change the test's own."""

import subprocess
import sys
from textwrap import dedent


def run_script(folder, text, *arguments):
    """Returns what it printed. It must exit with 0."""
    (folder / "script.py").write_text(dedent(text))
    command = [sys.executable, "script.py", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, f"exit code {done.returncode}: {done.stderr}"
    return done.stdout
