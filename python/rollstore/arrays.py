"""NumPy arrays from tensors, and casts that do not change values unnoticed. torch is never imported here."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rollstore.nested import map_leaves

Array = NDArray[Any]


def to_numpy(value: Any) -> Any:
    """Arrays for tensors on any device and for lists, keeping dicts and tuples. They may share memory."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, dict | tuple):
        return map_leaves(to_numpy, value)
    if not hasattr(value, "detach"):
        return np.asarray(value)
    try:
        return value.numpy()
    except (TypeError, RuntimeError):  # It is on another device, needs gradients, or has a dtype that NumPy lacks.
        narrow = value.is_floating_point() and str(value.dtype) not in ("torch.float16", "torch.float64")
        return (value.float() if narrow else value).numpy(force=True)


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
