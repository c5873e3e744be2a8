"""Errors and warnings as single lines, in the command line's words."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from rollstore.errors import FormatError

# What the library raises on purpose, like Gymnasium's own errors, with a message that stands alone.
_EXPLAINED = (ValueError, TypeError, OSError, ImportError)
_ARGUMENT = re.compile(r"(?:expected |--)?([a-z_-]+)(?::|\[| must | or | and | '|=)")
_KEYWORD = re.compile(r"(?<![\w/.=-])([a-z_]+)=(?:True\b|'([\w-]+)'|(?=[\s,]|$))")


@contextmanager
def in_one_line(root: click.Context) -> Iterator[None]:
    """Report what a subcommand raises or warns of. The exit code is 1, 2 for wrong usage, or 130 after Ctrl-C."""

    def warn(message: Warning | str, *where: Any) -> None:
        click.echo(f"warning: {_line(root, message)}", err=True)

    def fail(text: str, code: int) -> NoReturn:
        click.echo(f"error: {text}", err=True)
        root.exit(code)

    with warnings.catch_warnings():
        warnings.showwarning = warn  # type: ignore[assignment]
        try:
            yield
        except (click.exceptions.Exit, BrokenPipeError):
            raise
        except click.UsageError as error:
            command = (error.ctx or root).command_path
            fail(f"{' '.join(error.format_message().split()).rstrip('.')} (see {command} --help)", 2)
        except (KeyboardInterrupt, Exception) as error:
            if root.params["traceback"]:
                raise
            if isinstance(error, KeyboardInterrupt):
                fail(f"interrupted{f'; {error}' if error.args else ''}", 130)
            if str(error) and (isinstance(error, _EXPLAINED) or type(error).__module__ == "gymnasium.error"):
                fail(_line(root, error), 2 if _is_usage(root, error) else 1)
            fail(f"{type(error).__name__}: {_line(root, error)} (rollstore --traceback ... shows where)", 1)


def _flags(root: click.Context) -> dict[str | None, str]:
    name = root.invoked_subcommand
    command = root.command.get_command(root, name) if name and isinstance(root.command, click.Group) else None
    return {option.name: option.opts[0] for option in command.params} if command else {}


def _is_usage(root: click.Context, error: BaseException) -> bool:
    """The library refuses an argument with a message that begins with its name, or with those that conflict."""
    match = _ARGUMENT.match(str(error))
    is_refusal = isinstance(error, ValueError | TypeError) and not isinstance(error, FormatError)
    return bool(is_refusal and match and _flags(root).get(match[1].replace("-", "_"), "").startswith("--"))


def _line(root: click.Context, message: object) -> str:
    """The first paragraph, which leaves out a worker's traceback, with `overwrite=True` spelled `--overwrite`."""
    text = " ".join(str(message).strip().partition("\n\n")[0].split())
    flags = _flags(root)

    def spell(match: re.Match[str]) -> str:
        flag = flags.get(match[1], "")
        return f"{flag} {match[2] or ''}".rstrip() if flag.startswith("--") else match[0]

    return _KEYWORD.sub(spell, text).replace("rs.convert", "rollstore convert")
