"""Arrays and tensors as text. Those that share memory still do when they are rebuilt."""

from __future__ import annotations

import base64
import ctypes
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from rollstore.arrays import Array, kind_of
from rollstore.collection.state import objects

Node = dict[str, Any]
_ALIGNMENT = 16


def to_text(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data, 1)).decode()


def from_text(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


def is_array(thing: Any) -> bool:
    """Whether it is an array, a NumPy scalar or a tensor whose bytes are its values."""
    if type(thing) is np.ndarray or isinstance(thing, np.generic):
        return not thing.dtype.hasobject and thing.dtype.itemsize > 0 and thing.dtype.isbuiltin != 2
    if kind_of(thing) == "torch":
        return thing.layout is sys.modules["torch"].strided and not (thing.is_quantized or thing.is_meta)
    return kind_of(thing) == "jax" and not thing.is_deleted()


def is_parameter(thing: Any) -> bool:
    return kind_of(thing) == "torch" and isinstance(thing, sys.modules["torch"].nn.Parameter)


def on_host(thing: Any) -> Array:
    """The bits of an array of any kind. They are its own memory, if that is the host's and can be written."""
    if kind_of(thing) == "numpy":
        return np.asarray(thing)
    if kind_of(thing) == "torch":
        tensor = thing.detach().cpu()
        if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy lacks most of these dtypes.
            tensor = tensor.view(getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}"))
        return np.asarray(tensor.numpy(force=True))
    if _is_key(thing):
        thing = sys.modules["jax"].random.key_data(thing)
    array = np.array(thing)
    return array.view(f"u{array.itemsize}") if array.dtype.kind == "V" else array


def are_equal(one: Any, other: Any) -> bool:
    return bool(one.dtype == other.dtype and one.shape == other.shape) and (
        on_host(one).tobytes() == on_host(other).tobytes()
    )


def _is_key(array: Any) -> bool:
    return str(array.dtype).startswith("key<")


def _library_of(thing: Any) -> Node:
    """What turns the bits into the same kind of array again."""
    if kind_of(thing) == "numpy":
        return {"library": "numpy", "is_scalar": isinstance(thing, np.generic)}
    if kind_of(thing) == "torch":
        own = {"type": str(thing.dtype).removeprefix("torch."), "device": str(thing.device)}
        return {"library": "torch", **own, "is_parameter": is_parameter(thing), "requires_grad": thing.requires_grad}
    if _is_key(thing):
        return {"library": "jax", "key": str(sys.modules["jax"].random.key_impl(thing))}
    return {"library": "jax", "type": thing.dtype.name, "is_weak": bool(thing.weak_type)}


@dataclass
class _Span:
    """The addresses from `low` up to `high`, and the arrays that lie in them."""

    low: int
    high: int
    members: list[tuple[Node, Array]]


def _span_of(node: Node, array: Array) -> _Span:
    low = high = array.ctypes.data
    if array.size:
        reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
        low += sum(reach for reach in reaches if reach < 0)
        high += sum(reach for reach in reaches if reach > 0) + array.itemsize
    return _Span(low, high, [(node, array)])


def _joined(spans: list[_Span]) -> list[_Span]:
    """Spans that overlap become one."""
    joined: list[_Span] = []
    for span in sorted(spans, key=lambda span: span.low):
        if joined and span.low < joined[-1].high:
            joined[-1].high = max(joined[-1].high, span.high)
            joined[-1].members += span.members
        else:
            joined.append(span)
    return joined


def store(arrays: Sequence[tuple[Node, Any]], simulators: Mapping[int, Any]) -> list[str]:
    """Write into each node where its array lies, and return the blocks of memory that the nodes name.

    Args:
        simulators: MuJoCo's models and data, by their nodes' numbers. A view of one of their fields names that field.
    """
    spans = []
    for node, thing in arrays:
        node.update(_library_of(thing))
        spans.append(_span_of(node, on_host(thing)))
    fields = _fields_of(simulators) if any(_is_native_view(thing) for _, thing in arrays) else []
    blocks: list[Any] = []
    for span in _joined(spans):
        field = next((field for field in fields if field.low <= span.low < span.high <= field.high), None)
        if field is not None:
            _place(span, field.low, field.members[0][0])
            continue
        if len(span.members) == 1:  # Leave out what lies between its elements.
            span = _span_of(span.members[0][0], span.members[0][1].copy(order="K"))
        padding = span.low % _ALIGNMENT
        _place(span, span.low - padding, {"block": len(blocks)})
        blocks.append(to_text(bytes(padding) + ctypes.string_at(span.low, span.high - span.low)))
    return blocks


def _place(span: _Span, start: int, memory: Node) -> None:
    for node, array in span.members:
        node.update(memory, offset=array.ctypes.data - start)
        node.update(
            dtype=objects.plain(dtype_to_descr(array.dtype)), shape=list(array.shape), strides=list(array.strides)
        )


def _is_native_view(thing: Any) -> bool:
    while type(thing) is np.ndarray:
        thing = thing.base
    return type(thing).__name__ == "PyCapsule"


def _fields_of(simulators: Mapping[int, Any]) -> list[_Span]:
    fields = []
    for number, holder in simulators.items():
        for name in dir(holder):
            value = getattr(holder, name, None)
            if type(value) is np.ndarray:
                fields.append(_span_of({"simulator": number, "field": name}, value))
    return fields


def rebuild(node: Node, block: Callable[[int], bytearray], simulator_at: Callable[[int], Any]) -> Any:
    """The array of a node, as a view of one of the blocks or simulators."""
    dtype = descr_to_dtype(node["dtype"])
    memory = block(node["block"]) if "block" in node else getattr(simulator_at(node["simulator"]), node["field"])
    if dtype.hasobject or (type(memory) is np.ndarray and memory.dtype.hasobject):
        raise ValueError("an array's bytes are to be taken for objects")
    # This constructor checks that every element lies inside the memory.
    array: Array = np.ndarray(node["shape"], dtype, memory, node["offset"], node["strides"])
    if node["library"] == "torch":
        return _as_tensor(array, node)
    if node["library"] == "jax":
        return _as_jax(array, node)
    return array[()] if node["is_scalar"] else array


def _as_tensor(array: Array, node: Node) -> Any:
    torch = objects.torch()
    tensor = torch.from_numpy(array).view(getattr(torch, node["type"])).to(node["device"])
    if node["is_parameter"]:
        return torch.nn.Parameter(tensor, node["requires_grad"])
    return tensor.requires_grad_(node["requires_grad"])


def _as_jax(array: Array, node: Node) -> Any:
    import jax

    if "key" in node:
        return jax.random.wrap_key_data(jax.numpy.array(array), impl=node["key"])
    if node["is_weak"] and not array.ndim:
        return jax.numpy.array(array.item())
    return jax.numpy.array(array.view(jax.numpy.dtype(node["type"])))


def simulator(name: str, data: bytes) -> Any:
    """MuJoCo's model or data, from the bytes in which MuJoCo itself saves it."""
    import mujoco

    cls = {"MjModel": mujoco.MjModel, "MjData": mujoco.MjData}[name]
    made = cls.__new__(cls)
    made.__setstate__(data)
    return made
