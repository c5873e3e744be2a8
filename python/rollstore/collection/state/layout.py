"""A collector's state as a whole: the dict that `state_dict` gives. `worker` has each worker's part."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollstore.arguments import names
from rollstore.batched_infos import InfoColumns
from rollstore.collection import run_record
from rollstore.collection.intervals import Summary
from rollstore.collection.options import Options
from rollstore.collection.state.graph import Stored
from rollstore.collection.state.rebuilding import can_pack, pack
from rollstore.collection.stats import ENV, ID, POLICY, SEED, TAGS, TASK, Counters, Ended, joined
from rollstore.storage.access import core_source
from rollstore.storage.buffer import ReplayBuffer

VERSION = 2
Moment = dict[str, Any]
_ENV_ARGUMENTS = ("env", "env_kwargs")
_SECONDS = ("total", "env", "policy", "reset")
_TAGS = {"id": ID, "seed": SEED, "policy": POLICY, "task": TASK, "env": ENV}
# The other columns of the totals' episodes, with their fields in `Ended`. A state may lack those from "cost" on.
_COLUMNS = {
    "length": "lengths",
    "terminated": "terminated",
    "truncated": "truncated",
    "return": "returns",
    "cost": "costs",
    "env_return": "env_returns",
    "no_final_obs": "no_final_obs",
}


@dataclass
class State:
    """What a collector is, apart from its arguments.

    Attributes:
        run: The record of its envs and options, which another collector must share.
        generation: Above that of every random stream that the run has used.
        next_episode_id: Past every id that was used.
        turn: The env that is next to get one step more than the others.
        buffer: Which buffer it fills, and for each lane its head and whether it was cut.
        was_running: Its actors went on afterwards, so a save of the buffer is from another moment.
        tasks: How many of the last `tasks` it has drawn, and how many there are, if that is known.
        noise: The noise's settings.
        attributes: What `set_attr` has set.
    """

    seed: int
    run: run_record.Record
    spaces: str
    num_envs: int
    generation: int
    next_episode_id: int
    turn: int
    buffer: Moment | None
    was_running: bool
    tasks: tuple[int, int | None] | None
    noise: dict[str, Any]
    attributes: dict[str, Any]
    totals: Counters
    workers: list[dict[str, Any]]

    def as_dict(self) -> dict[str, Any]:
        reasons = [worker["inexact_because"] for worker in self.workers if worker["inexact_because"]]
        return {
            "version": VERSION,
            "steps": self.totals.steps,
            "exact": not reasons,
            "inexact_because": reasons[0] if reasons else None,
            **vars(self),
            "tasks": None if self.tasks is None else list(self.tasks),
            "noise": pack(self.noise),
            "attributes": pack({name: value for name, value in self.attributes.items() if can_pack(value)}),
            "totals": pack(_stored_totals(self.totals)),
        }

    @classmethod
    def from_dict(cls, given: Mapping[str, Any], unpack: Callable[[Stored], Any]) -> State:
        if given["version"] != VERSION:
            raise ValueError(f"version {given['version']}")
        values = {field.name: given[field.name] for field in dataclasses.fields(cls)}
        for name in ("seed", "num_envs", "generation", "next_episode_id", "turn"):
            if type(values[name]) is not int or values[name] < 0:
                raise ValueError(f"{name} is {values[name]!r}")
        for name in ("noise", "attributes", "totals"):
            values[name] = dict(unpack(values[name]))
        values["totals"] = _totals(values["totals"])
        values["run"], values["tasks"] = dict(values["run"]), values["tasks"] and tuple(values["tasks"])
        return cls(**values)


def record_of(options: Options, env_kinds: list[dict[str, Any]]) -> run_record.Record:
    """A run's noise, hooks and policy learn or are tuned as it goes on, so only their kinds are recorded."""
    env_kwargs = {name: value for name, value in options.env_kwargs.items() if name != "render_mode"}
    bare = dataclasses.replace(options, seed=0, noise=None, preprocess=None, env_kwargs=env_kwargs)
    record = run_record.of_envs(env_kinds) | run_record.of_options(bare)
    record["info"] = options.info if isinstance(options.info, bool) else sorted(options.info)
    if options.noise is not None:
        record["noise"] = type(options.noise).__name__
    if options.preprocess is not None:
        record["preprocess"] = "a function"
    return record


def check_run(state: State, record: run_record.Record, assume_same: Any) -> None:
    """Raise unless the state is of a run with this record."""
    assumed = set(names("assume_same", assume_same))
    if assumed - {"env"}:
        raise ValueError(f'assume_same: expected "env" or nothing, got {assume_same!r}')
    advice = dict.fromkeys(_ENV_ARGUMENTS, 'If it is the same in effect, pass assume_same="env"')
    ignore = _ENV_ARGUMENTS if assumed else ()
    run_record.check_same(state.run, record, begun="this state was saved", ignore=ignore, advice=advice)


def _stored_totals(totals: Counters) -> dict[str, Any]:
    ended = joined(list(totals.ended))
    episodes: dict[str, Any] = {name: ended.tags[:, tag].copy() for name, tag in _TAGS.items()}
    episodes |= {name: getattr(ended, field) for name, field in _COLUMNS.items()}
    if isinstance(ended.infos, InfoColumns):
        episodes["info_columns"] = ended.infos.columns
    else:
        episodes["infos"] = ended.infos
    return {
        "steps": totals.steps,
        "seconds": {name: getattr(totals, name) for name in _SECONDS},
        "episodes": [episodes] if len(ended.lengths) else [],
        "summaries": totals.summaries and {name: summary._asdict() for name, summary in totals.summaries.items()},
    }


def _totals(stored: Mapping[str, Any]) -> Counters:
    summaries = stored["summaries"] and {name: Summary(**values) for name, values in stored["summaries"].items()}
    seconds = {name: float(stored["seconds"][name]) for name in _SECONDS}
    ended = [_ended(block) for block in stored["episodes"]]
    return Counters(steps=int(stored["steps"]), ended=ended, summaries=summaries, **seconds)


def _ended(episodes: Mapping[str, Any]) -> Ended:
    count = len(episodes["length"])
    tags = np.empty((count, TAGS), np.int64)
    for name, tag in _TAGS.items():
        tags[:, tag] = episodes[name]
    infos = InfoColumns(episodes["info_columns"], count) if "info_columns" in episodes else episodes["infos"]
    columns: dict[str, Any] = {field: episodes.get(name) for name, field in _COLUMNS.items()}
    return Ended(tags=tags, infos=infos, **columns)


def moment_of(buffer: ReplayBuffer | None, num_envs: int) -> Moment | None:
    if buffer is None:
        return None
    source = core_source(buffer)
    _, heads, cuts = zip(*source.lanes()[:num_envs], strict=True)
    return {"lineage": source.lineage(), "heads": list(heads), "cuts": list(cuts)}


def rows_since(state: State, buffer: ReplayBuffer | None) -> int:
    """How many rows a buffer has had since the state. Raises if it is another run's, or of another moment."""
    then, now = state.buffer, moment_of(buffer, state.num_envs)
    if then is None or now is None:
        return 0
    rows = sum(now["heads"]) - sum(then["heads"]) if len(now["heads"]) == len(then["heads"]) else 0
    if then["lineage"] != now["lineage"]:
        got = "another buffer"
    elif then["heads"] != now["heads"] and not state.was_running:
        got = f"one that has {abs(rows):,} rows {'more' if rows > 0 else 'less'}"
    else:
        return max(int(rows), 0)
    raise ValueError(
        f"state: expected the buffer as it was at state_dict(), got {got}. Call buffer.save and state_dict with no "
        "collecting between them, and make the collector with the buffer of ReplayBuffer.load"
    )
