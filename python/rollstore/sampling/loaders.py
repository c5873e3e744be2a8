"""What torch's `DataLoader`, Accelerate and Lightning are doing with a sampler.

None of them tells an iterable dataset, so it is read from the call stack, which a forked worker inherits. Nothing here
imports them.
"""

import inspect
import sys
from collections.abc import Collection, Iterator
from typing import Any

_TORCH = ["torch.utils.data.dataloader"]
_ACCELERATE = ["accelerate.data_loader"]
_FETCHERS = [
    "torch.utils.data._utils.fetch",
    "lightning.pytorch.utilities.combined_loader",
    "pytorch_lightning.utilities.combined_loader",
]


def _callers(modules: Collection[str]) -> Iterator[Any]:
    """The `self` of each method of these modules that the current call is within, from the innermost."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in modules and "self" in frame.f_locals:
            yield frame.f_locals["self"]
        frame = frame.f_back


def is_fetching() -> bool:
    """Whether a `DataLoader` or Lightning is asking for an epoch's batches."""
    return any(True for _ in _callers(_FETCHERS))


def _accelerates(*classes: str) -> Any:
    """The caller that is of one of these classes of Accelerate, or None."""
    return next((caller for caller in _callers(_ACCELERATE) if type(caller).__name__ in classes), None)


def _accelerate_ranks() -> int:
    return int(sys.modules["accelerate"].PartialState().num_processes)


def is_dispatched() -> bool:
    """Whether Accelerate is drawing all batches on the first of several ranks, to deal their rows to all."""
    return _accelerates("DataLoaderDispatcher") is not None and _accelerate_ranks() > 1


def is_sharded() -> bool:
    """Whether Accelerate is drawing all batches on each rank, to keep that rank's part."""
    return _accelerates("IterableDatasetShard") is not None


def accelerate_loader() -> Any:
    """The loader that `Accelerator.prepare` made, if it is asking."""
    return _accelerates("DataLoaderDispatcher", "DataLoaderShard")


class Loop:
    """How far the training loop is in the epoch that a `DataLoader` is beginning. Loaders fetch ahead of the loop."""

    def __init__(self) -> None:
        iterator = next((caller for caller in _callers(_TORCH) if hasattr(caller, "_num_yielded")), None)
        # The iterator stops its workers when it is freed, so only its attributes are kept.
        self._iterator: dict[str, Any] = {} if iterator is None else vars(iterator)
        self._accelerate = accelerate_loader()

    def counts_batches_of(self, sampler: object) -> bool:
        """Whether the loader gives exactly this sampler's batches, in their order."""
        iterator = self._iterator
        return (
            iterator.get("_dataset") is sampler and not iterator["_auto_collation"] and iterator.get("_in_order", True)
        )

    @property
    def seed(self) -> int:
        """What the seeds of the loader's workers count from."""
        return int(self._iterator["_base_seed"]) % 2**64

    @property
    def is_left(self) -> bool:
        """Whether the loader's workers have been stopped."""
        return bool(self._iterator.get("_shutdown"))

    @property
    def fetched(self) -> int:
        """The batches that the `DataLoader` has given in this epoch."""
        return int(self._iterator["_num_yielded"])

    @property
    def seen(self) -> int:
        """Those that have reached the loop. Accelerate holds back the batches of the loop's next turn."""
        if self._accelerate is None or self._accelerate.end_of_dataloader or not self.fetched:
            return self.fetched
        turn = _accelerate_ranks()
        return (self.fetched - 1) // turn * turn
