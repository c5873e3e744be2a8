"""What a sampler's `goals` are made of."""

from dataclasses import KW_ONLY, dataclass

from rollstore.arguments import real_number


@dataclass(frozen=True)
class Goals:
    """How a goal is drawn for each step, as in `rs.Sampler(data, 256, goals={"goal": rs.Goals(future=1)})`.

    The batch gets the goal under that name, and under `<name>_steps` how far ahead it is: 0 is `obs`, 1 is `next_obs`,
    and -1 is a random one. In an open episode, goals are among the observations that are stored so far.

    Attributes:
        field: "obs", or a part of it such as "obs/achieved_goal".
        current: The share of goals that are the drawn observation. The four shares are relative.
        future: The share that are a later one of its episode, each equally likely, up to the final observation.
        final: The share that are its episode's last.
        random: The share that are the observation of any step of its source.
        gamma: Makes a future goal k steps ahead with the probability (1 - gamma) gamma^(k - 1). All that would lie
            beyond the episode are its final observation.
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
