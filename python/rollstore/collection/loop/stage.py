"""An optional feature of a run is a stage, which is called at those points of the loop that it has a method for."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from rollstore.collection.envs.base import Arrived
from rollstore.policies.base import Context
from rollstore.storage.block import Columns, Indices


class Stage:
    def started(self, block: Arrived) -> None:
        """See or change the first rows of episodes, before they are written."""

    def chosen(self, lanes: Indices, action: Columns, context: Context) -> Columns:
        """Return the policy's actions or others, before they are clipped."""
        return action

    def stepped(self, block: Arrived) -> None:
        """See or change steps, before they are written."""

    def written(self, block: Arrived, ended: Indices | None) -> None:
        """See steps that were written. `ended` has the lanes whose episodes they end, if there are any."""


class Calls:
    """The methods that some stages have of their own, for each point of the loop, in the stages' order."""

    def __init__(self, stages: Iterable[Stage]) -> None:
        self._stages = list(stages)
        self.started = self._own("started")
        self.chosen = self._own("chosen")
        self.stepped = self._own("stepped")
        self.written = self._own("written")

    def _own(self, name: str) -> list[Callable[..., Any]]:
        stages = [stage for stage in self._stages if getattr(type(stage), name) is not getattr(Stage, name)]
        return [getattr(stage, name) for stage in stages]
