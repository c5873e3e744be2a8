"""The one unpickler: it rebuilds containers, arrays, tensors and spaces, and runs none of a file's code.

No global is ever imported on a file's word. Each allowed name maps to a stand-in written here, because NumPy's and
torch's own rebuilders trust their arguments: given an object dtype, they take a file's bytes for pointers.
"""

import io
import math
import os
import pickle
import zipfile
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from typing import IO, Any, Literal

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rollstore.errors import FormatError

StandIn = Callable[[str, str], Any]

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
    "BFloat16Storage": "V2",
    "ComplexFloatStorage": "c8",
    "ComplexDoubleStorage": "c16",
}
_TORCH_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "bfloat16", "float16", "float32", "float64")
# An expanded tensor has more elements than its storage. Past this many, it is a way to exhaust memory.
_MOST_EXPANDED = 1 << 20


class Refused(FormatError):
    """A pickle names a class or a function that is not on the allow-list."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class Inert:
    """Stands for a class or a function that is not on the allow-list, and its instances for what that would have made.

    Attributes:
        name: The module and the name that the pickle gave.
        arguments: What it was called with.
        state: What its `__setstate__` would have got: for most objects, the dict of their attributes.
    """

    name: str
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any) -> "Inert":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "Inert":
        """What a function returned may be called in its turn, as cloudpickle's classes are."""
        return type(self)(*arguments)


def load(path: str | os.PathLike[str], *, tensors: Literal["numpy", "torch"] = "numpy") -> Any:
    """Read a pickle of plain data, giving torch's tensors as NumPy arrays or as tensors that own their memory."""
    if tensors not in ("numpy", "torch"):
        raise ValueError(f"tensors must be 'numpy' or 'torch', got {tensors!r}")
    wrap: Callable[[NDArray[Any]], Any] = np.asarray
    if tensors == "torch":
        import torch

        wrap = torch.from_numpy
    try:
        return read(path, wrap)
    except FormatError as error:
        raise FormatError(f"{os.fspath(path)}: {error}") from None
    except OSError:
        raise
    except Exception as error:  # A damaged pickle can end in any exception at all.
        raise FormatError(f"{os.fspath(path)} is a damaged pickle ({type(error).__name__}: {error})") from error


def read(path: str | os.PathLike[str], wrap: Callable[[NDArray[Any]], Any] = np.asarray) -> Any:
    """A pickle, or what `torch.save` wrote before torch 1.6: five pickles, then each storage's size and values."""
    with open(path, "rb") as file:
        return _read(file, wrap)


def read_torch(file: IO[bytes], wrap: Callable[[NDArray[Any]], Any] = np.asarray) -> Any:
    """What any version of `torch.save` wrote."""
    is_zip = file.read(4) == b"PK\x03\x04"
    if not is_zip:
        return _read(file, wrap)
    with zipfile.ZipFile(file) as archive:
        return read_torch_zip(archive, wrap)


def _read(file: IO[bytes], wrap: Callable[[NDArray[Any]], Any]) -> Any:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    content = _Unpickler(file).load()
    if type(content) is int and content == _TORCH_MAGIC:
        _, system = (_Unpickler(file).load() for _ in range(2))
        storages = _Storages(file, size, system["little_endian"])
        content = storages.load()
        for key in _Unpickler(file).load():
            file.seek(8, os.SEEK_CUR)
            storages.fill(key, file)
        storages.check()
    return _finish(content, wrap, {})


def loads(pickled: bytes, *, stand_in: StandIn | None = None, inert: bool = False) -> Any:
    """Read a pickle of plain data.

    Args:
        stand_in: Is asked first for each module and name, and gives what is to stand for it, or None.
        inert: What is not on the allow-list becomes an `Inert`, for the caller to read or refuse.
    """
    unpickler = _Unpickler(io.BytesIO(pickled))
    unpickler.inert = inert
    unpickler.stand_in = stand_in
    return _finish(unpickler.load(), np.asarray, {})


def read_torch_zip(archive: zipfile.ZipFile, wrap: Callable[[NDArray[Any]], Any] = np.asarray) -> Any:
    """What `torch.save` writes: a pickle, and a member for each storage."""
    names = archive.namelist()
    folder = next(name for name in names if name.rpartition("/")[2] == "data.pkl").removesuffix("data.pkl")
    is_little = f"{folder}byteorder" not in names or archive.read(f"{folder}byteorder") == b"little"
    with archive.open(f"{folder}data.pkl") as file:
        storages = _Storages(file, sum(entry.file_size for entry in archive.infolist()), is_little)
        content = storages.load()
    for key in list(storages.unfilled):
        with archive.open(f"{folder}data/{key}") as member:
            storages.fill(key, member)
    return _finish(content, wrap, {})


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
                self.value.dtype = np.dtype(fields.get("dtype", np.int64))  # Older constructors take none.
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


class _Attributes(_Pending):
    """An object that is read as the dict of its attributes."""

    def __setstate__(self, state: Any) -> None:
        self.value = dict(state)


class _Fields(tuple[Any, ...]):
    """A named tuple, whose names are not in the pickle."""

    def __new__(cls, *fields: Any) -> Any:
        return fields


class _Text(str):
    """A subclass of `str`, which is read as a plain one."""

    def __new__(cls, text: str) -> Any:
        return str(text)


class _Tensor:
    def __init__(self, storage: NDArray[Any], offset: int, shape: Any, strides: Any, *autograd: Any) -> None:
        size = storage.dtype.itemsize
        if storage.dtype.hasobject or math.prod(shape) > max(storage.size, _MOST_EXPANDED):
            raise FormatError(f"a tensor of shape {shape} does not fit its storage of {storage.size} elements")
        # This constructor checks that every element lies inside the buffer.
        self._view: NDArray[Any] = np.ndarray(shape, storage.dtype, storage, offset * size, [size * s for s in strides])

    def __setstate__(self, state: Any) -> None:
        pass

    def array(self) -> NDArray[Any]:
        """A copy, for once the storage is filled."""
        if self._view.dtype.kind == "V":  # A bfloat16 is the upper half of a float32.
            return np.asarray(self._view.view("<u2").astype(np.uint32) << np.uint32(16)).view(np.float32)
        return self._view.astype(self._view.dtype.newbyteorder("="), order="C")


def _from_buffer(data: Any, dtype: _DType, shape: Any, order: Any, axes: Any = None) -> NDArray[Any]:
    flat: NDArray[Any] = np.frombuffer(data, dtype.value).copy()  # frombuffer refuses object dtypes
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


def _scalar(dtype: _DType, data: bytes = b"") -> Any:
    return np.frombuffer(data, dtype.value)[0] if data else dtype.value.type()


def read_storage(blob: bytes) -> NDArray[Any]:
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
    "collections.Counter": dict,
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda factory=None: {},
    "collections.deque": lambda items=(), maxlen=None: deque(items, maxlen),
    "builtins.list": _Pending,  # only ever the factory of a defaultdict
    "torch._utils._rebuild_parameter": lambda data, *autograd: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *autograd: data,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, arguments, attributes: rebuild(*arguments),
    "torch.Tensor": _Pending,  # only ever the `kind` above
    "torch.Size": tuple,
    "torch.device": _Pending,
    "stable_baselines3.her.goal_selection_strategy.GoalSelectionStrategy": _Pending,
    "easydict.EasyDict": OrderedDict,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "numpy.dtype": _DType,
    "numpy.ndarray": _Pending,  # only ever an argument of _reconstruct
    "torch._utils._rebuild_tensor_v2": _Tensor,
    "torch.storage._load_from_bytes": read_storage,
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
    inert = False
    stand_in: StandIn | None = None

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on whatever it names, so it only gets objects made for it.
        own = None if self.stand_in is None else self.stand_in(module, name)
        if own is not None:
            return own
        key = f"{module}.{name}".replace("numpy._core.", "numpy.core.").replace("__builtin__.", "builtins.")
        if key in _CALLS:
            return partial(_CALLS[key])
        if key in _SPACES:
            return type(name, (_Space,), {"kind": name})
        if module == "torch" and (name in _STORAGES or name in _TORCH_DTYPES):
            return name
        if module.startswith("stable_baselines3.") and name.endswith("ReplayBuffer"):
            return type(name, (_Attributes,), {})
        if key == "torch.torch_version.TorchVersion":
            return type(name, (_Text,), {})
        if name in ("Transition", "Experience"):  # What the tutorials call their named tuples.
            return type(name, (_Fields,), {})
        if self.inert:
            return type("Inert", (Inert,), {"name": f"{module}.{name}"})
        if module.startswith("pandas."):
            raise Refused("it is a pickle of pandas objects, which could run code: pass the DataFrame itself", key)
        raise Refused(
            f"refusing to unpickle {module}.{name}, which could run code: only containers, numbers, strings, "
            "NumPy arrays, torch tensors and Gymnasium spaces are allowed",
            key,
        )


class _StorageUnpickler(_Unpickler):
    def persistent_load(self, pid: Any) -> Any:
        return pid


class _Storages(_Unpickler):
    """Makes each storage empty, since its elements come after the pickle. Together they have `size` bytes at most."""

    def __init__(self, file: IO[bytes], size: int, is_little: bool) -> None:
        super().__init__(file)
        self._left, self._order = size, "<" if is_little else ">"
        self.unfilled: dict[str, NDArray[Any]] = {}

    def persistent_load(self, pid: Any) -> NDArray[Any]:
        _, kind, key, _, count, *_ = pid
        if key not in self.unfilled:
            dtype = np.dtype(self._order + _STORAGES[kind])
            self._left -= count * dtype.itemsize
            if self._left < 0:
                raise FormatError("its tensors are larger than the file, which may have been cut short")
            self.unfilled[key] = np.zeros(count, dtype)
        return self.unfilled[key]

    def fill(self, key: str, file: Any) -> None:
        room = self.unfilled.pop(key).view(np.uint8)
        for start in range(0, len(room), 1 << 24):
            if file.readinto(piece := room[start : start + (1 << 24)]) != len(piece):
                raise FormatError("a tensor's values end early")

    def check(self) -> None:
        if self.unfilled:
            raise FormatError("a tensor's values are missing")


def _finish(value: Any, wrap: Callable[[NDArray[Any]], Any], seen: dict[int, tuple[Any, Any]]) -> Any:
    """Replace the stand-ins within `value`. What the pickle shared stays shared."""
    if isinstance(value, _Pending):
        value = value.value
    objects = isinstance(value, np.ndarray) and value.dtype.hasobject
    if not objects and not isinstance(value, (dict, list, deque, tuple, _Tensor, Inert)):
        return value
    if id(value) in seen:
        return seen[id(value)][1]
    result = value
    seen[id(value)] = value, result
    if isinstance(value, _Tensor):
        result = wrap(value.array())
    elif isinstance(value, Inert):
        value.arguments = _finish(value.arguments, wrap, seen)
        value.state = _finish(value.state, wrap, seen)
    elif isinstance(value, tuple):
        result = tuple(_finish(item, wrap, seen) for item in value)
    elif isinstance(value, dict):
        for key in value:
            value[key] = _finish(value[key], wrap, seen)
    elif isinstance(value, list):
        value[:] = [_finish(item, wrap, seen) for item in value]
    elif isinstance(value, deque):
        result = deque([_finish(item, wrap, seen) for item in value], value.maxlen)
    else:
        for index in np.ndindex(value.shape):
            value[index] = _finish(value[index], wrap, seen)
    seen[id(value)] = value, result
    return result
