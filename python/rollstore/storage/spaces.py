"""Gymnasium spaces as JSON, and back. Gymnasium is imported late: reading a dataset does not need it."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from gymnasium import Space

Json = dict[str, Any]

MAX_NESTING = 16
DTYPES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    "float16",
    "float32",
    "float64",
)


def dtype_name(name: str, dtype: Any) -> str:
    """NumPy's name for a dtype that can be stored, given as NumPy or torch would take it."""
    try:
        found = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype).name
    except TypeError:
        found = None
    if found not in DTYPES or dtype is None:
        raise TypeError(f"{name}: expected one of the dtypes {', '.join(DTYPES)}, got {dtype!r}")
    return found


def shape_of(name: str, shape: Any) -> list[int]:
    """A shape as a list, given as a sequence of sizes or as one."""
    try:
        sizes = [operator.index(size) for size in (shape if np.iterable(shape) else [shape])]
    except TypeError:
        sizes = [-1]
    if not all(0 <= size < 2**63 for size in sizes):
        raise ValueError(f"{name}: expected a shape, got {shape!r}")
    return sizes


def check_space(name: str, space: Space[Any]) -> None:
    """Refuse, by name, a space that cannot be stored."""
    to_json(space, name)


def to_json(space: Space[Any], name: str = "space", depth: int = 0) -> Json:
    from gymnasium import spaces

    if depth > MAX_NESTING:
        raise ValueError(f"{name}: expected spaces nested at most {MAX_NESTING} deep")
    match space:
        case spaces.Box():
            bounds = {"low": _bound(space.low), "high": _bound(space.high)}
            return {
                "type": "Box",
                "dtype": dtype_name(name, space.dtype),
                "shape": shape_of(name, space.shape),
                **bounds,
            }
        case spaces.Discrete():
            return {
                "type": "Discrete",
                "dtype": dtype_name(name, space.dtype),
                "n": int(space.n),
                "start": int(space.start),
            }
        case spaces.MultiDiscrete():
            start = np.asarray(getattr(space, "start", np.zeros_like(space.nvec))).tolist()
            return {
                "type": "MultiDiscrete",
                "dtype": dtype_name(name, space.dtype),
                "nvec": space.nvec.tolist(),
                "start": start,
            }
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return {"type": "Text", **lengths, "charset": "".join(sorted(space.character_set))}
        case spaces.Dict():
            if not all(isinstance(key, str) for key in space.spaces):
                raise TypeError(f"{name}: expected a Dict whose keys are strings, got {list(space.spaces)}")
            items = [[key, to_json(item, f"{name}/{key}", depth + 1)] for key, item in space.spaces.items()]
            return {"type": "Dict", "spaces": items}
        case spaces.Tuple():
            return {
                "type": "Tuple",
                "spaces": [to_json(item, f"{name}/{i}", depth + 1) for i, item in enumerate(space.spaces)],
            }
    raise UnsupportedSpace(
        f"{name}: expected a Gymnasium Box, Discrete, MultiDiscrete, MultiBinary, Text, Dict or Tuple, got {space!r}"
    )


class UnsupportedSpace(TypeError, ValueError):
    """A space of a kind that cannot be stored."""


def array_json(name: str, shape: Any, dtype: Any) -> Json:
    """The Box that holds every array of this shape and dtype."""
    dtype = dtype_name(name, dtype)
    if dtype == "bool":
        low, high = 0, 1
    else:
        low, high = ("-inf", "inf") if "float" in dtype else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))  # type: ignore[assignment]
    return {"type": "Box", "dtype": dtype, "shape": shape_of(name, shape), "low": low, "high": high}


def widest_space(name: str, shape: Any, dtype: Any) -> Space[Any]:
    """As `array_json`, for values that come without a space."""
    return from_json(array_json(name, shape, dtype))


def _bound(values: np.ndarray[Any, Any]) -> Any:
    """One number if all are equal, else all of them in a flat list. JSON has no infinity, so that is a string."""
    flat = values.reshape(-1)
    numbers = (flat[:1] if flat.size and (flat == flat[0]).all() else flat).tolist()
    numbers = [number if math.isfinite(number) else str(number) for number in numbers]
    return numbers[0] if len(numbers) == 1 else numbers


def from_json(space: Json) -> Space[Any]:
    from gymnasium import spaces

    dtype: Any = np.dtype(space.get("dtype", "int64")).type
    match space["type"]:
        case "Box":
            shape = tuple(space["shape"])
            low, high = (np.resize(np.array(space[key], dtype=object).astype(dtype), shape) for key in ("low", "high"))
            return spaces.Box(low, high, shape, dtype)
        case "Discrete":
            # Older Gymnasium takes no dtype here and no start below, so they are passed only where they matter.
            options: Json = {} if dtype is np.int64 else {"dtype": dtype}
            return spaces.Discrete(int(space["n"]), start=int(space["start"]), **options)
        case "MultiDiscrete":
            options = {"start": space["start"]} if np.any(space["start"]) else {}
            return spaces.MultiDiscrete(space["nvec"], dtype, **options)
        case "MultiBinary":
            return spaces.MultiBinary(space["n"])
        case "Text":
            return spaces.Text(space["max_length"], min_length=space["min_length"], charset=space["charset"])
        case "Dict":
            return spaces.Dict([(key, from_json(item)) for key, item in space["spaces"]])
    return spaces.Tuple([from_json(item) for item in space["spaces"]])


def leaf_layout(space: Json) -> tuple[str, list[int]]:
    """The dtype and shape of an array space's values."""
    match space["type"]:
        case "MultiBinary":
            return "int8", shape_of("n", space["n"])
        case "MultiDiscrete":
            return space["dtype"], list(np.shape(space["nvec"]))
    return space["dtype"], space.get("shape", [])


def bounds_of(space: Any) -> tuple[np.ndarray[Any, Any], ...] | None:
    """The least and the greatest value of each element."""
    from gymnasium import spaces

    edges: tuple[Any, Any]
    if isinstance(space, spaces.Box):
        edges = space.low, space.high
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        start = getattr(space, "start", 0)
        edges = start, start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    elif isinstance(space, spaces.MultiBinary):
        edges = 0, 1
    else:
        return None
    return tuple(np.full(space.shape or (), edge, space.dtype) for edge in edges)
