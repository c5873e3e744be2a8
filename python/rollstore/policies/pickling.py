"""Pickles the torch modules that torch itself cannot, or only wastefully. Importing this imports torch."""

import inspect
import io
from typing import Any

import torch
from torch.nn.utils import parametrize

_JIT: Any = torch.jit  # Newer releases have no TorchScript.


class TorchReducer:
    """For one pickle."""

    def __init__(self) -> None:
        self._storages: dict[tuple[Any, ...], Any] = {}

    def reduce(self, thing: Any) -> tuple[Any, ...] | None:
        """What `__reduce__` should have returned, or None if it does."""
        if type(thing) is torch.storage.TypedStorage:
            # Each tensor wraps its storage anew, so the views of an LSTM's flat weights would each take all of it.
            untyped = thing._untyped_storage
            first = self._storages.setdefault(
                (untyped.device, untyped.data_ptr(), untyped.nbytes(), thing.dtype), thing
            )
            return None if first is thing else (_same, (first,))
        if not isinstance(thing, torch.nn.Module):
            return None
        if isinstance(thing, getattr(_JIT, "ScriptModule", ())):
            _JIT.save(thing, file := io.BytesIO())
            return _load_script, (file.getvalue(),)
        if parametrize.is_parametrized(thing) or isinstance(thing, torch.fx.GraphModule):
            # Each has a class of its own, which travels by value.
            return object.__new__, (type(thing),), _attributes(thing), None, None, _set_attributes
        return None


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    if not isinstance(module, torch.fx.GraphModule):
        return vars(module)
    # Its compiled `forward` needs no graph, whose nodes hold fake tensors.
    attributes: dict[str, Any] = vars(module) | {"_graph": None, "meta": {}}
    if "_guards_fn" not in module._modules:
        return attributes
    # `torch.export` checks the inputs twice. Its hook needs the graph, and its guards do not, once they are unwrapped.
    guards = torch.nn.Module()
    guards.forward = _unwrapped(module._modules["_guards_fn"].forward)  # type: ignore[union-attr]
    hooks = {key: hook for key, hook in module._forward_pre_hooks.items() if not _is_from_export(hook)}
    kept = {name: value for name, value in attributes.items() if name not in ("train", "eval")}
    return kept | {"_modules": module._modules | {"_guards_fn": guards}, "_forward_pre_hooks": hooks}


def _unwrapped(function: Any) -> Any:
    """Without Dynamo's decorators, some of which keep the function only in their closure."""
    function = inspect.unwrap(function)
    if not str(function.__module__).startswith("torch._dynamo"):
        return function
    return _unwrapped(inspect.getclosurevars(function).nonlocals["func"])


def _is_from_export(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.export")


def _set_attributes(module: torch.nn.Module, attributes: dict[str, Any]) -> None:
    vars(module).update(attributes)


def _same(thing: Any) -> Any:
    return thing


def _load_script(saved: bytes) -> Any:
    return _JIT.load(io.BytesIO(saved))
