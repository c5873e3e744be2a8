"""A dataset's description, as a dict for scripts and as text for people."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rollstore.cli import episodes
from rollstore.cli.messages import echo
from rollstore.storage.access import field_codecs, field_sizes, schema_of, stored_bytes
from rollstore.storage.codecs import described
from rollstore.storage.dataset import Dataset
from rollstore.storage.spaces import Json, leaf_layout
from rollstore.terminal import printable

_MOST_SOURCES = 5
_USUAL = {"clip_actions": True, "shares": 1, "frame_stack": 1, "seed_episodes": True}
_SHOWN_ELSEWHERE = {("collect", "seed"), ("collect", "policy")}
_SHOWN_AS = {"shares": "workers"}


def describe(data: Dataset) -> dict[str, Any]:
    """What `info --json` prints. The spaces stay in their stored form: making them would import Gymnasium."""
    table, about = data.episodes, schema_of(data).about
    whole = episodes.whole(table)
    return {
        "path": str(data.path),
        "env": episodes.env_name(data),
        **_figures(table, np.ones_like(whole), whole),
        "ends": {end: int((table["end"] == end).sum()) for end in ("terminated", "truncated", "cut")},
        "bytes": stored_bytes(data),
        "observation_space": about["observation_space"],
        "action_space": about["action_space"],
        "reward_shape": about["reward_shape"],
        "extras": {name: space for name, space in about["extras"] if name in schema_of(data).extras},
        "dtypes": about["dtypes"],
        "info": about["info"],
        "fields": {
            name: {"codec": described(field_codecs(data)[name]), "bytes": size}
            for name, size in field_sizes(data).items()
        },
        "policies": [
            {"policy": number, "name": name, **_figures(table, table["policy"] == number, whole)}
            for number, name in episodes.policy_names(data).items()
        ],
        "metadata": data.metadata,
    }


def _figures(table: Mapping[str, Any], chosen: Any, whole: Any) -> dict[str, Any]:
    figures: dict[str, Any] = {
        "steps": int(table["length"][chosen].sum()),
        "episodes": int(chosen.sum()),
        "fragments": int((chosen & ~whole).sum()),
    }
    for key in (key for key in ("return", "cost", "length") if key in table):
        values = table[key][chosen & whole]
        figures[key] = dict.fromkeys(("mean", "std", "min", "max"))
        if len(values):
            with np.errstate(all="ignore"):
                std = values.std(ddof=1) if len(values) > 1 else None
                figures[key] = {"mean": values.mean(), "std": std, "min": values.min(), "max": values.max()}
    return figures


def print_json(value: Any) -> None:
    echo(*json.dumps(_plain(value), indent=2, default=str).split("\n"))


def _plain(value: Any) -> Any:
    """Lists for arrays, and null for the NaN and infinities that JSON lacks."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_dataset(data: Dataset, as_json: bool) -> None:
    facts = describe(data)
    if as_json:
        print_json(facts)
        return
    ends = ", ".join(f"{count:,} {end}" for end, count in facts["ends"].items() if count)
    rows = [
        ("dataset", facts["path"]),
        ("steps", f"{facts['steps']:,}"),
        ("episodes", f"{facts['episodes']:,}" + (f" ({ends})" if ends else "")),
        ("size", _size(facts["bytes"])),
        *([("env", facts["env"])] if facts["env"] else []),
        *_field_rows(facts),
        *_provenance_rows(facts["metadata"]),
    ]
    echo(*_aligned(rows, text_columns=2))
    if facts["policies"]:
        echo("", *_policy_table(facts))
    if facts["fragments"]:
        echo("", f"Fragments (cut, or of unknown start) left out of the returns and lengths: {facts['fragments']:,}")


def _size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.1f} {'kMGT'[power - 1]}B" if power else f"{count} bytes"


def _field_rows(facts: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    reward = {"type": "Box", "dtype": "float64", "shape": facts["reward_shape"], "low": "-inf", "high": "inf"}
    spaces = {"obs": facts["observation_space"], "action": facts["action_space"], "reward": reward, **facts["extras"]}
    for key, whole_space in spaces.items():
        for name, space in _leaves(key, whole_space):
            text = _space(space) + (f", stored as {facts['dtypes'][name]}" if name in facts["dtypes"] else "")
            stored = facts["fields"].get(name)
            yield name, f"{text}  ({stored['codec']}, {_size(stored['bytes'])})" if stored else text
    if facts["info"]:
        yield "info", "whole" if facts["info"] is True else ", ".join(facts["info"])


def _leaves(name: str, space: Json) -> Iterator[tuple[str, Json]]:
    if space["type"] in ("Dict", "Tuple"):
        for key, item in space["spaces"] if space["type"] == "Dict" else enumerate(space["spaces"]):
            yield from _leaves(f"{name}/{key}", item)
    else:
        yield name, space


def _space(space: Json) -> str:
    match space["type"]:
        case "Discrete":
            return f"Discrete({space['n']}" + (f", start={space['start']})" if space["start"] else ")")
        case "MultiDiscrete":
            return f"MultiDiscrete({_few(space['nvec'])})"
        case "MultiBinary":
            return f"MultiBinary({space['n']})"
        case "Text":
            return f"Text({space['min_length']} to {space['max_length']} characters)"
    dtype, shape = leaf_layout(space)
    bounded = (space["low"], space["high"]) != ("-inf", "inf") and dtype != "bool"
    bounds = f" from {_few(space['low'])} to {_few(space['high'])}" if bounded else ""
    return f"Box {dtype}{shape}{bounds}" if shape or bounded else dtype


def _few(numbers: Any) -> str:
    flat = np.asarray(numbers, object).reshape(-1)
    shown = ", ".join(f"{number:.4g}" if isinstance(number, float) else str(number) for number in flat[:6])
    return f"[{shown}{', ...' if len(flat) > 6 else ''}]" if isinstance(numbers, list) else shown


def _provenance_rows(metadata: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The conventional entries in words, and the user's own as they are."""
    for key, value in metadata.items():
        match key, value:
            case ("env" | "policies" | "versions", _):
                pass
            case "source", {"format": format, "path": path, "notes": list(notes)}:
                yield "converted", f"from {path or 'arrays'} ({format})"
                yield from (("note", str(note)) for note in notes)
            case "saved_from", list(sources) if all(isinstance(source, dict) for source in sources):
                yield from (
                    ("copied", f"from {source.get('path') or 'a buffer'}") for source in sources[:_MOST_SOURCES]
                )
                if len(sources) > _MOST_SOURCES:
                    yield "copied", f"from {len(sources) - _MOST_SOURCES} more"
            case (("collect" | "filter"), dict(arguments)):
                given = {name: item for name, item in arguments.items() if _is_worth_showing(key, name, item)}
                yield key, ", ".join(f"{_SHOWN_AS.get(name, name)}={item}" for name, item in given.items())
            case _:
                text = " ".join(str(value).split())
                yield key, text if len(text) <= 100 else f"{text[:97]}..."
    if isinstance(versions := metadata.get("versions"), dict):
        yield "versions", ", ".join(f"{name} {version}" for name, version in versions.items())


def _is_worth_showing(command: str, name: str, value: Any) -> bool:
    """Whether a recorded argument was given. The entries with a slash are only for `resume` to compare."""
    if "/" in name or (command, name) in _SHOWN_ELSEWHERE:
        return False
    if name in _USUAL:
        return bool(value != _USUAL[name])
    return bool(value) or (value == 0 and value is not False)


def _policy_table(facts: Mapping[str, Any]) -> list[str]:
    columns = {"return": ("return", "mean"), "std": ("return", "std"), "min": ("return", "min")}
    columns |= {"max": ("return", "max"), "cost": ("cost", "mean"), "length": ("length", "mean")}
    columns = {title: place for title, place in columns.items() if place[0] in facts}
    lines = {f"{policy['policy']} {policy['name']}": policy for policy in facts["policies"]}
    rows = [("policy", "steps", "episodes", *columns)]
    for label, line in (lines | ({"all": facts} if len(lines) > 1 else {})).items():
        values = (number(line[key][figure]) for key, figure in columns.values())
        rows.append((label, f"{line['steps']:,}", f"{line['episodes']:,}", *values))
    return _aligned(rows, text_columns=1)


def number(value: float | None) -> str:
    """A figure to about four digits."""
    if value is None:
        return "-"
    return f"{value:,.1f}" if 10 <= abs(value) < 1e9 else f"{value:.3g}"


def _aligned(rows: Sequence[Sequence[str]], *, text_columns: int) -> list[str]:
    rows = [[printable(cell) for cell in row] for row in rows]  # An escape is wider than its character.
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust if column < text_columns else str.rjust for column in range(len(widths))]
    lines = ("  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)) for row in rows)
    return [line.rstrip() for line in lines]
