"""How a worker's failure reaches the caller."""

from __future__ import annotations

import traceback
from typing import Any, NamedTuple

from rollstore.collection.envs.status import WorkerStatus, env_range, place
from rollstore.errors import Fenced


class WorkerError(RuntimeError):
    """A worker raised, died or hung. The message names the env, and has the traceback or the signal.

    If the worker raised a ValueError, TypeError, OSError or ImportError, this is one too, so that the same
    ``except`` works with and without workers.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        kind = next((name for name, (_, own) in _KINDS.items() if type(self) is own), None)
        return _error, (kind, str(self), getattr(self, "errno", None)), vars(self)


_KINDS = {
    kind.__name__: (
        kind,
        type("WorkerError", (kind, WorkerError), {"__module__": __name__, "__reduce__": WorkerError.__reduce__}),
    )
    for kind in (OSError, ImportError, ValueError, TypeError)
}


def _error(kind: str | None, message: str, errno: int | None) -> WorkerError:
    error: WorkerError = (_KINDS[kind][1] if kind else WorkerError)(message)
    if isinstance(error, OSError):
        error.errno = errno
    return error


class Failure(NamedTuple):
    """An exception as plain text, which unlike the exception always survives pickling."""

    text: str
    kind: str | None
    errno: int | None
    is_fenced: bool

    @staticmethod
    def of(error: BaseException, status: WorkerStatus) -> Failure:
        kind = next((name for name, (base, _) in _KINDS.items() if isinstance(error, base)), None)
        text = f"{place(status)}: {type(error).__name__}: {error}\n\n{''.join(traceback.format_exception(error))}"
        return Failure(text, kind, getattr(error, "errno", None), isinstance(error, Fenced))

    def error(self, who: str) -> WorkerError:
        """Return the exception to raise in the caller's process."""
        return _error(self.kind, f"{who} failed {self.text}", self.errno)


def name_of(number: int, status: WorkerStatus) -> str:
    envs = env_range(status)
    return f"worker {number}" + (f" (envs {envs[0]} to {envs[-1]})" if len(envs) > 1 else "")
