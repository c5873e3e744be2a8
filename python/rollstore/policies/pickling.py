"""Pickles the torch modules that torch itself cannot, or only wastefully. Importing this imports torch."""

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
        if thing is torch.ops:  # It passes for a submodule that an exported `forward` needs.
            return getattr, (torch, "ops")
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
    return vars(module) | {"_graph": None, "meta": {}}


def _set_attributes(module: torch.nn.Module, attributes: dict[str, Any]) -> None:
    vars(module).update(attributes)


def _same(thing: Any) -> Any:
    return thing


def _load_script(saved: bytes) -> Any:
    return _JIT.load(io.BytesIO(saved))
