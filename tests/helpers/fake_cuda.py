"""Tensors that say they are on a GPU and have real values. Devices do not mix.

Each transfer that makes the host wait is noted: a copy to the host, and an upload without `non_blocking`.
"""

import contextlib
from types import SimpleNamespace

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

GPU = torch.device("cuda", 0)
COPIES = []  # The dtype and the number of elements of each.
_ATTRIBUTES = {"device": GPU, "is_cpu": False, "is_cuda": True}
_TO_HOST = {"cpu", "numpy", "tolist", "item", "__bool__", "__int__", "__float__", "__index__", "__array__", "nonzero"}


class OnGpu(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return _call(function, args, dict(kwargs or {}))


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return _call(function, args, dict(kwargs or {}))


def _call(function, args, kwargs):
    name, inputs = function.__name__, [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    there = [tensor for tensor in inputs if type(tensor) is OnGpu]
    with torch._C.DisableTorchFunction():
        if name == "__get__" and there and function.__self__.__name__ in _ATTRIBUTES:
            return _ATTRIBUTES[function.__self__.__name__]
        devices = [each for each in (*args[1:], kwargs.get("device")) if isinstance(each, str | torch.device)]
        wanted = torch.device(devices[0]).type if devices and (name == "to" or "device" in kwargs) else None
        if name in ("numpy", "__array__") and there and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        leaves = name in _TO_HOST or wanted == "cpu" or (name == "copy_" and type(args[0]) is not OnGpu)
        if there and leaves:
            COPIES.append((there[0].dtype, there[0].numel()))
        elif there and name not in ("copy_", "__getitem__") and any(type(t) is not OnGpu and t.ndim for t in inputs):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        for upload in _blocking_uploads(name, args, kwargs, wanted):
            COPIES.append((upload.dtype, upload.numel()))
        if wanted:
            args = tuple("cpu" if isinstance(each, str | torch.device) else each for each in args)
            kwargs |= {"device": "cpu"} if "device" in kwargs else {}
            kwargs |= {"copy": True} if name == "to" and (wanted == "cuda") != bool(there) else {}
        args, kwargs = tree_map_only(OnGpu, lambda tensor: tensor.as_subclass(torch.Tensor), (args, kwargs))
        result = function(*args, **kwargs)
        if wanted == "cuda" or (there and not leaves):
            return tree_map_only(torch.Tensor, lambda tensor: tensor.as_subclass(OnGpu), result)
        return result.copy() if there and name == "numpy" else result


def _blocking_uploads(name, args, kwargs, wanted):
    is_on_gpu = bool(args) and type(args[0]) is OnGpu
    sources = []
    if kwargs.get("non_blocking"):
        pass
    elif name in ("to", "as_tensor", "tensor", "asarray") and wanted == "cuda":
        sources = args[:1]
    elif name in ("copy_", "new_tensor") and is_on_gpu:
        sources = args[1:2]
    elif name in ("__getitem__", "__setitem__") and is_on_gpu:
        indices = args[1] if isinstance(args[1], tuple) else args[1:2]
        sources = [index for index in indices if isinstance(index, list | np.ndarray | torch.Tensor) and np.ndim(index)]
    return [torch.as_tensor(source, device="cpu") for source in sources if type(source) is not OnGpu]


@contextlib.contextmanager
def fake_cuda(monkeypatch):
    stream = SimpleNamespace(record_event=lambda: None, wait_event=lambda event: None)
    patches = {"is_available": True, "device_count": 1, "current_device": 0, "current_stream": stream, "Stream": stream}
    for name, result in (patches | {"stream": contextlib.nullcontext()}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *args, result=result: result)
    COPIES.clear()
    with _Mode():
        yield COPIES
