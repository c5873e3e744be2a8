"""The record of what a run is, and the one comparison that decides whether another run continues it.

A record is a flat dict of JSON values. A key is the name of an argument, or that name and a detail after a slash.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from rollstore.collection import fingerprints
from rollstore.collection.options import Options
from rollstore.policies.base import Policy

Record = dict[str, Any]

# Every other option is recorded. These say how a run is carried out or watched, and `info` is the store's.
_NOT_RECORDED = ("num_envs", "workers", "step_timeout", "arrays", "trust", "on_step", "reward_metric", "info")


def of_options(options: Options) -> Record:
    """The options that change what is stored for an episode."""
    record = {}
    for field in dataclasses.fields(options):
        if field.name not in _NOT_RECORDED:
            record[field.name] = fingerprints.describe(getattr(options, field.name))
    if options.noise is not None:
        record["noise"] = fingerprints.describe(without_addresses(repr(options.noise)))
    return record


def of_policies(policies: Sequence[Policy]) -> Record:
    contents = [f"the code and weights {fingerprints.digest(policy)}" for policy in policies]
    return of_policy_names([policy.name for policy in policies]) | {"policy/contents": contents}


def of_policy_names(names: Iterable[str]) -> Record:
    """A checkpoint is the same in another folder."""
    return {"policy": [re.sub(r"[^\s/]*/", "", name) for name in names]}


def of_envs(described: Iterable[dict[str, Any]]) -> Record:
    """From what `fingerprints.describe_env` says of each. How many there are of a kind may change."""
    kinds = distinct(described)
    return {"env/layers": distinct(kind["layers"] for kind in kinds)} | of_specs(kind["spec"] for kind in kinds)


def of_specs(specs: Iterable[dict[str, Any] | None]) -> Record:
    return {"env/specs": distinct(specs)}


def distinct(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if value not in found:
            found.append(value)
    return found


def without_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)


def check_same(
    recorded: Mapping[str, Any],
    given: Mapping[str, Any],
    *,
    begun: str,
    ignore: Collection[str] = (),
    advice: Mapping[str, str] | None = None,
) -> None:
    """Raise a `ValueError` at the first difference. An entry that one record lacks, as an older one may, is none.

    Args:
        begun: Completes "with which", as in "this dataset was begun".
        ignore: The arguments that may differ.
        advice: For some arguments, a sentence to add to the error.
    """
    for key, value in given.items():
        argument = key.partition("/")[0]
        if argument in ignore or key not in recorded or recorded[key] == value:
            continue
        expected, got = _difference(recorded[key], value)
        message = f"{argument}: expected {expected!r:.300}, with which {begun}, got {got!r:.300}"
        if advice is not None and argument in advice:
            message += f". {advice[argument]}"
        raise ValueError(message)


def _difference(recorded: Any, given: Any) -> tuple[Any, Any]:
    """The two values without the parts in which they agree."""
    if isinstance(recorded, list) and isinstance(given, list) and len(recorded) == len(given):
        for old, new in zip(recorded, given, strict=True):
            if old != new and (isinstance(old, dict | list) or len(given) == 1):
                return _difference(old, new)
    if not (isinstance(recorded, dict) and isinstance(given, dict)):
        return recorded, given
    expected = {key: value for key, value in recorded.items() if key not in given}
    got = {key: value for key, value in given.items() if key not in recorded}
    for key, value in recorded.items():
        if key in given and given[key] != value:
            expected[key], got[key] = _difference(value, given[key])
    return expected, got
