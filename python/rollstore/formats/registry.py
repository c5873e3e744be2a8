"""Every format, in the order in which they are tried on a source."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from rollstore.errors import FormatError
from rollstore.formats.libraries import (
    aloha,
    arrays,
    baselines,
    d3rlpy,
    d4rl,
    diffusion_policy,
    ding,
    dreamer,
    imitation,
    lerobot,
    lists,
    maniskill,
    minari,
    ogbench,
    omnisafe,
    openrl,
    parquet,
    rlds,
    rllib,
    robomimic,
    sb3,
    tianshou,
    world_models,
)
from rollstore.formats.steps.recording import Container, Reading, Recording

Writable = Literal["omnisafe", "d4rl", "minari", "ding", "ding-hdf5", "openrl", "openrl-v1", "parquet", "lerobot"]
OwnFiles = Callable[[Path], list[str]]


class Format(NamedTuple):
    """A format is looked for only in its own containers, but reads any other that holds the same keys if named."""

    containers: tuple[Container, ...]
    recognise: Callable[[Reading], bool]
    read: Callable[[Reading], Recording]
    write: Callable[..., None] | None = None  # (outgoing, path, *, options)
    own_files: OwnFiles | None = None  # For an export that is a folder: the files of an earlier one, or none.


_ARRAYS: tuple[Container, ...] = ("dict", "npz", "hdf5", "pickle", "table")
FORMATS: dict[str, Format] = {
    "sb3": Format(("dict", "npz", "pickle"), sb3.recognise, sb3.read),
    "lerobot": Format(("folder",), lerobot.recognise, lerobot.read, lerobot.write, lerobot.own_files),
    "minari": Format(("folder", "hdf5"), minari.recognise, minari.read, minari.write, minari.own_files),
    "tianshou": Format(("hdf5",), tianshou.recognise, tianshou.read),
    "robomimic": Format(("hdf5",), robomimic.recognise, robomimic.read),
    "maniskill": Format(("hdf5", "folder"), maniskill.recognise, maniskill.read),
    "aloha": Format(("hdf5", "folder"), aloha.recognise, aloha.read),
    "zarr": Format(("zarr",), diffusion_policy.recognise, diffusion_policy.read),
    "d3rlpy": Format(("hdf5",), d3rlpy.recognise, d3rlpy.read),
    "d4rl": Format(("hdf5",), d4rl.recognise, d4rl.read, d4rl.write),
    "ding-hdf5": Format(("hdf5",), ding.recognise_hdf5, ding.read_hdf5, ding.write_hdf5),
    "ding": Format(("pickle",), ding.recognise, ding.read, ding.write),
    "openrl": Format(("pickle",), openrl.recognise, openrl.read, openrl.write),
    "openrl-v1": Format(("pickle",), openrl.recognise_v1, openrl.read_v1, openrl.write_v1),
    "imitation": Format(("npz",), imitation.recognise, imitation.read),
    "stable-baselines": Format(("npz",), baselines.recognise, baselines.read),
    "omnisafe": Format(("npz",), omnisafe.recognise, omnisafe.read, omnisafe.write),
    "ogbench": Format(("npz",), ogbench.recognise, ogbench.read),
    "rllib": Format(("table",), rllib.recognise, rllib.read),
    "flagged-rows": Format(_ARRAYS, dreamer.recognise, dreamer.read),
    "rlds": Format(("folder",), rlds.recognise, rlds.read),
    "dreamer": Format(("folder",), world_models.recognise_dreamer, world_models.read_dreamer),
    "exorl": Format(("folder", "npz"), world_models.recognise_exorl, world_models.read_exorl),
    "lists": Format(("dict", "npz", "pickle"), lists.recognise, lists.read),
    "arrays": Format(_ARRAYS, arrays.recognise, arrays.read),
    "parquet": Format((), arrays.recognise, arrays.read, parquet.write),
}
READABLE = tuple(FORMATS)
WRITABLE = tuple(name for name, format in FORMATS.items() if format.write)


def reader(reading: Reading, name: str | None) -> tuple[str, Callable[[Reading], Recording]]:
    """The named format's reader, or that of the first format to recognise the source."""
    if name is not None:
        return name, FORMATS[name].read
    for name, format in FORMATS.items():
        if reading.container in format.containers and format.recognise(reading):
            return name, format.read
    content = reading.content
    if reading.container == "folder":
        raise FormatError(
            "expected Minari's data/metadata.json in the folder, LeRobot's meta/info.json, RLDS's dataset_info.json, "
            "the episodes of ALOHA, ManiSkill, Dreamer or ExORL, or Parquet, JSON Lines or CSV files"
        )
    found = f"the keys {list(content)[:20]}" if isinstance(content, Mapping) else f"just one {type(content).__name__}"
    raise FormatError(f"no known format has {found}; the formats are {', '.join(READABLE)}")
