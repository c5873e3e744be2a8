"""When a buffer may be pickled as the address of its memory: on its way to another process, and never to be kept."""

from multiprocessing import context, reduction
from typing import Any


class Shared:
    """Pickles as an address for `multiprocessing` and for a collector's workers."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Queues, pipes and pools look for a reducer by the exact class.
        reduction.ForkingPickler.register(cls, reduce_for_process)

    def _reduce_to_address(self) -> tuple[Any, ...]:
        raise NotImplementedError


def reduce_for_process(thing: Shared) -> tuple[Any, ...]:
    """What a pickler's reducer returns, if the pickle is for a process that runs beside this one."""
    return thing._reduce_to_address()


def is_starting_process() -> bool:
    """Whether `multiprocessing` is pickling a new process's arguments, some of which may use picklers of their own."""
    return context.get_spawning_popen() is not None
