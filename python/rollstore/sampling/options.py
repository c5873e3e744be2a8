"""A sampler's arguments, checked. A combination that has no meaning is refused here, with the reason."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np

from rollstore.arguments import flag, real_number, whole_number
from rollstore.sampling.goals import Goals
from rollstore.sampling.orders import Prioritized
from rollstore.storage.buffer import ReplayBuffer
from rollstore.storage.dataset import Dataset

Source = Dataset | ReplayBuffer
Order = Literal["uniform", "epoch", "blocks", "sequential"] | Prioritized
Boundary = Literal["inside", "pad", "cross"]
PadMode = Literal["edge", "zeros"]

MAX_COUNT = 1 << 30
MAX_FRAMES = 1 << 16
_PASSES = ("epoch", "blocks", "sequential")


class GoalSpec(NamedTuple):
    """With `must_be_final`, a step is drawn only once its episode has ended with a final observation."""

    shares: Sequence[float]
    gamma: float | None = None
    must_be_final: bool = False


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
    stride: int
    include_final: bool
    drop_last: bool
    goals: Sequence[GoalSpec]


@dataclass
class Options:
    batch_size: int
    order: Order
    n_step: int
    gamma: float | None
    frame_stack: int
    sequence_length: int | Literal["episode"] | None
    boundary: Boundary | None
    fields: Sequence[str] | None
    dtypes: Mapping[str, Any] | None
    prefetch: int
    offsets: Mapping[str, Sequence[int]] | Sequence[int] | None
    pad_mode: PadMode | Mapping[str, PadMode]
    stride: int
    include_final: bool
    goals: Mapping[str, Goals] | None
    drop_last: bool

    def __post_init__(self) -> None:
        self.batch_size = whole_number("batch_size", self.batch_size, least=1, most=MAX_COUNT)
        self.n_step = whole_number("n_step", self.n_step, least=1, most=MAX_COUNT)
        self.frame_stack = whole_number("frame_stack", self.frame_stack, least=1, most=MAX_FRAMES)
        self.prefetch = whole_number("prefetch", self.prefetch, most=1024)
        if not isinstance(self.order, Prioritized) and self.order not in ("uniform", *_PASSES):
            orders = '"uniform", "epoch", "blocks", "sequential" or an rs.Prioritized()'
            raise ValueError(f"order: expected {orders}, got {self.order!r}")
        self.drop_last, self.include_final = (
            flag("drop_last", self.drop_last),
            flag("include_final", self.include_final),
        )
        if self.drop_last and not self.has_passes:
            raise ValueError(f"drop_last leaves out the end of a pass, and order={self.order!r} has no passes")
        if self.gamma is not None:
            self.gamma = real_number("gamma", self.gamma, most=1)
        elif self.n_step > 1:
            raise ValueError(f"gamma: n_step={self.n_step} sums discounted rewards, so it needs a gamma; got None")
        if isinstance(self.sequence_length, str) and self.sequence_length != "episode":
            raise ValueError(f'sequence_length: expected None, a number or "episode", got {self.sequence_length!r}')
        if self.sequence_length not in (None, "episode"):
            self.sequence_length = whole_number("sequence_length", self.sequence_length, least=1, most=MAX_COUNT)
        if self.boundary not in (None, "inside", "pad", "cross"):
            raise ValueError(f'boundary: expected "inside", "pad" or "cross", got {self.boundary!r}')
        if self.boundary in ("pad", "cross") and self.sequence_length is None:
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
        if self.dtypes is not None:
            self.dtypes = dict(self.dtypes)
        self._check_offsets()
        self._check_goals()
        self.stride = whole_number("stride", self.stride, least=1, most=MAX_COUNT)
        if self.stride > 1 and self.sequence_length == "episode":
            raise ValueError(
                'stride says where a window may start, and sequence_length="episode" starts at the first step'
            )
        if self.include_final and self.sequence_length is None:
            raise ValueError("include_final adds a position to slices, so it needs a sequence_length")
        if self.include_final and (self.goals or self.offsets is not None):
            raise ValueError("include_final: a final observation is not a step, so it has neither offsets nor goals")

    def _check_offsets(self) -> None:
        if isinstance(self.offsets, Mapping):
            self.offsets = {key: _offsets(f"offsets[{key!r}]", steps) for key, steps in self.offsets.items()} or None
        elif self.offsets is not None:
            self.offsets = _offsets("offsets", self.offsets)
        if isinstance(self.pad_mode, Mapping):
            self.pad_mode = dict(self.pad_mode)
        modes = self.pad_mode.values() if isinstance(self.pad_mode, Mapping) else [self.pad_mode]
        if not all(isinstance(mode, str) and mode in ("edge", "zeros") for mode in modes):
            raise ValueError(f'pad_mode: expected "edge", "zeros" or a dict of them by key, got {self.pad_mode!r:.80}')
        if self.pad_mode != "edge" and self.offsets is None:
            raise ValueError(
                f"pad_mode={self.pad_mode!r} says what offsets find outside an episode, and there are none"
            )

    def _check_goals(self) -> None:
        if self.goals is None:
            return
        pairs = self.goals.items() if isinstance(self.goals, Mapping) else [(None, None)]
        if not all(isinstance(name, str) and isinstance(goals, Goals) for name, goals in pairs):
            raise TypeError(f"goals: expected a dict from names to rs.Goals, got {self.goals!r:.80}")
        self.goals = dict(self.goals) or None

    @property
    def has_passes(self) -> bool:
        return self.order in _PASSES

    @property
    def shape(self) -> str:
        """The kind of window."""
        if self.sequence_length is None:
            return "step"
        if self.sequence_length == "episode":
            return "episode"
        return self.boundary or "inside"

    def added_keys(self) -> list[str]:
        """The keys that these options put in every batch."""
        added = {
            "discount": self.gamma is not None,
            "mask": self.shape in ("pad", "episode"),
            "is_first": self.shape == "cross",
            "step_id": isinstance(self.order, Prioritized),
            "weight": isinstance(self.order, Prioritized),
            "is_last": self.include_final,
        }
        goals = [key for name in self.goals or () for key in (name, f"{name}_steps")]
        return [*(key for key, wanted in added.items() if wanted), *self.pad_keys(), *goals]

    def pad_keys(self) -> dict[str, Sequence[int]]:
        """The keys that say where offsets lie outside the episode, each with its offsets."""
        if isinstance(self.offsets, Mapping):
            return {f"{key}_is_pad": steps for key, steps in self.offsets.items()}
        return {} if self.offsets is None else {"is_pad": self.offsets}

    def spec(self, final_obs: bool = False) -> Spec:
        """`final_obs` is gathered as one more goal."""
        goals = [GoalSpec((g.current, g.future, g.final, g.random), g.gamma) for g in (self.goals or {}).values()]
        goals += [GoalSpec((0, 0, 1, 0), must_be_final=True)] * final_obs
        alpha = float(self.order.alpha) if isinstance(self.order, Prioritized) else 0.0
        length = self.sequence_length if isinstance(self.sequence_length, int) else 0
        gamma = 1.0 if self.gamma is None else self.gamma
        return Spec(
            batch_size=self.batch_size,
            order="prioritized" if isinstance(self.order, Prioritized) else self.order,
            alpha=alpha,
            shape=self.shape,
            length=length,
            n_step=self.n_step,
            gamma=gamma,
            prefetch=self.prefetch,
            stride=self.stride,
            include_final=self.include_final,
            drop_last=self.drop_last,
            goals=goals,
        )


def _offsets(name: str, steps: Any) -> list[int]:
    is_list = np.iterable(steps) and not isinstance(steps, str | Set)
    found = list(islice(steps.tolist() if hasattr(steps, "tolist") else steps, MAX_FRAMES + 1)) if is_list else []
    if not 0 < len(found) <= MAX_FRAMES:
        raise ValueError(f"{name}: expected a list of 1 to {MAX_FRAMES:,} numbers of steps, got {steps!r:.80}")
    return [whole_number(name, step, least=-MAX_FRAMES, most=MAX_FRAMES) for step in found]


def check_sources(source: Any, options: Options) -> list[tuple[Source, float]]:
    """Each source, with shares that add up to 1."""
    pairs = [(source, 1.0)] if isinstance(source, Dataset | ReplayBuffer) else source
    is_pairs = isinstance(pairs, list | tuple) and all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs
    )
    if not is_pairs or not all(isinstance(item, Dataset | ReplayBuffer) for item, _ in pairs):
        raise TypeError(f"source: expected a Dataset, a ReplayBuffer or a list of (source, share), got {source!r:.80}")
    total = sum(real_number("source: a share", share) for _, share in pairs)
    if total == 0:
        raise ValueError("source: expected a share above 0, got none")
    shares = [(item, float(share / total)) for item, share in pairs]
    if sum(share > 0 for _, share in shares) > 1 and options.has_passes:
        raise ValueError(
            f"order={options.order!r} gives each step once in a pass, which fixed shares of several sources "
            "contradict: merge them with rs.save, or use another order"
        )
    return shares
