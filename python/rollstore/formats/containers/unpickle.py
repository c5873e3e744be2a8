"""The one unpickler: it rebuilds containers, arrays, tensors and spaces, and runs none of a file's code.

No global is ever imported on a file's word. Each allowed name maps to a stand-in written here, because NumPy's and
torch's own rebuilders trust their arguments: given an object dtype, they take a file's bytes for pointers.
"""

import io
import math
import os
import pickle
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rollstore.errors import FormatError

_TORCH_MAGIC = 119547037146038801333356
_STORAGES = {
    "BoolStorage": "?",
    "ByteStorage": "u1",
    "CharStorage": "i1",
    "ShortStorage": "i2",
    "IntStorage": "i4",
    "LongStorage": "i8",
    "HalfStorage": "f2",
    "FloatStorage": "f4",
    "DoubleStorage": "f8",
}
# An expanded tensor has more elements than its storage. Past this many, it is a way to exhaust memory.
_MOST_EXPANDED = 1 << 20


def load(path: str | os.PathLike[str], *, tensors: Literal["numpy", "torch"] = "numpy") -> Any:
    """Read a pickle of plain data, giving torch's tensors as NumPy arrays or as tensors that own their memory."""
    if tensors not in ("numpy", "torch"):
        raise ValueError(f"tensors must be 'numpy' or 'torch', got {tensors!r}")
    wrap: Callable[[NDArray[Any]], Any] = np.asarray
    if tensors == "torch":
        import torch

        wrap = torch.from_numpy
    with open(path, "rb") as file:
        try:
            return _finish(_Unpickler(file).load(), wrap, {})
        except FormatError as error:
            raise FormatError(f"{os.fspath(path)}: {error}") from None
        except Exception as error:  # A damaged pickle can end in any exception at all.
            raise FormatError(f"{os.fspath(path)} is a damaged pickle ({type(error).__name__}: {error})") from error


class _Pending:
    """An object that is made empty and then given its state. `_finish` swaps it for its value."""

    value: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _DType(_Pending):
    def __init__(self, code: str, *options: Any) -> None:
        self.value = np.dtype(str(code))
        if self.value.kind == "V":
            raise FormatError("structured arrays are not read")

    def __setstate__(self, state: Any) -> None:
        if self.value.kind in "mM":
            raise FormatError("arrays of dates are not read")
        self.value = self.value.newbyteorder(state[1])


class _Array(_Pending):
    def __setstate__(self, state: Any) -> None:
        shape, dtype, fortran, data = state[-4:]
        if isinstance(data, list):
            self.value = np.fromiter(data, object, len(data)).reshape(shape)
        else:
            self.value = _from_buffer(data, dtype, shape, "F" if fortran else "C")


class _Space(_Pending):
    kind: str

    def __setstate__(self, state: Any) -> None:
        fields = _finish(dict(state), np.asarray, {})
        start = {"start": fields["start"]} if np.any(fields.get("start", 0)) else {}
        match self.kind:
            case "Box":
                self.value = spaces.Box(fields["low"], fields["high"], dtype=fields["dtype"])
            case "Discrete":
                self.value = spaces.Discrete(fields["n"], **start)
            case "MultiDiscrete":
                self.value = spaces.MultiDiscrete(fields["nvec"], dtype=fields["dtype"], **start)
            case "MultiBinary":
                self.value = spaces.MultiBinary(fields["n"])
            case "Text":
                charset = "".join(sorted(fields["_char_set"]))
                self.value = spaces.Text(fields["max_length"], min_length=fields["min_length"], charset=charset)
            case "Dict":
                self.value = spaces.Dict(OrderedDict(fields["spaces"]))
            case "Tuple":
                self.value = spaces.Tuple(fields["spaces"])


class _Tensor:
    def __init__(self, storage: NDArray[Any], offset: int, shape: Any, strides: Any, *autograd: Any) -> None:
        size = storage.dtype.itemsize
        if storage.dtype.hasobject or math.prod(shape) > max(storage.size, _MOST_EXPANDED):
            raise FormatError(f"a tensor of shape {shape} does not fit its storage of {storage.size} elements")
        # This constructor checks that every element lies inside the buffer.
        view: NDArray[Any] = np.ndarray(shape, storage.dtype, storage, offset * size, [size * s for s in strides])
        self.value = view.astype(view.dtype.newbyteorder("="), order="C")


def _from_buffer(data: Any, dtype: _DType, shape: Any, order: Any, axes: Any = None) -> NDArray[Any]:
    flat: NDArray[Any] = np.frombuffer(data, dtype.value).copy()  # frombuffer refuses object dtypes
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _scalar(dtype: _DType, data: bytes = b"") -> Any:
    return np.frombuffer(data, dtype.value)[0] if data else dtype.value.type()


def _storage(blob: bytes) -> NDArray[Any]:
    """Read torch's legacy serialization of one storage: five pickles, a count and the elements."""
    file = io.BytesIO(blob)
    magic, _, system, header, _ = (_StorageUnpickler(file).load() for _ in range(5))
    if magic != _TORCH_MAGIC:
        raise FormatError("a tensor's storage is not in torch's format")
    dtype = np.dtype(("<" if system["little_endian"] else ">") + _STORAGES[header[1]])
    return np.frombuffer(blob, dtype, header[4], file.tell() + 8)


_CALLS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda text, encoding: text.encode("latin-1"),
    "builtins.bytearray": lambda data=b"": bytearray(memoryview(data)),
    "builtins.bytes": lambda: b"",
    "builtins.complex": complex,
    "builtins.frozenset": frozenset,
    "builtins.set": set,
    "collections.OrderedDict": OrderedDict,
    "easydict.EasyDict": OrderedDict,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "numpy.dtype": _DType,
    "numpy.ndarray": _Pending,  # only ever an argument of _reconstruct
    "torch._utils._rebuild_tensor_v2": _Tensor,
    "torch.storage._load_from_bytes": _storage,
    # A space that was sampled from carries its generator, which is dropped.
    "numpy.random._pcg64.PCG64": _Pending,
    "numpy.random._pickle.__bit_generator_ctor": _Pending,
    "numpy.random._pickle.__generator_ctor": _Pending,
    "numpy.random._pickle.__randomstate_ctor": _Pending,
    "numpy.random.bit_generator.SeedSequence": _Pending,
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": _Pending,
}
_SPACES = {
    f"{package}.spaces.{module}.{module.title().replace('_', '')}"
    for package in ("gym", "gymnasium")
    for module in ("box", "dict", "discrete", "multi_binary", "multi_discrete", "text", "tuple")
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on whatever it names, so it only gets objects made for it.
        key = f"{module}.{name}".replace("numpy._core.", "numpy.core.").replace("__builtin__.", "builtins.")
        if key in _CALLS:
            return partial(_CALLS[key])
        if key in _SPACES:
            return type(name, (_Space,), {"kind": name})
        if module == "torch" and name in _STORAGES:
            return name
        raise FormatError(
            f"refusing to unpickle {module}.{name}, which could run code: only containers, numbers, strings, "
            "NumPy arrays, torch tensors and Gymnasium spaces are allowed"
        )


class _StorageUnpickler(_Unpickler):
    def persistent_load(self, pid: Any) -> Any:
        return pid


def _finish(value: Any, wrap: Callable[[NDArray[Any]], Any], seen: dict[int, tuple[Any, Any]]) -> Any:
    """Replace the stand-ins within `value`. What the pickle shared stays shared."""
    if isinstance(value, _Pending):
        value = value.value
    objects = isinstance(value, np.ndarray) and value.dtype.hasobject
    if not objects and not isinstance(value, (dict, list, tuple, _Tensor)):
        return value
    if id(value) in seen:
        return seen[id(value)][1]
    result = value
    seen[id(value)] = value, result
    if isinstance(value, _Tensor):
        result = wrap(value.value)
    elif isinstance(value, tuple):
        result = tuple(_finish(item, wrap, seen) for item in value)
    elif isinstance(value, dict):
        for key in value:
            value[key] = _finish(value[key], wrap, seen)
    elif isinstance(value, list):
        value[:] = [_finish(item, wrap, seen) for item in value]
    else:
        for index in np.ndindex(value.shape):
            value[index] = _finish(value[index], wrap, seen)
    seen[id(value)] = value, result
    return result
