"""Every warning that rollstore gives, each with the reason why the result is still right.

A warning never excuses a wrong result, a loss or a leak: such a call raises, and names the argument that is the way
through. So a new warning needs a member of `Notice`, and no other module calls `warnings.warn`.
"""

import enum
import inspect
import logging
import sys
import warnings

from rollstore.terminal import printable

_NOT_THE_USERS = frozenset({"rollstore", *sys.stdlib_module_names}) - {"__main__"}


@enum.unique
class Notice(enum.Enum):
    """A kind of warning. Its value is the reason why the result is right."""

    # Collecting.
    NO_FINAL_OBS = (
        "The env never shows the observation, and none is invented. The episode has `has_final_obs` false, "
        "and a sampler draws no step that would bootstrap from the missing observation."
    )
    ENDLESS_EPISODE = "Every step is stored as the env gave it. The env may really have such long episodes."
    UNSEEN_INFO = "No step had the key, so nothing is lost, and its column says that no step has a value."
    NO_ROOM_ON_CLUSTER = "The call only waits. It collects the same steps once a node has joined."
    TASKS_IN_THIS_PROCESS = "Every task is run and the quota is exact. Only the speed differs."
    WORKERS_AS_BEGUN = "Each episode keeps its id, its seed and its share. Only the number of processes differs."
    EPISODES_CUT_ON_LOAD = (
        "It is the result that any inexact state gives: the open episodes are marked as cut, no seed repeats, "
        "and wrappers keep their statistics."
    )
    TASK_DESCRIBED = (
        "The env gets the task itself, and each episode has that task's number in `tasks=`. "
        "Only the list `data.tasks` has a description in place of an object that JSON cannot hold."
    )

    # Storing.
    ROUNDED = "A float is stored as the nearest value of the dtype that its space declares. An integer would raise."
    STEPS_NOT_CONSECUTIVE = (
        "Each step is stored exactly, as an episode with an unknown start, so no window spans two. "
        "Shuffled transitions are meant to be stored like this."
    )
    PICTURES_DECODED = "The pixels are exact. Only the dataset's size grows."
    DRAFT_KEPT = "An exception follows. The old dataset is whole, and so are the new steps in the draft."

    # Sampling.
    BATCHES_COPIED = "The batches have the same values on either device. Only a copy is wasted."
    ANNOTATION_NOT_IN_BATCHES = (
        "The annotation has no values for some episodes, and was not asked for: naming it in `fields` raises. "
        "Every key of the batch is right."
    )

    # Exporting, and the stand-ins for other projects.
    NO_PLACE_IN_FORMAT = "The format that was asked for cannot hold it. The source keeps it, and the export is true."
    NO_STEP_RECORDED = "There is no step to lose, and a file that is already at the path stays."
    NO_EPISODE_KEPT = "No episode passes the filter, so the right output is empty, as DI-engine's is."
    TRAINED_ON_OTHER_ENV = "The agent that was named runs in the env that was named, and their spaces agree."

    def warn(self, message: str) -> None:
        """Give a `UserWarning`, at the line of the user's program that led to it."""
        warnings.warn(message, stacklevel=_users_stack_level())


def repeat(message: str, category: type[Warning], filename: str, lineno: int) -> None:
    """Give again, in the caller's process, a warning that rollstore or the user's code gave in a worker."""
    warnings.warn_explicit(message, category, filename, lineno)


def log_import_note(source: object, note: str) -> None:
    """Log how `convert` has read a source, or which member of it stays there. The dataset's metadata has it too."""
    logging.getLogger("rollstore").warning("%s: %s", printable(source), printable(note))


def _users_stack_level() -> int:
    """The `stacklevel` of the nearest frame outside rollstore and the standard library, as `Notice.warn` counts it.

    A worker's or a background thread's stack may have no such frame. The level is then that of `warn`'s caller.
    """
    frame = inspect.currentframe()
    level = 0
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in _NOT_THE_USERS:
            return level
        frame = frame.f_back
        level += 1
    return 2
