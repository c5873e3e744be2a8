"""Minari's JSON for spaces."""

from collections import OrderedDict
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstore.errors import FormatError


def parse(json: dict[str, Any]) -> Space[Any]:
    """The space that this describes."""
    match json["type"]:
        case "Box":
            low, high = (np.array(json[key], json["dtype"]).reshape(json["shape"]) for key in ("low", "high"))
            return spaces.Box(low, high, dtype=low.dtype.type)
        case "Discrete":
            return spaces.Discrete(json["n"], start=json.get("start", 0))
        case "MultiDiscrete":
            start = {"start": json["start"]} if np.any(json.get("start", 0)) else {}  # Gymnasium 0.28 has none
            return spaces.MultiDiscrete(json["nvec"], dtype=json["dtype"], **start)
        case "MultiBinary":
            return spaces.MultiBinary(json["n"])
        case "Text":
            return spaces.Text(json["max_length"], min_length=json["min_length"], charset=json["charset"])
        case "Dict":
            return spaces.Dict(OrderedDict((key, parse(member)) for key, member in json["subspaces"].items()))
        case "Tuple":
            return spaces.Tuple([parse(member) for member in json["subspaces"]])
    raise FormatError(f"a space of the type {json['type']!r} cannot be read")


def describe(space: Space[Any]) -> dict[str, Any]:
    """The inverse of `parse`."""
    match space:
        case spaces.Box():
            bounds = {"low": space.low.tolist(), "high": space.high.tolist()}
            return {"type": "Box", "dtype": str(space.dtype), "shape": list(space.shape), **bounds}
        case spaces.Discrete():
            return {"type": "Discrete", "dtype": "int64", "start": int(space.start), "n": int(space.n)}
        case spaces.MultiDiscrete():
            start = getattr(space, "start", np.zeros_like(space.nvec)).tolist()
            return {"type": "MultiDiscrete", "dtype": str(space.dtype), "nvec": space.nvec.tolist(), "start": start}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Text():
            lengths = {"max_length": space.max_length, "min_length": space.min_length}
            return {"type": "Text", **lengths, "charset": space.characters}
        case spaces.Dict():
            if odd := [key for key in space.spaces if "/" in key]:
                raise ValueError(f"'minari' cannot hold a Dict key with a slash, got {odd[0]!r}")
            return {"type": "Dict", "subspaces": {key: describe(member) for key, member in space.spaces.items()}}
        case spaces.Tuple():
            return {"type": "Tuple", "subspaces": [describe(member) for member in space.spaces]}
    raise ValueError(f"'minari' cannot hold a {type(space).__name__} space")


def is_picture(space: Space[Any]) -> bool:
    """Whether Minari stores this space as JPEG unless told otherwise."""
    return (
        isinstance(space, spaces.Box)
        and space.dtype == np.uint8
        and len(space.shape) in (2, 3)
        and min(space.shape[:2]) >= 32
        and bool((space.low == 0).all() and (space.high == 255).all())
    )


def has_pictures(space: Space[Any]) -> bool:
    """Whether any part of this space is a picture."""
    if isinstance(space, spaces.Dict):
        return any(map(has_pictures, space.spaces.values()))
    return any(map(has_pictures, space.spaces)) if isinstance(space, spaces.Tuple) else is_picture(space)
