"""Infos and metadata as JSON. Reading it builds only numbers, strings, arrays and containers."""

import base64
import functools
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from rollstore.storage.spaces import DTYPES

# An object with this key stands for a value that JSON lacks; the key's value says which kind.
_KIND = "$"


@dataclass
class _Unknown:
    """An object that only a pickle could keep."""

    name: str
    value: Any

    def refuse(self) -> NoReturn:
        message = f"{self.name}: expected numbers, strings, arrays, lists and dicts, got {type(self.value).__name__}"
        if self.name.partition("/")[0] == "info":
            message += ". Nothing is pickled, so convert it, or leave it out by listing the keys to store in info="
        raise TypeError(message)

    def describe(self) -> str:
        return repr(self.value)


_Encoder = functools.partial(json.JSONEncoder, separators=(",", ":"), allow_nan=False, check_circular=False)
_dump = _Encoder(default=_Unknown.refuse).encode
_dump_with_reprs = _Encoder(default=_Unknown.describe).encode


def dumps(value: Any, name: str, *, exact: bool = True, reprs: bool = False) -> str:
    """JSON for `value`. Unless `exact`, arrays and tuples become lists, and NumPy's scalars Python's.

    An object of any other kind raises `TypeError`, or with `reprs` becomes its `repr`.
    """
    dump = _dump_with_reprs if reprs else _dump
    try:
        return dump(_encode(value, name, exact))
    except RecursionError:
        raise ValueError(f"{name}: expected a value that does not contain itself") from None


def loads(text: str) -> Any:
    return json.loads(text, object_hook=_decode)


def _encode(value: Any, name: str, exact: bool) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else {_KIND: "float", "value": str(value)}
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Mapping):
        items = [(key, _encode(item, f"{name}/{key}", exact)) for key, item in value.items()]
        if all(isinstance(key, str) and key != _KIND for key in value):
            return dict(items)
        return {_KIND: "dict", "value": [[_encode(key, name, True), item] for key, item in items]}
    if isinstance(value, list | tuple):
        items = [_encode(item, name, exact) for item in value]
        return {_KIND: "tuple", "value": items} if exact and isinstance(value, tuple) else items
    if isinstance(value, bytes):
        return {_KIND: "bytes", "value": base64.b64encode(value).decode()}
    # A long double is no Python number even after `tolist`.
    if hasattr(type(value), "__array__") and not isinstance(value, np.longdouble | np.clongdouble):
        return _encode_array(value, name, exact)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return _Unknown(name, value)


def _encode_array(value: Any, name: str, exact: bool) -> Any:
    try:
        array = np.asarray(value)
    except (RuntimeError, TypeError) as error:
        raise TypeError(f"{name}: expected an array that NumPy can read, got {value!r:.80} ({error})") from error
    if not exact:
        return _encode(array.tolist(), name, exact)
    if array.dtype.name not in DTYPES:
        return {_KIND: "objects", "shape": array.shape, "value": _encode(array.reshape(-1).tolist(), name, exact)}
    data = base64.b64encode(array.astype(array.dtype.name, copy=False).tobytes()).decode()
    shape = None if isinstance(value, np.generic) else array.shape
    return {_KIND: "array", "dtype": array.dtype.name, "shape": shape, "value": data}


def _decode(item: dict[str, Any]) -> Any:
    match item.get(_KIND):
        case None:
            return item
        case "array" if item["dtype"] in DTYPES:
            array = np.frombuffer(base64.b64decode(item["value"]), item["dtype"])
            return array[0] if item["shape"] is None else array.reshape(item["shape"]).copy()
        case "objects":
            return np.fromiter(item["value"], object).reshape(item["shape"])
        case "float":
            return float(item["value"])
        case "tuple":
            return tuple(item["value"])
        case "dict":
            return dict(item["value"])
        case "bytes":
            return base64.b64decode(item["value"])
    raise ValueError(f"a value of the unknown kind {item[_KIND]!r}")
