"""The one schema and metadata of several sources that are copied into a dataset."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, chain
from typing import Any

import numpy as np

from rollstore._core import __version__
from rollstore.storage import spaces
from rollstore.storage.access import task_texts
from rollstore.storage.buffer import ReplayBuffer
from rollstore.storage.dataset import Dataset
from rollstore.storage.schema import Schema
from rollstore.storage.spaces import Json

Range = Callable[[], tuple[Any, Any]]  # Gives the least and the greatest values that a source has.


def merged_schema(sources: Sequence[Dataset | ReplayBuffer], extras: Sequence[str] | None) -> Schema:
    """Their schema, with only these extras. A space that `convert` had to guess gives way to a known one."""
    schemas = [_keeping(source._schema, extras) for source in sources]
    statistics = cache(lambda number, key: sources[number].statistics([key])[key])  # type: ignore[union-attr]

    def range_of(number: int, key: str) -> Range:
        return lambda: (statistics(number, key)["min"], statistics(number, key)["max"])

    is_converted = [isinstance(source, Dataset) and "source" in source.metadata for source in sources]
    for name, key in (("observation_space", "obs"), ("action_space", "action")):
        ranges = [range_of(number, key) if guessed else None for number, guessed in enumerate(is_converted)]
        common = _common([schema.about[name] for schema in schemas], ranges)
        if common:
            schemas = [Schema(schema.about | {name: common}) for schema in schemas]
    for number, other in enumerate(schemas):
        difference = schemas[0].difference(other)
        if difference:
            if "_space" in difference and (is_converted[0] or is_converted[number]):
                difference += ". rs.convert takes observation_space= and action_space="
            raise ValueError(f"cannot merge source {number} with the first: {difference}")
    # The space of a dataset's extra may have been taken from its values, as an annotation's is.
    merged = []
    for name in schemas[0].extras:
        each = [dict(schema.about["extras"])[name] for schema in schemas]
        ranges = [range_of(n, name) if isinstance(source, Dataset) else None for n, source in enumerate(sources)]
        common = _common(each, ranges)
        if not common:
            found = ", ".join(dict.fromkeys(str(spaces.from_json(space)) for space in each))
            raise ValueError(f"cannot merge {name}: expected one space, got {found}. extras= names those to keep")
        merged.append([name, common])
    return Schema(schemas[0].about | {"extras": merged})


def _common(each: list[Json], ranges: list[Range | None]) -> Json | None:
    """A space for the values of all these, if they differ only in what was guessed. `ranges` is None where none was."""
    first = next((space for space, found in zip(each, ranges, strict=True) if found is None), each[0])
    if all(space == first for space in each):
        return first
    if first["type"] in ("Dict", "Tuple"):
        members = [dict(s["spaces"] if s["type"] == "Dict" else enumerate(s.get("spaces", ()))) for s in [first, *each]]
        if any(own.keys() != members[0].keys() for own in members):
            return None
        parts = {
            key: _common([own[key] for own in members[1:]], [found and _member(found, key) for found in ranges])
            for key in members[0]
        }
        joined = [list(part) for part in parts.items()] if first["type"] == "Dict" else list(parts.values())
        return first | {"spaces": joined} if all(parts.values()) else None
    if any(
        space["type"] in ("Dict", "Tuple") or (space["type"] == "Text") != (first["type"] == "Text") for space in each
    ):
        return None
    is_guess = [found is not None and _could_be_guessed(space) for space, found in zip(each, ranges, strict=True)]
    known = [space for space, guess in zip(each, is_guess, strict=True) if not guess]
    if any(space != known[0] for space in known):
        return None
    if first["type"] == "Text":
        charset = "".join(sorted(set(chain(*(space["charset"] for space in each)))))
        return first | {"min_length": 0, "max_length": max(space["max_length"] for space in each), "charset": charset}
    if any(spaces.leaf_layout(space) != spaces.leaf_layout(first) for space in each):
        return None
    if not known and all(space["type"] == "Discrete" for space in each):
        start = min(space["start"] for space in each)
        return first | {"start": start, "n": max(space["start"] + space["n"] for space in each) - start}
    if known and (bounds := spaces.bounds_of(spaces.from_json(known[0]))):
        found = [values() for values, guess in zip(ranges, is_guess, strict=True) if values and guess]
        if all(np.all(bounds[0] <= low) and np.all(high <= bounds[1]) for low, high in found):
            return known[0]
    dtype, shape = spaces.leaf_layout(first)
    return spaces.array_json("space", shape, dtype) if all(space["type"] == "Box" for space in known) else None


def _member(found: Range, key: Any) -> Range:
    return lambda: (found()[0][key], found()[1][key])


def _could_be_guessed(space: Json) -> bool:
    if space["type"] == "Box":
        return space == spaces.array_json("space", space["shape"], space["dtype"])
    return space["type"] in ("Discrete", "Text")


def _keeping(schema: Schema, names: Sequence[str] | None) -> Schema:
    """The schema with only these extras. None leaves out just a cost that was reserved and never given."""
    if names is None:
        names = list(schema.extras)
    if not all(name in schema.extras for name in names):
        raise ValueError(f"extras: expected a list of names among {list(schema.extras)}, got {names!r}")
    extras = [[name, space] for name, space in schema.about["extras"] if name in names]
    about: Json = schema.about | {"extras": extras, "optional_cost": False}
    kept = {field.name for field in Schema(about).fields}
    return Schema(about | {"dtypes": {name: dtype for name, dtype in about["dtypes"].items() if name in kept}})


def merged_metadata(sources: Sequence[Dataset | ReplayBuffer]) -> tuple[dict[str, Any], list[int]]:
    """The entries that all sources agree on, with their policies in one list, and where each one's start in it."""
    each = [source.metadata if isinstance(source, Dataset) else {} for source in sources]
    merged = {key: value for key, value in each[0].items() if all(other.get(key) == value for other in each)}
    # A copy is not the run that `resume=True` could complete, and is written by today's versions.
    merged = {key: value for key, value in merged.items() if key not in ("collect", "versions")}
    merged["saved_from"] = [
        {"path": _name_of(source), "metadata": {key: value for key, value in metadata.items() if key != "saved_from"}}
        for source, metadata in zip(sources, each, strict=True)
    ]
    earlier = _earlier_versions(each)
    if earlier:
        merged["earlier_versions"] = earlier
    if not any(isinstance(metadata.get("policies"), list) for metadata in each):
        return merged, [0] * len(sources)
    # Views of one dataset share its entries.
    lists: dict[object, list[Any]] = {}
    origins = []
    for source, metadata in zip(sources, each, strict=True):
        named = metadata["policies"] if isinstance(metadata.get("policies"), list) else []
        origins.append((source.path or id(source), repr(named)))
        policies = lists.setdefault(origins[-1], list(named))
        policies += [{"name": "unknown"}] * (int(source._raw_table()["policy"].max(initial=0)) + 1 - len(policies))
    starts = dict(zip(lists, accumulate(map(len, lists.values()), initial=0), strict=False))
    return merged | {"policies": list(chain(*lists.values()))}, [starts[origin] for origin in origins]


def _earlier_versions(each: Sequence[dict[str, Any]]) -> list[str]:
    """The other releases that wrote these steps, through any number of copies. The changelog's corrections apply."""
    found: list[Any] = []
    for metadata in each:
        if isinstance(metadata.get("versions"), dict):
            found.append(metadata["versions"].get("rollstore"))
        if isinstance(metadata.get("earlier_versions"), list):
            found += metadata["earlier_versions"]
    return sorted({version for version in found if isinstance(version, str)} - {__version__})


def _name_of(source: Dataset | ReplayBuffer) -> str | None:
    """Without the folders above it, which are nobody else's business."""
    return None if source.path is None else source.path.name


def merged_tasks(sources: Sequence[Dataset | ReplayBuffer]) -> tuple[list[str], list[int]]:
    """Their tasks in one list, and where each one's start in it. Sources with equal tasks share them."""
    each = [tuple(task_texts(source)) for source in sources]
    if not any(each):
        return [], [0] * len(sources)
    # Episodes may have numbers for which no task is stored.
    sizes = dict.fromkeys(each, 0)
    for source, texts in zip(sources, each, strict=True):
        sizes[texts] = max(sizes[texts], len(texts), int(source._raw_table()["task"].max(initial=-1)) + 1)
    starts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
    merged = [text for texts, size in sizes.items() for text in (*texts, *["null"] * (size - len(texts)))]
    return merged, [starts[texts] for texts in each]
