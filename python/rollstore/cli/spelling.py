"""The library's messages name Python keywords. This spells them as a command's flags."""

from __future__ import annotations

import ast
import re
import shlex
from collections.abc import Mapping

import click

_LITERAL = r"""True\b|False\b|None\b|\d+(?:\.\d+)?\b|'[^']*'|"[^"]*"|\[[^\]]*\]"""
_KEYWORD = re.compile(rf"(?<![\w/.=-])([a-z_]+)=({_LITERAL}|\.\.\.|(?=[\s,.;:)]|$))")
# What is inside another call's parentheses is not the command's.
_CALL_OR_KEYWORD = re.compile(rf"\w\([^()]*\)|{_KEYWORD.pattern}")
_OWN_CALL = re.compile(r"rs\.(?:policies\.load|collect|evaluate|save|export)\((?:[\w.]+, )*([a-z_]+=[^()]*)\)")
# Values that the command line spells in its own way.
_SPECIAL = {
    "info=True": "--whole-info",
    "step_timeout=None": "--step-timeout 0",
    "vecnormalize=False": "--vecnormalize none",
    "extras=[]": "--no-extras",
    "annotations=[]": "--no-annotations",
}


def respelled(text: str, options: Mapping[str, click.Option]) -> str:
    """With `overwrite=True` as `--overwrite`, and `done='truncated'` as `--done truncated`."""

    def spell(match: re.Match[str]) -> str:
        if match[1] not in options:
            return match[0]
        return _SPECIAL.get(match[0]) or _flags(options[match[1]], match[2]) or match[0]

    text = _OWN_CALL.sub(r"\1", text)
    return _CALL_OR_KEYWORD.sub(spell, text).replace("rs.convert", "rollstore convert")


def _flags(option: click.Option, literal: str) -> str | None:
    """What gives an option this value, if anything does."""
    flag = option.opts[0]
    if literal in ("", "..."):
        return flag
    try:
        value = ast.literal_eval(literal)
    except (ValueError, SyntaxError):
        return f"{flag} {literal}"
    if value is None:
        return f"no {flag}"
    if option.is_flag:
        if value:
            return flag
        return next(iter(option.secondary_opts), f"no {flag}")
    if option.multiple and isinstance(value, list):
        return " ".join(f"{flag} {shlex.quote(str(item))}" for item in value)
    if isinstance(value, list):
        return None
    return f"{flag} {shlex.quote(str(value))}"
