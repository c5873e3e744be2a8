"""The `rollstore` command. Each subcommand parses its options and calls the Python function of the same job."""

from __future__ import annotations

import io
import sys
from importlib import import_module
from typing import Any

import click

from rollstore._core import __version__
from rollstore.cli.messages import in_one_line

# A command's module is imported only when it is used, so `info` waits for neither Gymnasium nor the formats.
_MODULES = {
    "collect": "running",
    "evaluate": "running",
    "info": "inspecting",
    "plot": "inspecting",
    "view": "inspecting",
    "convert": "exchanging",
    "export": "exchanging",
    "filter": "editing",
    "merge": "editing",
    "verify": "inspecting",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            ctx.fail(f"expected one of the commands {', '.join(_MODULES)}, got {cmd_name!r}")
        command: click.Command = getattr(import_module(f"rollstore.cli.{_MODULES[cmd_name]}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        with in_one_line(ctx):
            return super().invoke(ctx)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option("--traceback", is_flag=True, help="Show an error's whole traceback.")
@click.version_option(__version__, prog_name="rollstore", message="%(prog)s %(version)s")
def main(traceback: bool) -> None:
    """Run policies, keep the experience, and look after the datasets.

    \b
    rollstore collect Pendulum-v1 data/pendulum --steps 100000 --workers 2
    rollstore info data/pendulum
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # On Windows a pipe has a code page, which lacks most characters.
        sys.stdout.reconfigure(errors="backslashreplace")
