"""What a sampler's `goals` are made of."""

from dataclasses import KW_ONLY, dataclass

from rollstore.arguments import real_number


@dataclass(frozen=True)
class Goals:
    """How a goal is drawn for each step, as in `rs.Sampler(data, 256, goals={"goal": rs.Goals(future=1)})`.

    The batch gets the goal under that name. `<name>_steps` says how many steps ahead it is: 0 is `obs`, 1 is
    `next_obs`, and -1 is a random goal. In an open episode, goals are among the observations stored so far. With
    `frame_stack`, goals are stacked too. For hindsight replay, compute the new rewards in the sampler's `transform`.

    Args:
        field: "obs", or a part of it such as "obs/achieved_goal".
        current: The share of goals that are the drawn observation. The four shares are relative.
        future: The share that are a later observation of the episode, up to the final one, each equally likely.
        final: The share that are the episode's last observation.
        random: The share that are the observation of any step of the same source.
        gamma: Makes future goals geometric: k steps ahead has the probability (1 - gamma) gamma^(k - 1). A goal that
            would lie beyond the episode is its final observation.
    """

    field: str = "obs"
    _: KW_ONLY
    current: float = 0
    future: float = 0
    final: float = 0
    random: float = 0
    gamma: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.field, str) or self.field.partition("/")[0] != "obs":
            raise ValueError(f'field: expected "obs" or a part of it, such as "obs/position", got {self.field!r:.80}')
        shares = [real_number(name, getattr(self, name)) for name in ("current", "future", "final", "random")]
        real_number("current + future + final + random", sum(shares), positive=True)
        if self.gamma is not None and real_number("gamma", self.gamma, most=1) == 1:
            raise ValueError("gamma: expected a number below 1, or None for future goals that are uniform; got 1")
