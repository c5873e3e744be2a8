"""OmniSafe's npz: obs, action, reward, cost, next_obs, done and perhaps init_obs, with scalars as (N, 1)."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rollstore.formats.containers import npz
from rollstore.formats.libraries.arrays import n_step_error
from rollstore.formats.steps.columns import Array
from rollstore.formats.steps.fields import Fields
from rollstore.formats.steps.flat import Rows, record
from rollstore.formats.steps.outgoing import Outgoing
from rollstore.formats.steps.recording import Reading, Recording

_KEYS = ("obs", "action", "reward", "cost", "next_obs", "done")
_OTHER_FLAGS = ("terminated", "truncated", "terminals", "timeouts")


def recognise(reading: Reading) -> bool:
    """Whether it has a cost and at most one key too few, which `read` then names."""
    present = sum(map(reading.has, _KEYS))
    return reading.has("cost") and present >= len(_KEYS) - 1 and not any(map(reading.has, _OTHER_FLAGS))


def read(reading: Reading) -> Recording:
    """Read the six arrays. Where a quota ended within an episode, only `next_obs` shows it."""
    fields = Fields(reading)
    fields.require("cost")
    rows = Rows(
        obs=fields.tree("obs"),
        action=fields.tree("action"),
        reward=fields.numbers("reward"),
        next_obs=fields.tree("next_obs"),
        done=fields.flag("done"),
        extras=fields.extras(),
    )
    if len(rows.reward.shape) > 1:
        raise n_step_error(rows.reward)
    name = reading.path.name if reading.path else ""
    env = name.removesuffix("_data.npz") if name.endswith("_data.npz") else None
    if env:
        reading.metadata["env"] = {"id": env}
    if "init_obs" not in rows.extras:  # OmniSafe's own collector writes none
        reading.note("OmniSafe stores the actor's output as the action, before it is scaled to the env's bounds")
        if name.startswith("Safety"):
            rows.no_next_obs = rows.done
            reading.note(
                "on Safety-Gymnasium envs, OmniSafe stores a reset observation as the next_obs of a done row, "
                "so the final observations are unknown"
            )
    return record(rows, reading)


def write(
    outgoing: Outgoing, path: Path, *, action: str = "action", cost: str = "cost", compress: bool = False
) -> None:
    """Write float32 arrays, or those of the OmniSafe file that the data came from, and `init_obs` if it is known."""
    outgoing.require_arrays(obs=outgoing.data.observation_space, action=outgoing.action_space(action))
    outgoing.require_scalar_reward()
    if cost not in ("cost", "terminated", *outgoing.data.extras):
        raise ValueError(f"cost must be 'terminated' or one of the extras {list(outgoing.data.extras)}, got {cost!r}")
    blocks = _blocks(outgoing, action, cost)
    unknown = int((outgoing.table["start"] == "unknown").sum())
    if unknown and "init_obs" not in outgoing.data.extras:
        outgoing.losses.append(f"{unknown} episodes have an unknown start, so the file has no init_obs")
        blocks = ({key: block[key] for key in _KEYS} for block in blocks)
    npz.write(path, blocks, compress=compress)


def _blocks(outgoing: Outgoing, action: str, cost: str) -> Iterator[dict[str, Array]]:
    fields = {"action": action, "done": "terminated"}
    imported = outgoing.origin.get("format") == "omnisafe" and (action, cost) == ("action", "cost")
    restorers = {key: outgoing.restorer(key, fields.get(key, key)) for key in _KEYS} if imported else {}
    restorers["init_obs"] = restorers.get("obs")
    carried = None
    for steps, marks in outgoing.steps():
        obs = steps["obs"]
        # An episode that began in an earlier chunk takes the first observation that was carried over.
        firsts = np.concatenate([obs[:1] if carried is None else carried, obs[marks["first"]]])
        carried = firsts[-1:] if len(firsts) else None
        block = {
            "obs": obs,
            "action": steps[action],
            "reward": steps["reward"],
            "cost": steps[cost] if cost in steps else np.zeros(len(obs)),
            "next_obs": steps["next_obs"],
            "done": steps["terminated"] | steps["truncated"],
            "init_obs": steps["init_obs"] if "init_obs" in steps else firsts[np.cumsum(marks["first"])],
        }
        yield {key: (restorers.get(key) or _standard)(values) for key, values in block.items()}


def _standard(values: Array) -> Array:
    return np.asarray(values[:, None] if values.ndim == 1 else values, np.float32)
