"""Pickles arrays and tensors that share memory so that they still do."""

import sys
from operator import methodcaller
from typing import Any

import numpy as np


class SharedViews:
    """For the pickles of one value."""

    def __init__(self) -> None:
        self._arrays: list[Any] = []
        self._tensors: list[Any] = []
        self._owners: dict[int, Any] | None = None

    def reduce(self, thing: Any) -> tuple[Any, ...] | None:
        tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
        if type(thing) is np.ndarray and thing.size and not thing.dtype.hasobject:
            if type(thing.base) is tensor_type:
                return methodcaller("numpy"), (thing.base,)
            if type(thing.base) is np.ndarray and thing.base.flags.c_contiguous:
                return np.ndarray, _view_of(thing.base, thing)
            if thing.flags.c_contiguous:
                self._arrays.append(thing)
        elif type(thing) is tensor_type and thing.is_cpu and not (thing.requires_grad or thing.is_sparse):
            if self._owners and id(thing) in self._owners:
                return _tensor_over, _view_of(self._owners[id(thing)], thing.numpy())
            if not thing.untyped_storage().resizable():
                self._tensors.append(thing)
        return None

    def resolve(self) -> bool:
        """Whether the first pickle has to be made again. A tensor does not say which array it was made from."""
        if self._owners is not None:
            return False
        spans = [(array.ctypes.data, array) for array in self._arrays] if self._tensors else []
        self._owners = {
            id(tensor): array
            for tensor in self._tensors
            for start, array in spans
            if 0 <= tensor.data_ptr() - start < array.nbytes
        }
        return bool(self._owners)


def _view_of(whole: Any, part: Any) -> tuple[Any, ...]:
    return part.shape, part.dtype, whole, part.ctypes.data - whole.ctypes.data, part.strides


def _tensor_over(*view: Any) -> Any:
    import torch

    return torch.from_numpy(np.ndarray(*view))
