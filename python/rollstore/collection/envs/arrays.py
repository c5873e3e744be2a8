"""Between the arrays of an env and those of the loop.

The loop has NumPy arrays, which are views of tensors and of JAX arrays in the host's memory. If a vector env's are on
an accelerator, it has torch tensors there for all values, and only the end flags are on the host.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rollstore.arrays import ArrayKind, download, kind_of, to_numpy
from rollstore.nested import map_leaves

if TYPE_CHECKING:
    import torch

    from rollstore.tensors import Checks


class Arrays:
    """For one group of envs.

    Attributes:
        kind: What the envs, the policy and the hooks get.
        own: What the envs returned at their last reset.
        device: Where the loop's values are, or None for NumPy arrays.
        checks: What is pending on that device.
        wanted: Tensors there that the next `fetch` is to bring along.
        brought: The arrays of those that the last one brought, by the tensors' `id`.
    """

    checks: Checks

    def __init__(self, kind: ArrayKind = "numpy", *, stays_on_device: bool = False) -> None:
        self.kind, self._stays = kind, stays_on_device
        self.own: ArrayKind = "numpy"
        self.device: torch.device | None = None
        self._env_device: torch.device | None = None
        self.wanted: list[Any] = []
        self.brought: dict[int, NDArray[Any]] = {}

    def observe(self, obs: Any) -> None:
        """Learn from a reset where the envs have their arrays."""
        if type(obs) is np.ndarray or not (found := [leaf for leaf in _leaves(obs) if kind_of(leaf) != "numpy"]):
            return
        self.own = kind_of(found[0])
        if (there := next(filter(is_on_accelerator, found), None)) is not None and self._env_device is None:
            from rollstore.tensors import to_tensor

            self._use_device(to_tensor(there).device)

    def _use_device(self, device: torch.device) -> None:
        from rollstore.tensors import Checks

        self._env_device, self.checks = device, Checks()
        self.device = device if self._stays else None

    def state(self) -> dict[str, Any]:
        return {"arrays": self.own, "device": self._env_device}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.own = state["arrays"]
        if state["device"] is not None:
            self._use_device(state["device"])

    def take_in(self, values: Any) -> Any:
        """Arrays of any kind, in mappings and tuples, as the loop has them. They may share memory."""
        if self.device is None:
            return to_numpy(values)
        from rollstore.tensors import to_tensor

        if isinstance(values, Mapping):
            return {key: self.take_in(part) for key, part in values.items()}
        if isinstance(values, tuple):
            return map_leaves(self.take_in, values)
        if kind_of(values) == "numpy" and (values := np.asarray(values)).dtype.kind not in "biuf":
            return values
        return to_tensor(values, self.device)

    def hand_out(self, values: Any) -> Any:
        """The loop's values as `kind`, where the envs have theirs. They may share memory."""
        return values if self.kind == "numpy" and self.device is None else map_leaves(self._converted, values)

    def _converted(self, leaf: Any) -> Any:
        if kind_of(leaf) == "numpy" and np.asarray(leaf).dtype.kind not in "biuf":
            return leaf
        if self.kind == "torch":
            from rollstore.tensors import to_tensor

            return to_tensor(leaf, self._env_device)
        if self.kind == "numpy":
            return to_numpy(leaf)
        import jax.numpy as jnp

        return jnp.from_dlpack(leaf.contiguous()) if kind_of(leaf) == "torch" else jnp.asarray(leaf)

    def reals(self, name: str, values: Any) -> Any:
        """New float64 rewards or costs."""
        if self.device is None:
            return reals(name, values)
        from rollstore.tensors import to_tensor, widest_float

        tensor = to_tensor(reals(name, values) if kind_of(values) == "numpy" else values)
        return tensor.to(self.device, widest_float(self.device), copy=True)

    def fetch(self, *flags: Any) -> list[Any]:
        """Flags as NumPy arrays. Those on the device come in one copy, which also settles the `checks`."""
        if self.device is None:
            return [_new_array(flag) for flag in flags]
        if not self.wanted:
            return self.checks.fetch(*flags)

        wanted, self.wanted = self.wanted, []
        pending = self.checks.take_pending()
        values = [*wanted, *flags, *(flag for flag, _ in pending)]
        there = {id(value): self.take_in(value) for value in values if is_on_accelerator(value)}
        self.brought = dict(zip(there, download(list(there.values())), strict=True))
        for flag, react in pending:
            if self.brought.get(id(flag), flag):
                react()
        return [np.asarray(to_numpy(self.brought.get(id(flag), flag)), np.bool_) for flag in flags]

    def doubting(self, conform: Callable[[], Any]) -> tuple[Any, list[Any]]:
        """Return the result of `conform`, and the flags of its checks, which no `fetch` will act on."""
        from rollstore.tensors import Checks

        checks, self.checks = self.checks, Checks()
        try:
            return conform(), [flag for flag, _ in self.checks.take_pending()]
        finally:
            self.checks = checks

    def stay_on_device(self) -> None:
        """Keep the values of an env on an accelerator there, whatever `kind` is."""
        self._stays = True

    def explain(self, error: Exception) -> None:
        """Raise a better error, if there is one, for this of the envs' very first step."""
        if self.own != self.kind:
            raise TypeError(
                f"env.step: {type(error).__name__}: {error}. The env returns {self.own} arrays, and got {self.kind} "
                f'ones as actions: pass arrays="{self.own}"'
            ) from error


def _leaves(values: Any) -> Iterator[Any]:
    if not isinstance(values, Mapping | tuple):
        yield values
        return
    for part in values.values() if isinstance(values, Mapping) else values:
        yield from _leaves(part)


def is_on_accelerator(leaf: Any) -> bool:
    kind = kind_of(leaf)
    if kind != "jax":
        return kind == "torch" and not leaf.is_cpu
    return [device.platform for device in leaf.devices()] == ["gpu"]  # torch has no view of a TPU, or of shards.


def _new_array(values: Any) -> NDArray[Any]:
    if type(values) is np.ndarray:
        return values.copy()
    return stacked(values) if isinstance(values, list | tuple) else np.array(to_numpy(values))


def stacked(values: Sequence[Any]) -> NDArray[Any]:
    """One new array of these, which may be tensors on any device."""
    try:
        return np.array(values)
    except (TypeError, RuntimeError):
        return np.array([to_numpy(value) for value in values])


def reals(name: str, values: Any) -> NDArray[np.float64]:
    """Return a new float64 array of rewards or costs, refusing what is not a number."""
    try:
        array = _new_array(values)
    except ValueError:
        raise ValueError(f"{name}: expected the same shape from every env, got {values!r}") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name}: expected numbers, got {values!r}")
    return array.astype(np.float64, copy=False)


def flags(name: str, values: Any, n: int) -> NDArray[np.bool_]:
    """Return a new array of `n` end flags."""
    array = _new_array(values).astype(np.bool_, copy=False)
    if array.size != n:
        raise ValueError(f"{name}: expected one flag for each of {n} envs, got shape {array.shape}")
    return array if array.ndim == 1 else array.reshape(n)
