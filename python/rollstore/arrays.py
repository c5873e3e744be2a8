"""NumPy arrays from tensors, and casts that do not change values unnoticed. torch is never imported here."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rollstore.nested import map_leaves

Array = NDArray[Any]
ArrayKind = Literal["numpy", "torch", "jax"]


def to_numpy(value: Any) -> Any:
    """Arrays for tensors on any device and for lists, in dicts and tuples. They may share memory."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, Mapping):
        return {key: to_numpy(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return map_leaves(to_numpy, value)
    if not hasattr(value, "detach"):
        array = np.asarray(value)
        return array.astype(np.float32) if array.dtype.kind == "V" and array.dtype.name == "bfloat16" else array
    try:
        return value.numpy()
    except (TypeError, RuntimeError):  # It is on another device, needs gradients, or has a dtype that NumPy lacks.
        narrow = value.is_floating_point() and str(value.dtype) not in ("torch.float16", "torch.float64")
        return (value.float() if narrow else value).numpy(force=True)


def kind_of(value: Any) -> ArrayKind:
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        return "torch"
    return "jax" if "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array) else "numpy"


def new_zeros(like: Any, shape: Sequence[int]) -> Any:
    """Zeros in the dtype of an array or a tensor, and on its device."""
    return np.zeros(shape, like.dtype) if type(like) is np.ndarray else like.new_zeros(tuple(shape))


def beside(like: Any, values: Array) -> Any:
    """`values` as they are, or if `like` is a tensor in its dtype and on its device."""
    return values if type(like) is np.ndarray else sys.modules["torch"].from_numpy(values).to(like.device, like.dtype)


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
