"""How a worker's failure reaches the caller."""

from __future__ import annotations

import traceback
from typing import NamedTuple


class WorkerError(RuntimeError):
    """A worker raised, died or hung. The message names the env, and has the traceback or the signal.

    If the worker raised a ValueError, TypeError, OSError or ImportError, this is one too, so that the same
    ``except`` works with and without workers.
    """


_KINDS = {
    kind.__name__: (kind, type("WorkerError", (kind, WorkerError), {"__module__": __name__}))
    for kind in (OSError, ImportError, ValueError, TypeError)
}


class Failure(NamedTuple):
    """An exception as plain text, which unlike the exception always survives pickling."""

    headline: str
    trace: str
    kind: str | None
    errno: int | None

    @staticmethod
    def of(error: BaseException) -> Failure:
        """Describe an exception."""
        kind = next((name for name, (base, _) in _KINDS.items() if isinstance(error, base)), None)
        trace = "".join(traceback.format_exception(error))
        return Failure(f"{type(error).__name__}: {error}", trace, kind, getattr(error, "errno", None))

    def error(self, who: str, place: str) -> WorkerError:
        """Return the exception to raise in the caller's process."""
        kind = _KINDS[self.kind][1] if self.kind else WorkerError
        error: WorkerError = kind(f"{who} failed {place}: {self.headline}\n\n{self.trace}")
        if isinstance(error, OSError):
            error.errno = self.errno
        return error
