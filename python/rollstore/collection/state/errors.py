"""Why a state is not exact, or is not loaded."""

import contextlib
from collections.abc import Iterator


class NeedsTrust(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"state: it holds {what}, which only its own code can rebuild. "
            "Pass trust=True to let it run that code, if you trust whoever wrote the state"
        )


class CannotRebuild(ValueError):
    """The state refers to something that the live program does not have."""


class Inexact(Exception):
    """A copy of the envs would not go on as they do. The message completes "because"."""


class OtherRun(ValueError):
    """The state is that of a collector with other arguments."""


@contextlib.contextmanager
def reading(got: str) -> Iterator[None]:
    """A damaged state can end in any exception at all."""
    try:
        yield
    except (NeedsTrust, CannotRebuild, OtherRun):
        raise
    except Exception as error:
        raise ValueError(
            f"state: expected a collector's state_dict(), got {got} ({type(error).__name__}: {error})"
        ) from error
