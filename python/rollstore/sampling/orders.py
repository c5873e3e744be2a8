"""The orders that take parameters."""

from dataclasses import dataclass

from rollstore.arguments import real_number


@dataclass(frozen=True)
class Prioritized:
    """Proportional prioritized replay, as a sampler's `order`.

    A step is drawn in proportion to its priority to the power `alpha`. Batches get `step_id`, for
    `Sampler.update_priorities`, and the importance `weight`, divided by the largest that any step of its source has.

    - New steps get the largest priority so far, which starts at 1.
    - No ε is added, so unless `alpha` is 0, a step of priority 0 is never drawn.
    - A slice or a whole episode has one priority and one weight.
    - Priorities belong to the sampler. Two samplers on one buffer share none.

    Args:
        alpha: 0 is uniform, and 1 fully proportional.
        beta: The initial value of `Sampler.beta`: 0 corrects none of the bias, and 1 all of it.
    """

    alpha: float = 0.6
    beta: float = 0.4

    def __post_init__(self) -> None:
        real_number("alpha", self.alpha)
        real_number("beta", self.beta)
