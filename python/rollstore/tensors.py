"""Values that stay on a torch device, where only flags come back from. Importing this imports torch."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch.utils.dlpack import from_dlpack

from rollstore.arrays import checked_cast, indexable, kind_of, to_numpy, upload


def resolve_device(device: Any) -> torch.device:
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device: expected a torch device or None, got {device!r}") from error
    if found.type != "cuda":
        return torch.empty(0, device=found).device
    if not torch.cuda.is_available() or (found.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device: expected one that torch can use, got {device!r} with {torch.cuda.device_count()} GPUs"
        )
    return torch.device("cuda", torch.cuda.current_device() if found.index is None else found.index)


def to_tensor(value: Any, device: torch.device | None = None) -> torch.Tensor:
    """A tensor without gradients, for any kind of array. It shares the memory unless it has to move to `device`."""
    tensor: torch.Tensor
    if isinstance(value, torch.Tensor):
        tensor = value.detach() if value.requires_grad else value
    elif kind_of(value) == "jax":
        tensor = from_dlpack(value)
    else:
        if type(value) is not np.ndarray or not value.flags.carray:
            value = np.require(value, requirements=("C", "W", "E"))
        tensor = torch.from_numpy(value)
    if device is None or tensor.device == device:
        return tensor
    return upload(tensor, device) if tensor.is_cpu else tensor.to(device)


def torch_dtype(dtype: DTypeLike) -> torch.dtype:
    return _torch_dtype(np.dtype(dtype))


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    """NumPy takes microseconds to work out a dtype's name."""
    return getattr(torch, dtype.name)  # type: ignore[no-any-return]


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def put_rows(table: torch.Tensor, rows: torch.Tensor, values: torch.Tensor) -> None:
    if not table.dtype.is_signed:
        table, values = indexable(table), indexable(values)
    if table.is_mps:  # It has index_copy_ only from torch 2.8 on.
        table[rows] = values
    else:
        table.index_copy_(0, rows, values)


def changes(values: torch.Tensor, cast: torch.Tensor) -> torch.Tensor:
    """A flag, on the device, for whether a cast has changed a value by more than rounding."""
    if cast.is_floating_point():
        return (cast.isinf() & values.isfinite() if values.is_floating_point() else cast.isinf()).any()
    differs: torch.Tensor = indexable(cast.to(values.dtype)) != indexable(values)
    if values.dtype.is_signed != cast.dtype.is_signed:
        differs |= (values if values.dtype.is_signed else cast) < 0
    return differs.any()


@functools.cache
def _may_change(given: torch.dtype, wanted: torch.dtype) -> bool:
    own = np.dtype("float32" if given == torch.bfloat16 else str(given).removeprefix("torch."))
    return not np.can_cast(own, str(wanted).removeprefix("torch.")) or own.itemsize == 8


class Checks:
    """What is found out about tensors on a device. It is acted on when flags go to the host anyway."""

    def __init__(self) -> None:
        self._pending: list[tuple[torch.Tensor, Callable[[], object]]] = []

    def when(self, flag: torch.Tensor, react: Callable[[], object]) -> None:
        self._pending.append((flag, react))

    def take_pending(self) -> list[tuple[torch.Tensor, Callable[[], object]]]:
        """Return each flag with its reaction, and leave them to the caller."""
        pending, self._pending = self._pending, []
        return pending

    def cast(
        self, name: str, values: torch.Tensor, dtype: DTypeLike, if_rounded: Callable[[], object] | None
    ) -> torch.Tensor:
        """As `checked_cast`, whose error the next `fetch` raises."""
        wanted = torch_dtype(dtype)
        if values.dtype == wanted:
            return values
        if values.is_complex():
            raise ValueError(f"{name}: expected {np.dtype(dtype)} values, got {values.dtype}")
        cast = values.to(wanted)
        if _may_change(values.dtype, wanted):
            self.when(changes(values, cast), lambda: checked_cast(name, to_numpy(values), dtype))
            if if_rounded is not None and cast.is_floating_point():
                self.when(((indexable(cast.to(values.dtype)) != indexable(values)) & ~cast.isnan()).any(), if_rounded)
        return cast

    def fetch(self, *flags: Any) -> list[Any]:
        """These flags as arrays of bool, in one copy with all that is pending. Those on the host stay there."""
        pending, self._pending = self._pending, []
        found: list[Any] = [*flags, *(flag for flag, _ in pending)]
        there: dict[int, torch.Tensor] = {}
        for position, flag in enumerate(found):
            if not isinstance(flag, torch.Tensor) and kind_of(flag) == "numpy":
                found[position] = np.asarray(flag, np.bool_)
                continue
            tensor = flag if flag.dtype is torch.bool else to_tensor(flag).bool()
            if tensor.is_cpu:
                found[position] = tensor.numpy()
            else:
                there[position] = tensor
        if there:
            rest = to_numpy(torch.cat([tensor.reshape(-1) for tensor in there.values()]))
            for position, tensor in there.items():
                found[position], rest = rest[: tensor.numel()].reshape(tensor.shape), rest[tensor.numel() :]
        for (_, react), is_set in zip(pending, found[len(flags) :], strict=True):
            if is_set:
                react()
        return found[: len(flags)]
