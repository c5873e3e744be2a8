"""The orders that take parameters."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any


def check_number(name: str, value: Any, most: float = math.inf) -> float:
    """A finite number from 0 to `most`."""
    if not isinstance(value, Real) or not 0 <= float(value) <= most or not math.isfinite(value):
        expected = "a finite number that is not negative" if most == math.inf else f"a number from 0 to {most:g}"
        raise ValueError(f"{name}: expected {expected}, got {value!r}")
    return float(value)


@dataclass(frozen=True)
class Prioritized:
    """Proportional prioritized replay, as a sampler's `order`.

    A step is drawn in proportion to its priority to the power `alpha`. Batches get `step_id`, for
    `update_priorities`, and the importance `weight`, divided by the largest that any step has. New steps get the
    largest priority so far. No ε is added, so a step of priority 0 is never drawn.

    Attributes:
        alpha: 0 is uniform, and 1 fully proportional.
        beta: The first value of `sampler.beta`: 0 corrects none of the bias, and 1 all of it.
    """

    alpha: float = 0.6
    beta: float = 0.4

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha)
        check_number("beta", self.beta)
