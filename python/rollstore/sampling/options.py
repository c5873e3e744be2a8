"""A sampler's arguments, checked. A combination that has no meaning is refused here, with the reason."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from rollstore.arguments import real_number, whole_number
from rollstore.sampling.orders import Prioritized
from rollstore.storage.buffer import ReplayBuffer
from rollstore.storage.dataset import Dataset

Source = Dataset | ReplayBuffer
Order = Literal["uniform", "epoch", "blocks"] | Prioritized
Boundary = Literal["inside", "pad", "cross"]


MAX_COUNT = 1 << 30
MAX_FRAMES = 1 << 16


class Spec(NamedTuple):
    """What the core needs of the options, beside the columns."""

    batch_size: int
    order: str
    alpha: float
    shape: str
    length: int
    n_step: int
    gamma: float
    prefetch: int


@dataclass
class Options:
    batch_size: int
    order: Order
    n_step: int
    gamma: float | None
    frame_stack: int
    sequence_length: int | Literal["episode"] | None
    boundary: Boundary
    fields: Sequence[str] | None
    dtypes: Mapping[str, Any] | None
    prefetch: int

    def __post_init__(self) -> None:
        self.batch_size = whole_number("batch_size", self.batch_size, least=1, most=MAX_COUNT)
        self.n_step = whole_number("n_step", self.n_step, least=1, most=MAX_COUNT)
        self.frame_stack = whole_number("frame_stack", self.frame_stack, least=1, most=MAX_FRAMES)
        self.prefetch = whole_number("prefetch", self.prefetch, most=1024)
        if not isinstance(self.order, Prioritized) and self.order not in ("uniform", "epoch", "blocks"):
            raise ValueError(f'order: expected "uniform", "epoch", "blocks" or an rs.Prioritized(), got {self.order!r}')
        if self.gamma is not None:
            self.gamma = real_number("gamma", self.gamma, most=1)
        elif self.n_step > 1:
            raise ValueError(f"gamma: n_step={self.n_step} sums discounted rewards, so it needs a gamma; got None")
        if isinstance(self.sequence_length, str) and self.sequence_length != "episode":
            raise ValueError(f'sequence_length: expected None, a number or "episode", got {self.sequence_length!r}')
        if self.sequence_length not in (None, "episode"):
            self.sequence_length = whole_number("sequence_length", self.sequence_length, least=1, most=MAX_COUNT)
        if self.boundary not in ("inside", "pad", "cross"):
            raise ValueError(f'boundary: expected "inside", "pad" or "cross", got {self.boundary!r}')
        if self.boundary != "inside" and self.sequence_length is None:
            raise ValueError(
                f"boundary={self.boundary!r} says how slices meet an episode's end, so it needs a sequence_length"
            )
        if self.boundary == "cross" and self.sequence_length == "episode":
            raise ValueError('boundary="cross" runs past an episode\'s end, which sequence_length="episode" never does')
        if self.fields is not None:
            fields = list(self.fields) if np.iterable(self.fields) and not isinstance(self.fields, str) else []
            if not fields or not all(isinstance(key, str) for key in fields):
                raise TypeError(f"fields: expected a list of keys, got {self.fields!r}")
            self.fields = fields
        if not isinstance(self.dtypes, Mapping | None):
            raise TypeError(f"dtypes: expected a dict from keys to dtypes, got {self.dtypes!r}")

    @property
    def has_passes(self) -> bool:
        return self.order in ("epoch", "blocks")

    @property
    def shape(self) -> str:
        """The kind of window."""
        return (
            "step"
            if self.sequence_length is None
            else "episode"
            if self.sequence_length == "episode"
            else self.boundary
        )

    def added_keys(self) -> list[str]:
        """The keys that these options put in every batch."""
        added = {
            "discount": self.gamma is not None,
            "mask": self.shape in ("pad", "episode"),
            "is_first": self.shape == "cross",
            "step_id": isinstance(self.order, Prioritized),
            "weight": isinstance(self.order, Prioritized),
        }
        return [key for key, wanted in added.items() if wanted]

    def spec(self) -> Spec:
        order, alpha = ("prioritized", self.order.alpha) if isinstance(self.order, Prioritized) else (self.order, 0)
        length = self.sequence_length if isinstance(self.sequence_length, int) else 0
        gamma = 1.0 if self.gamma is None else self.gamma
        return Spec(self.batch_size, order, float(alpha), self.shape, length, self.n_step, gamma, self.prefetch)


def check_sources(source: Any, options: Options) -> list[tuple[Source, float]]:
    """Each source that has a share, with shares that add up to 1."""
    pairs = [(source, 1.0)] if isinstance(source, Dataset | ReplayBuffer) else source
    is_pairs = isinstance(pairs, list | tuple) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs
    )
    if not is_pairs or not all(isinstance(item, Dataset | ReplayBuffer) for item, _ in pairs):
        raise TypeError(f"source: expected a Dataset, a ReplayBuffer or a list of (source, share), got {source!r:.80}")
    total = sum(real_number("source: a share", share) for _, share in pairs)
    if total == 0:
        raise ValueError("source: expected a share above 0, got none")
    shares = [(item, float(share / total)) for item, share in pairs if share > 0]
    if len(shares) > 1 and options.has_passes:
        raise ValueError(
            f"order={options.order!r} gives each step once in a pass, which fixed shares of several sources "
            "contradict: merge them with rs.save, or use another order"
        )
    return shares
