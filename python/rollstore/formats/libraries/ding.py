"""DI-engine's data: a pickled list of transitions or of episodes, or five arrays in HDF5."""

import pickle
from collections.abc import Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from rollstore.errors import FormatError
from rollstore.formats.containers import hdf5
from rollstore.formats.libraries.arrays import n_step_error
from rollstore.formats.libraries.lists import shared_columns
from rollstore.formats.steps import names
from rollstore.formats.steps.columns import Array, marks, squeezed
from rollstore.formats.steps.fields import Fields
from rollstore.formats.steps.flat import Rows, record
from rollstore.formats.steps.outgoing import Outgoing, items, select
from rollstore.formats.steps.recording import Reading, Recording
from rollstore.nested import map_leaves

_KEYS = ("obs", "next_obs", "action", "reward", "done")


def recognise(reading: Reading) -> bool:
    """Whether it is a list of dicts, or of lists of them, with at most one key too few, which `read` then names."""
    first = reading.content
    for _ in range(2):
        first = first[0] if isinstance(first, list) and first else first
    if not isinstance(reading.content, list) or not isinstance(first, dict):
        return False
    others = (names.ALL - {*_KEYS, *names.COST, *names.ENV, *names.EPISODE}) & first.keys()
    missing = set(_KEYS) - first.keys()
    return (not missing or (len(missing) == 1 and not others and "collect_iter" in first)) and np.size(
        first.get("done", False)
    ) == 1


def recognise_hdf5(reading: Reading) -> bool:
    """Whether it has exactly the five arrays."""
    return set(reading.content) == set(_KEYS)


def read(reading: Reading) -> Recording:
    """Read a list of transitions, or a list of episodes."""
    content = reading.content
    if not isinstance(content, list):
        raise FormatError(f"DI-engine's pickles hold a list, got {type(content).__name__}")
    episodic = all(isinstance(item, list) for item in content)
    transitions = [row for episode in content for row in episode] if episodic else content
    if not transitions:
        raise FormatError("it holds no transitions")
    for position, row in enumerate(transitions):
        if missing := [key for key in _KEYS if not isinstance(row, dict) or key not in row]:
            raise FormatError(f"the key {missing[0]!r} is missing from transition {position}")
    rows = _rows(reading, shared_columns(transitions, reading))
    if episodic:
        rows.first, rows.interleaved = marks(np.cumsum([0, *map(len, content)]), len(transitions)), False
    return record(rows, reading)


def read_hdf5(reading: Reading) -> Recording:
    """Read the five arrays."""
    return record(_rows(reading, reading.content), reading)


def _rows(reading: Reading, columns: Mapping[str, Any]) -> Rows:
    fields = Fields(reading, columns)
    reward, action = fields.numbers("reward"), fields.tree("action")
    if len(reward.shape) > 1 or fields.find("value_gamma"):
        raise n_step_error(reward)
    if not isinstance(action, (dict, tuple)):
        if action.dtype.kind in "iu":
            action = squeezed(action)
        else:
            reading.note("DI-engine stores the policy's output as the action, before its env wrapper rescales it")
    return Rows(
        obs=fields.tree("obs"),
        action=action,
        reward=reward,
        next_obs=fields.tree("next_obs"),
        done=fields.flag("done"),
        interleaved=True,
        extras=fields.extras(),
    )


def write(
    outgoing: Outgoing,
    path: Path,
    *,
    action: str = "action",
    episodic: bool = False,
    n_step: int = 1,
    gamma: float = 0.99,
) -> None:
    """Write the "naive" pickle. Extras are written only if the data came from one."""
    import torch

    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma must be between 0 and 1, got {gamma!r}")

    def tensors(values: Any) -> Any:
        # Each row gets a storage of its own: a view would drag the whole array into the pickle.
        return [torch.from_numpy(np.array(row)) for row in values] if isinstance(values, np.ndarray) else values

    places = outgoing.origin.get("extras", {}) if outgoing.origin.get("format") == "ding" else {}
    # A list is pickled item by item, to hold one episode at a time. Protocol 3 is the newest whose pickles can be
    # spliced like this, since it numbers its memo entries itself.
    with path.open("wb") as file:
        file.write(pickle.PROTO + b"\x03" + pickle.EMPTY_LIST)
        for steps, block, window in _blocks(outgoing, action, n_step, by_episode=episodic):
            columns = map_leaves(tensors, {key: block[key] for key in _KEYS[:-1]})
            columns |= {"done": block["done"].tolist(), "collect_iter": [0] * len(window)}
            for name, place in places.items():
                scalar = isinstance(steps[name], np.ndarray) and steps[name].ndim == 1
                columns[place] = steps[name].tolist() if scalar else map_leaves(tensors, steps[name])
            if n_step > 1:
                columns["value_gamma"] = [float(gamma) ** count for count in window.tolist()]
            rows = items(columns)
            for item in [rows] if episodic else rows:
                file.write(pickle.dumps(item, 3)[2:-1] + pickle.APPEND)
        file.write(pickle.STOP)


def write_hdf5(outgoing: Outgoing, path: Path, *, action: str = "action", n_step: int = 1) -> None:
    """Write the five arrays, compressed."""
    outgoing.require_arrays(obs=outgoing.data.observation_space, action=outgoing.action_space(action))
    hdf5.write(path, (block for _, block, _ in _blocks(outgoing, action, n_step, by_episode=False)), compress=True)


def _blocks(
    outgoing: Outgoing, action: str, n_step: int, *, by_episode: bool
) -> Iterator[tuple[dict[str, Any], dict[str, Any], Array]]:
    """Steps, the five arrays made of them, and how many steps each row spans."""
    if not isinstance(n_step, Integral) or n_step < 1:
        raise ValueError(f"n_step must be a positive integer, got {n_step!r}")
    outgoing.action_space(action)
    outgoing.require_scalar_reward()
    fields = {"obs": "obs", "next_obs": "next_obs", "action": action, "reward": "reward"}
    imported = outgoing.origin.get("format") in ("ding", "ding-hdf5") and action == "action"
    restorers = {key: imported and outgoing.restorer(key, key) for key in fields}
    whole = by_episode or n_step > 1
    for steps, *_ in outgoing.episodes() if whole else outgoing.steps():
        block = {key: map_leaves(restorers[key] or _standard, steps[field]) for key, field in fields.items()}
        block["done"] = steps["terminated"] | steps["truncated"]
        rows = np.arange(len(block["done"]))
        window = np.minimum(n_step, len(rows) - rows)
        if n_step > 1:
            padded = np.pad(block["reward"].ravel(), (0, n_step - 1))
            block["reward"] = padded[rows[:, None] + np.arange(n_step)]
            block |= select({key: block[key] for key in ("next_obs", "done")}, rows + window - 1)
        yield steps, block, window


def _standard(values: Any) -> Any:
    if not isinstance(values, np.ndarray):
        return values
    values = values[:, None] if values.ndim == 1 else values
    return values.astype(np.float32, copy=False) if values.dtype.kind == "f" else values
