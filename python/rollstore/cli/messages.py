"""All that the command line prints goes through `echo`. Errors and warnings are single lines, in its own words."""

from __future__ import annotations

import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from rollstore.cli.spelling import respelled
from rollstore.errors import FormatError
from rollstore.terminal import printable

# What the library raises on purpose, like Gymnasium's own errors, with a message that stands alone.
_EXPLAINED = (ValueError, TypeError, OSError, ImportError)
_ARGUMENT = re.compile(r"(?:expected |--)?([a-z_-]+)(?::|\[| must | or | and | '|=)")


def echo(*lines: object, err: bool = False) -> None:
    """Print each as one line of plain text, whatever a file has put into it."""
    click.echo("\n".join(map(printable, lines)), err=err)


@contextmanager
def in_one_line(root: click.Context) -> Iterator[None]:
    """Report what a subcommand raises or warns of. The exit code is 1, 2 for wrong usage, or 130 after Ctrl-C."""

    def warn(message: Warning | str, *where: Any) -> None:
        echo(f"warning: {_line(root, message)}", err=True)

    def fail(text: str, code: int) -> NoReturn:
        echo(f"error: {text}", err=True)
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
                echo(*traceback.format_exc().rstrip().split("\n"), err=True)
                root.exit(130 if isinstance(error, KeyboardInterrupt) else 1)
            if isinstance(error, KeyboardInterrupt):
                fail(f"interrupted{f'; {error}' if error.args else ''}", 130)
            if str(error) and (isinstance(error, _EXPLAINED) or type(error).__module__ == "gymnasium.error"):
                fail(_line(root, error), 2 if _is_usage(root, error) else 1)
            fail(f"{type(error).__name__}: {_line(root, error)} (rollstore --traceback ... shows where)", 1)


def _options(root: click.Context) -> dict[str, click.Option]:
    """The subcommand's, by their Python names."""
    if not root.invoked_subcommand or not isinstance(root.command, click.Group):
        return {}
    command = root.command.get_command(root, root.invoked_subcommand)
    parameters = command.params if command else []
    return {str(option.name): option for option in parameters if isinstance(option, click.Option)}


def _is_usage(root: click.Context, error: BaseException) -> bool:
    """The library refuses an argument with a message that begins with its name, or with those that conflict."""
    match = _ARGUMENT.match(str(error))
    is_refusal = isinstance(error, ValueError | TypeError) and not isinstance(error, FormatError)
    return bool(is_refusal and match and match[1].replace("-", "_") in _options(root))


def _line(root: click.Context, message: object) -> str:
    """The first paragraph, which leaves out a worker's traceback."""
    paragraph = str(message).strip().partition("\n\n")[0]
    return respelled(" ".join(paragraph.split()), _options(root))
