"""The kinds of value that options take, and the options that several commands share."""

from __future__ import annotations

import ast
import contextlib
import functools
import json
import re
import sys
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from rollstore.progress import ALWAYS
from rollstore.storage.codecs import Jpeg, Video, VideoCodec

Command = TypeVar("Command", bound=Callable[..., Any])
PATH = click.Path(path_type=Path, readable=False)
_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_MOST = 1 << 63


def count(text: str) -> int:
    """A whole number, also as 100,000, 100_000 or 1e5."""
    if re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", text):
        raise ValueError(f"a point does not part thousands: expected {text.replace('.', '')}, got {text!r}")
    with contextlib.suppress(InvalidOperation):
        number = Decimal(text.replace(",", "") if _IN_THOUSANDS.fullmatch(text) else text)
        if 0 <= number < _MOST and number == int(number):
            return int(number)
    raise ValueError(f"expected a whole number that is not negative, got {text!r}")


def _is_one_number(text: str) -> bool:
    """Whether its commas can only part thousands. Nobody writes 000 or 050 in a list."""
    return _IN_THOUSANDS.fullmatch(text) is not None and ",0" in text


def counts(text: str) -> int | list[int]:
    """One count, or several with commas between them, and perhaps one after them."""
    if "," not in text or _is_one_number(text):
        return count(text)
    parts = text.removesuffix(",").split(",")
    if _IN_THOUSANDS.fullmatch(text) and len(set(parts)) > 1:
        raise ValueError(
            f"{text} has two meanings: write {text.replace(',', '')} for a total, "
            f"or end it with a comma for a count for each env"
        )
    return [count(part) for part in parts]


def _entries(text: str) -> dict[str, Any]:
    if text.lstrip().startswith("{") and isinstance(whole := _value(text), dict):
        return whole
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise ValueError(f"expected KEY=VALUE or a JSON object, got {text!r}")
    return {key: _value(value)}


def _value(text: str) -> Any:
    """A literal as JSON or Python writes it, or else the text itself. True and false may have any case."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if _is_one_number(text):
        return count(text)
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError):
            return parse(text)
    return text


def dict_option(flag: str, metavar: str, help: str) -> Callable[[Command], Command]:
    """An option that is repeated to build a dict. It is None if it is not given."""

    def join(ctx: click.Context, option: click.Parameter, parts: tuple[dict[str, Any], ...]) -> dict[str, Any] | None:
        return {key: value for part in parts for key, value in part.items()} or None

    return click.option(flag, type=_entries, multiple=True, callback=join, metavar=metavar, help=f"{help} Repeatable.")


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Several options as one decorator, listed in this order."""

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace what is at PATH, once the new one is complete.")
progress = click.option(
    "--progress/--no-progress",
    default=None,
    callback=lambda ctx, option, shown: sys.stderr.isatty() if shown is None else shown and ALWAYS,
    help="Show a progress bar.  [default: on a terminal]",
)
_picture_codecs = [
    click.option("--jpeg", type=click.IntRange(1, 100), metavar="QUALITY", help="Store pictures as JPEG, with loss."),
    click.option("--size", nargs=2, type=count, metavar="HEIGHT WIDTH", help="With --jpeg: resize them."),
    click.option("--video", type=click.Choice(get_args(VideoCodec)), help="Store pictures as video, with loss."),
]


def picture_codecs(command: Any) -> Any:
    """Options that take the place of the command's `compress`."""

    @functools.wraps(command)
    def with_codec(*args: Any, jpeg: int | None, size: Any, video: Any, **given: Any) -> Any:
        if (jpeg and video) or (size and not jpeg):
            raise click.UsageError("expected one of --jpeg and --video, and --size only with --jpeg")
        return command(
            *args, **given | ({"compress": Jpeg(jpeg, size) if jpeg else Video(video)} if jpeg or video else {})
        )

    return together(*_picture_codecs)(with_codec)


encoding = together(
    click.option("--compress", is_flag=True, help="Compress large fields, such as images, without loss."),
    picture_codecs,
    dict_option("--dtypes", "FIELD=DTYPE", "Narrow a field on purpose, as in obs=float32."),
)
