"""Reads a state of any version, and deals its parts out to the workers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollstore.collection.state import version_1
from rollstore.collection.state.errors import CannotRebuild, NeedsTrust, reading
from rollstore.collection.state.graph import Stored
from rollstore.collection.state.layout import State
from rollstore.collection.state.rebuilding import unpack
from rollstore.collection.state.worker import Loading
from rollstore.notices import Notice


def read(given: Mapping[str, Any], unpack_beside_envs: Callable[[Stored], Any], *, trust: bool) -> State:
    """`unpack_beside_envs` rebuilds a value with the classes that the envs have, or gives None."""

    def unpack_value(stored: Stored) -> Any:
        try:
            return unpack(stored, trust=trust)
        except NeedsTrust:
            value = unpack_beside_envs(stored)
            if value is None:
                raise
            return value

    with reading(f"a {type(given).__name__} that is damaged or of another kind"):
        current = version_1.migrate(given, trust=trust) if given["version"] == 1 else given
        return State.from_dict(current, unpack_value)


def checked_parts(
    state: State,
    workers: int,
    check: Callable[[Sequence[Loading]], list[ValueError | None]],
    *,
    trust: bool,
    may_go_on: bool,
    continues: bool,
) -> list[Loading]:
    """Each worker's part, which it has said that it can load. The open episodes go on if all of them can.

    Args:
        check: Asks the workers why they cannot load these parts.
        may_go_on: The workers have the envs that they had, and the buffer has had no steps since.
        continues: The buffer has the open episodes as they were.
    """
    with reading("one that is damaged"):
        has_copies = all(worker["copy"] is not None for worker in state.workers)
        wrappers = [env for worker in state.workers for env in worker["envs"]]
        own = [worker["own"] for worker in state.workers] + [{}] * workers
    obstacle = None
    if may_go_on and has_copies:
        parts = [Loading(worker, state.seed, state.attributes, trust, True, continues) for worker in state.workers]
        errors = [error for error in check(parts) if error is not None]
        if not errors:
            return parts
        obstacle = errors[0]
        for error in errors:
            if not isinstance(error, CannotRebuild):
                raise error
    # Each worker picks the wrappers of its envs from those of all.
    parts = [Loading({"envs": wrappers, "own": each}, state.seed, state.attributes, trust, False) for each in own]
    for refusal in check(parts[:workers]):
        if refusal is not None:
            raise refusal
    if obstacle is not None:
        Notice.EPISODES_CUT_ON_LOAD.warn(f"{obstacle}. So the open episodes are cut, and the run goes on with new ones")
    return parts[:workers]
