"""The infos of a vector env. They become a dict for each env only where somebody needs that."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from copy import deepcopy
from functools import cached_property
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from rollstore.arrays import download, kind_of, to_numpy
from rollstore.batched_infos import InfoColumns, unbatch
from rollstore.collection.envs.arrays import is_on_accelerator
from rollstore.collection.envs.trees import take
from rollstore.collection.options import InfoKeys
from rollstore.storage.block import Block, Indices

Infos = Sequence[Mapping[str, Any]]
FINAL_OBS = ("final_obs", "final_observation", "terminal_observation")
MASK_KEY = "action_mask"
_FINAL_OBS_KEYS = frozenset(prefix + key for key in FINAL_OBS for prefix in ("", "_"))
_FINAL_KEYS = _FINAL_OBS_KEYS | {"final_info", "_final_info"}


class VectorInfos(Sequence[dict[str, Any]]):
    """Some envs' infos, with NumPy arrays for the env's tensors.

    Where `final` is true, the episode ended under same-step autoreset, and its info is the one set aside.
    """

    def __init__(self, info: Any, envs: Indices, final: NDArray[np.bool_] | None = None) -> None:
        self._info, self._envs, self._final = info, envs, final

    def __len__(self) -> int:
        return len(self._envs)

    @overload
    def __getitem__(self, row: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, row: slice) -> VectorInfos: ...
    def __getitem__(self, row: int | slice) -> Any:
        if isinstance(row, slice):
            return self.take(np.arange(len(self))[row])
        env = self._envs[row]
        info = unbatch(self._on_host, [env])[0] if isinstance(self._info, Mapping) else dict(self._info[env])
        if self._final is not None and self._final[row] and "final_info" in info:
            return info["final_info"]
        return {key: value for key, value in info.items() if key not in _FINAL_KEYS}

    @cached_property
    def _on_host(self) -> dict[str, Any]:
        return _chosen(self._info, True, lambda column: column)

    def raw(self) -> Sequence[Mapping[str, Any]]:
        """Dicts that have all keys of these infos, found without a loop over envs where possible."""
        if not isinstance(self._info, Mapping):
            return self
        final = {} if self._final is None else self._info.get("final_info", {})
        return [self._info, final] if isinstance(final, Mapping) else self

    def take(self, rows: Indices) -> VectorInfos:
        """Return the infos of some of the rows."""
        return VectorInfos(self._info, self._envs[rows], take(self._final, rows))

    def only(self, keys: InfoKeys) -> VectorInfos:
        """The same infos, of which other keys need not come to the host."""
        if keys is True or not isinstance(self._info, Mapping):
            return self
        return VectorInfos(_chosen(self._info, keys, lambda column: column), self._envs, self._final)

    def copied(self, keys: InfoKeys) -> Infos:
        """As `copy_infos`, without a loop over envs where possible."""
        if not isinstance(self._info, Mapping):
            return copy_infos(self, keys)
        return VectorInfos(_chosen(self._info, keys, _copied), self._envs, self._final)

    def columns(self, keys: Sequence[str]) -> InfoColumns | None:
        """A copy of these keys, if their values are numbers that can be had without a loop over envs."""
        info, final = self._info, self._final
        if isinstance(info, Mapping) and final is not None and final.any() and "final_info" in info:
            info = info["final_info"] if final.all() else None
        if not isinstance(info, Mapping):
            return None
        found, count = _chosen(info, tuple(keys), lambda column: column), len(self._envs)
        columns = {}
        for key in (key for key in keys if key in found):
            if type(values := found[key]) is not np.ndarray or not values.ndim or values.dtype.kind not in "biuf":
                return None
            mask = np.asarray(found[f"_{key}"], np.bool_)[self._envs] if f"_{key}" in found else np.ones(count, bool)
            columns[key] = values[self._envs], mask
        return InfoColumns(columns, count)


def _chosen(info: Mapping[Any, Any], keys: InfoKeys, otherwise: Callable[[Any], Any]) -> dict[Any, Any]:
    """The columns and masks of these keys, with copies on the host for tensors. Other values go through `otherwise`."""
    there: list[tuple[dict[Any, Any], Any]] = []

    def choose(info: Mapping[Any, Any], keys: InfoKeys) -> dict[Any, Any]:
        chosen: dict[Any, Any] = {}
        for key, column, inner_keys in _columns_of(info, keys):
            if isinstance(column, Mapping):
                column = choose(column, inner_keys)
            elif kind_of(column) == "numpy":
                column = otherwise(column)
            elif getattr(column, "is_cuda", False):
                there.append((chosen, key))
            else:
                column = np.array(to_numpy(column))
            chosen[key] = column
        return chosen

    found = choose(info, keys)
    for (holder, key), array in zip(there, download([holder[key] for holder, key in there]), strict=True):
        holder[key] = array
    return found


def _columns_of(info: Mapping[Any, Any], keys: InfoKeys) -> Iterator[tuple[Any, Any, InfoKeys]]:
    """The columns and masks of these keys, each with its own key and with those that are wanted inside it."""
    wanted = None if keys is True else {p + key for key in (*(keys or ()), "final_info") for p in ("", "_")}
    for key in info.keys():  # noqa: SIM118
        if key not in _FINAL_OBS_KEYS and (wanted is None or key in wanted):
            yield key, info[key], keys if key == "final_info" else True


def on_accelerator(info: Mapping[Any, Any], keys: InfoKeys) -> list[Any]:
    """The tensors under these keys that are not on the host."""
    found = []
    for _, column, inner_keys in _columns_of(info, keys):
        if isinstance(column, Mapping):
            found += on_accelerator(column, inner_keys)
        elif is_on_accelerator(column):
            found.append(column)
    return found


def with_arrays(info: Mapping[Any, Any], arrays: Mapping[int, Any]) -> dict[Any, Any]:
    """The info with an array in place of each tensor whose `id` has one."""
    replaced = dict(info)
    for key, column, _ in _columns_of(info, True):
        replaced[key] = with_arrays(column, arrays) if isinstance(column, Mapping) else arrays.get(id(column), column)
    return replaced


def _copied(value: Any) -> Any:
    if kind_of(value) != "numpy":
        return np.array(to_numpy(value))[()]
    try:
        return deepcopy(value)
    except Exception:  # Such as a simulator's handle.
        return repr(value)


def copy_infos(infos: Infos, keys: InfoKeys) -> list[dict[str, Any]]:
    """The wanted part of each info, safe from an env that changes its values later."""
    return [
        {key: _copied(info[key]) for key in (info if keys is True else keys or ()) if key in info} for info in infos
    ]


def kept_infos(block: Block, keys: InfoKeys) -> Infos:
    """A copy of what is stored of the block's infos. Only whole infos include those of first rows."""
    if not keys or (keys is not True and not block.has_steps):
        return ()
    if isinstance(block.infos, VectorInfos):
        return block.infos.copied(keys)
    return copy_infos(block.infos, keys)


def keys_in(infos: Infos, keys: Set[str]) -> set[str]:
    """Those of `keys` that any of the infos has."""
    dicts = infos.raw() if isinstance(infos, VectorInfos) else infos
    return {key for key in keys if any(key in info for info in dicts)}


def per_env(info: Any, n: int) -> Any:
    """A list that is not one of each env's info, such as PufferLib's averages, says nothing about any."""
    return info if isinstance(info, Mapping) or len(info) == n else {}
