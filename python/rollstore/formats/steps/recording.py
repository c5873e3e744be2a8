"""What a reader is given, and what it gives back."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from gymnasium import Space

from rollstore.errors import FormatError

Container = Literal["dict", "folder", "hdf5", "npz", "pickle", "table", "zarr"]  # A pickle is any plain Python data.
Ending = Literal["terminated", "truncated"]
LastRow = Literal["final", "step"]
Piece = tuple[dict[str, Any], dict[str, Any]]  # consecutive steps and their marks, as `add_steps` takes them


@dataclass
class Reading:
    """One conversion: the opened source, the user's options, and what is learnt on the way."""

    container: Container
    content: Any
    path: Path | None
    done: Ending | None
    episode_length: int | None
    stack: ExitStack  # closes, once the steps are read, whatever else a reader opens
    last_row: LastRow | None = None
    split: str | None = None  # a reader that has splits takes it, with `chosen`
    metadata: dict[str, Any] = field(default_factory=dict)
    origin: dict[str, Any] = field(default_factory=dict)  # becomes metadata["source"]; exporters consult it
    notes: list[str] = field(default_factory=list)
    episodes: dict[str, list[Any]] = field(default_factory=dict)  # become columns of the table of episodes

    def has(self, *keys: str) -> bool:
        """Whether the content is a mapping with all these keys."""
        return isinstance(self.content, Mapping) and all(key in self.content for key in keys)

    def chosen(self, splits: Collection[str]) -> list[str]:
        """The split that the user wants, or all."""
        wanted, self.split = self.split, None
        if wanted is not None and wanted not in splits:
            raise FormatError(f"split: expected one of {list(splits)}, got {wanted!r}")
        self.origin["split"] = wanted
        return list(splits) if wanted is None else [wanted]

    def note(self, text: str) -> None:
        """Record, once, something that was left out, or how the source was read."""
        if text not in self.notes:
            self.notes.append(text)


@dataclass
class Recording:
    """A foreign dataset in rollstore's terms. Its steps are read as `pieces` is consumed."""

    observation_space: Space[Any]
    action_space: Space[Any]
    extras: dict[str, Space[Any]]
    reward_shape: tuple[int, ...]
    infos: bool
    steps: int | None
    pieces: Iterator[Piece]
    encoded: dict[str, Any] = field(default_factory=dict)  # the codec of each field that comes as encoded pictures
