"""Telling a loop that adds what a self-resetting env returned from an env that starts where it ended.

In both, an episode's first `obs` is the last one's final observation. The core reports such steps until the loop has
shown, by one episode that starts elsewhere, that it handles resets.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rollstore.arrays import Array, to_numpy
from rollstore.storage.block import Columns

# With two random observations, so many ends in a row coincide in one run of 6,000.
_ENOUGH_EVIDENCE = 8
_MOST_SUSPECTS = 256
_DENOMINATORS = np.arange(1, 257)
_FLOATS_LOOKED_AT = 64

_CURE = (
    "For what a vector env's step returned, pass autoreset='next_step' or autoreset='same_step', or let rs.Recorder "
    "add the steps. If the steps are right as they are, pass autoreset='disabled'"
)


class Suspect(NamedTuple):
    """As the core's `Suspect`."""

    row: int
    is_idle: bool
    follows_truncation: bool
    leaves_start: bool
    reaches_start: bool

    @property
    def looks_invented(self) -> bool:
        return self.is_idle and not self.leaves_start


Suspects = Sequence[tuple[int, bool, bool, bool, bool]]  # The fields of each.


class Evidence:
    """What speaks against one target's steps.

    Args:
        is_batched: Steps come with an axis for the envs, as those of a vector env do.
    """

    def __init__(self, is_batched: bool) -> None:
        self._is_batched = is_batched
        self._weight = 0
        self._suspects = 0

    def weigh(self, suspects: Suspects, obs: Columns, next_obs: Columns) -> bool:
        """Raise if chance no longer explains the suspects. Return whether later ones are worth a look."""
        for suspect in map(Suspect._make, suspects[:_MOST_SUSPECTS]):
            before = [np.asarray(to_numpy(obs[name][suspect.row])) for name in obs]
            after = [np.asarray(to_numpy(next_obs[name][suspect.row])) for name in obs]
            self._weight += self._weight_of(suspect, before, after)
            if self._weight >= _ENOUGH_EVIDENCE:
                raise ValueError(_explanation(suspect))
        self._suspects += len(suspects)
        return self._suspects < _MOST_SUSPECTS

    def _weight_of(self, suspect: Suspect, before: list[Array], after: list[Array]) -> int:
        if not (suspect.looks_invented or suspect.follows_truncation):
            return 0
        changed = [old[old != new] for old, new in zip(before, after, strict=True)]
        if not any(values.size for values in changed):
            return 0
        if not suspect.leaves_start and any(map(_is_continuous, changed)):
            return _ENOUGH_EVIDENCE
        if self._is_batched or (suspect.looks_invented and suspect.reaches_start):
            return 1
        return 0


def _is_continuous(values: Array) -> bool:
    """Whether one of the values is no simple fraction, as a grid's cells and scaled pixels are."""
    if values.dtype.kind != "f":
        return False
    finite = values[np.isfinite(values)][:_FLOATS_LOOKED_AT]
    multiples = np.outer(finite.astype(np.float64), _DENOMINATORS)
    precision = max(float(np.finfo(values.dtype).eps), float(np.finfo(np.float32).eps))
    is_fraction = np.abs(multiples - multiples.round()) <= precision * np.abs(multiples)
    return not is_fraction.any(axis=1).all()


def _explanation(suspect: Suspect) -> str:
    if suspect.looks_invented:
        return (
            "obs: expected a new episode's first observation, got the last one's final observation, with reward 0: "
            f"this looks like the step that a vector env's next-step autoreset invents. {_CURE}"
        )
    return (
        "obs: a new episode starts from the next_obs with which the last one was truncated, so that was the "
        f"observation after a reset, and not the final one that samplers bootstrap from. {_CURE}"
    )
