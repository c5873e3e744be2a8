"""NumPy arrays from tensors, and casts that do not change values unnoticed. torch is never imported here."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rollstore.nested import map_leaves

Array = NDArray[Any]
ArrayKind = Literal["numpy", "torch", "jax"]
_SIGNED = {"torch.uint16": "int16", "torch.uint32": "int32", "torch.uint64": "int64"}


def to_numpy(value: Any) -> Any:
    """Arrays for tensors on any device and for lists, in dicts and tuples. They may share memory."""
    if type(value) is np.ndarray:
        return value
    if hasattr(type(value), "detach") and not hasattr(value, "items"):
        try:
            return value.numpy()
        except (TypeError, RuntimeError):  # It is on another device, needs gradients, or has a dtype that NumPy lacks.
            narrow = value.is_floating_point() and str(value.dtype) not in ("torch.float16", "torch.float64")
            return (value.float() if narrow else value).numpy(force=True)
    if isinstance(value, Mapping):
        return {key: to_numpy(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return map_leaves(to_numpy, value)
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.kind == "V" and array.dtype.name == "bfloat16" else array


def kind_of(value: Any) -> ArrayKind:
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        return "torch"
    return "jax" if "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array) else "numpy"


def new_zeros(like: Any, shape: Sequence[int]) -> Any:
    """Zeros in the dtype of an array or a tensor, and on its device."""
    return np.zeros(shape, like.dtype) if type(like) is np.ndarray else like.new_zeros(tuple(shape))


def beside(like: Any, values: Array) -> Any:
    """`values` as they are, or if `like` is a tensor in its dtype and on its device."""
    if type(like) is np.ndarray:
        return values
    return upload(sys.modules["torch"].from_numpy(values).to(like.dtype), like.device)


def upload(values: Any, device: Any) -> Any:
    """An array or a tensor on the host, as a tensor on `device`. The host does not wait for the device's work."""
    # Without its device, `as_tensor` would move either to torch's default device.
    tensor = values if kind_of(values) == "torch" else sys.modules["torch"].as_tensor(values, device="cpu")
    # CUDA has read the memory when the call returns. Apple's GPUs read it later, when it may be gone.
    return tensor.to(device, non_blocking=device.type != "mps")


def download(tensors: Sequence[Any]) -> list[Array]:
    """New arrays of tensors of any dtypes on one device. They travel as one, so the host waits once."""
    if not tensors:
        return []
    torch = sys.modules["torch"]
    plain = [tensor.detach().to(getattr(torch, numpy_dtype(tensor).name)) for tensor in tensors]
    parts = [_bytes_of(tensor) for tensor in plain if tensor.numel()]
    rest = to_numpy(torch.cat(parts)) if parts else np.zeros(0, np.uint8)
    arrays = []
    for tensor in plain:
        size = tensor.numel() * tensor.element_size()
        arrays.append(rest[:size].copy().view(numpy_dtype(tensor)).reshape(tuple(tensor.shape)))
        rest = rest[size:]
    return arrays


def _bytes_of(tensor: Any) -> Any:
    torch, flat = sys.modules["torch"], tensor.reshape(-1)
    if flat.stride(0) != 1:  # `contiguous` would leave the stride of a single element as it is.
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def numpy_dtype(values: Any) -> np.dtype[Any]:
    """The dtype of what `to_numpy` gives for an array or a tensor."""
    name = str(values.dtype).removeprefix("torch.")
    if name.startswith(("bfloat", "float8")):
        return np.dtype(np.float32)
    return np.dtype(name)


def indexable(tensor: Any) -> Any:
    """torch cannot index wide unsigned integers, so they are moved as signed ones of the same bits."""
    signed = _SIGNED.get(str(tensor.dtype))
    return tensor if signed is None else tensor.view(getattr(sys.modules["torch"], signed))


def copy_of(values: Any) -> Any:
    if type(values) is np.ndarray:
        return values.copy()
    return values.clone() if hasattr(values, "clone") else np.array(values)


def take_rows(values: Any, rows: Array) -> Any:
    """A copy of these rows of an array or a tensor."""
    if type(values) is np.ndarray:
        return values.take(rows, 0)
    if kind_of(values) != "torch":
        return values[rows]
    return indexable(values)[upload(rows, values.device)].view(values.dtype)


def writable(tensor: Any) -> Any:
    """The tensor, or a copy if it was made under `torch.inference_mode` and can be changed only there."""
    if tensor.is_inference() and not sys.modules["torch"].is_inference_mode_enabled():
        return tensor.clone()
    return tensor


def put_rows(table: Any, rows: Array, values: Any) -> Any:
    """Write `values` into these rows, in place where the table's dtype and device allow, and return the table."""
    if isinstance(table, np.ndarray) and getattr(values, "is_cpu", True):
        if table.dtype != values.dtype:
            values = to_numpy(values)
            table = table.astype(np.promote_types(table.dtype, values.dtype))
        table[rows] = values
        return table

    # A policy's state may start on the host, and go on where the policy has put it.
    torch = sys.modules["torch"]
    table, values = torch.as_tensor(table), torch.as_tensor(values)
    if table.is_cpu:
        table = upload(table, values.device)
    elif values.is_cpu:
        values = upload(values, table.device)
    if table.dtype != values.dtype:
        dtype = torch.promote_types(table.dtype, values.dtype)
        table, values = table.to(dtype), values.to(dtype)
    table = writable(table)
    indexable(table)[upload(rows, table.device)] = indexable(values)
    return table


def concatenate(parts: Sequence[Any], axis: int = 0) -> Any:
    """Joins arrays, or tensors on their device."""
    return np.concatenate(parts, axis) if type(parts[0]) is np.ndarray else sys.modules["torch"].cat(list(parts), axis)


def checked_cast(name: str, array: Array, dtype: DTypeLike) -> tuple[Array, bool]:
    """`array` in `dtype`, and whether floats were rounded. Any other change of a value raises."""
    dtype = np.dtype(dtype)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name}: expected {dtype} values, got {array.dtype}: {array.ravel()[:3]}")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype, copy=False)
        changed = np.isinf(cast) & np.isfinite(array) if dtype.kind == "f" else cast != array
    if changed.any():
        raise ValueError(f"{name}: expected {dtype} values, got {array[changed][0]} ({array.dtype})")
    return cast, dtype.kind == "f" and not np.array_equal(cast, array, equal_nan=True)
