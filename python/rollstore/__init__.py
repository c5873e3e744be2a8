"""Run policies, keep the experience, feed it to torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollstore import policies
    from rollstore._core import __version__
    from rollstore.collection.collecting import collect
    from rollstore.collection.collector import Collector
    from rollstore.collection.evaluation import evaluate
    from rollstore.collection.recorder import Recorder
    from rollstore.collection.stats import Stats
    from rollstore.collection.workers.errors import WorkerError
    from rollstore.errors import FormatError, NothingToSample
    from rollstore.formats import convert, export
    from rollstore.policies import Policy
    from rollstore.sampling.goals import Goals
    from rollstore.sampling.orders import Prioritized
    from rollstore.sampling.sampler import Sampler
    from rollstore.storage.buffer import ReplayBuffer
    from rollstore.storage.codecs import Jpeg, Video
    from rollstore.storage.dataset import Dataset
    from rollstore.storage.save import save
    from rollstore.storage.writer import DatasetWriter
    from rollstore.training.advantages import gae
    from rollstore.training.minibatches import minibatches

__all__ = [
    "Collector",
    "Dataset",
    "DatasetWriter",
    "FormatError",
    "Goals",
    "Jpeg",
    "NothingToSample",
    "Policy",
    "Prioritized",
    "Recorder",
    "ReplayBuffer",
    "Sampler",
    "Stats",
    "Video",
    "WorkerError",
    "__version__",
    "collect",
    "convert",
    "evaluate",
    "export",
    "gae",
    "minibatches",
    "policies",
    "save",
]

# A name's module is imported at its first use, so workers and the command line load only what they need.
_HOMES = {
    "_core": ["__version__"],
    "collection.collecting": ["collect"],
    "collection.collector": ["Collector"],
    "collection.evaluation": ["evaluate"],
    "collection.recorder": ["Recorder"],
    "collection.stats": ["Stats"],
    "collection.workers.errors": ["WorkerError"],
    "errors": ["FormatError", "NothingToSample"],
    "formats": ["convert", "export"],
    "policies": ["Policy"],
    "sampling.goals": ["Goals"],
    "sampling.orders": ["Prioritized"],
    "sampling.sampler": ["Sampler"],
    "storage.buffer": ["ReplayBuffer"],
    "storage.codecs": ["Jpeg", "Video"],
    "storage.dataset": ["Dataset"],
    "storage.save": ["save"],
    "storage.writer": ["DatasetWriter"],
    "training.advantages": ["gae"],
    "training.minibatches": ["minibatches"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("compat", "policies"):
            return import_module(f"rollstore.{name}")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"rollstore.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'rollstore' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
