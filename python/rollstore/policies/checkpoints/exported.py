"""A program saved by ``torch.export.save`` as a policy."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import NDArray
from torch.utils import _pytree

from rollstore.arrays import to_numpy
from rollstore.errors import FormatError
from rollstore.nested import leaves, map_leaves
from rollstore.policies.base import Context
from rollstore.policies.checkpoints.actions import choose, from_index
from rollstore.policies.checkpoints.program_archive import harmless_copy
from rollstore.policies.checkpoints.saved_policy import SavedPolicy


@dataclass(frozen=True)
class _Input:
    """One tensor that the program takes. A size that may vary is None."""

    shape: tuple[int | None, ...]
    dtype: torch.dtype
    device: torch.device

    def fits(self, shape: tuple[int, ...]) -> bool:
        sizes = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(a in (None, b) for a, b in sizes)


class ExportedPolicy(SavedPolicy):
    """Runs a program from observations to actions, whatever batch size it was exported with."""

    _needs_numpy = True

    def __init__(self, name: str, archive: bytes, trust: bool) -> None:
        self.name = name
        self._archive = archive
        self._trust = trust
        self._space: Space[Any] | None = None
        self._open()

    def __getstate__(self) -> dict[str, Any]:
        """The archive stands in for the program, which does not pickle. Its buffers may have changed since."""
        attributes = {name: getattr(self, name) for name in ("name", "_archive", "_trust", "_space")}
        return {"attributes": attributes, "buffers": dict(self._module.named_buffers())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Open the archive again."""
        vars(self).update(state["attributes"])
        self._open()
        with torch.no_grad():
            for name, buffer in self._module.named_buffers():
                buffer.copy_(state["buffers"][name])

    def bind(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        """Take the env's action space."""
        self._space = action_space

    def act(self, obs: Any, state: Any, context: Context) -> tuple[Any, Any, dict[str, Any]]:
        """The program's output, or for a Discrete space the action that it scores highest."""
        given, wanted = leaves(obs, "obs"), leaves(self._inputs, "obs")
        if given.keys() != wanted.keys():
            raise ValueError(f"{self.name} takes {list(wanted)}, but the env gives {list(given)}")
        pairs = [(wanted[key], np.shape(given[key])) for key in given]
        rows = pairs[0][1][0]
        if all(spec.shape and spec.fits((spec.shape[0] or 1, *shape[1:])) for spec, shape in pairs):
            parts = self._run_batches(obs, rows)
        elif all(spec.fits(shape[1:]) for spec, shape in pairs):
            parts = [self._run(obs, row)[None] for row in range(rows)]
        else:
            raise ValueError(
                f"{self.name} takes inputs of shape {[spec.shape for spec, _ in pairs]}, but the "
                f"env's observations have the shape {[shape[1:] for _, shape in pairs]}"
            )
        output = np.concatenate(parts)
        own = choose(self.name, output, self._space)
        scored = isinstance(self._space, spaces.Discrete) and output.dtype.kind == "f"
        return from_index(own, self._space) if scored else own, state, {"policy_action": own}

    def _run_batches(self, obs: Any, rows: int) -> list[NDArray[Any]]:
        """Split the rows into batches of a size that the program takes, repeating one as padding."""
        size = int(min(max(rows, self._fewest), self._most))
        return [
            self._run(obs, np.minimum(np.arange(start, start + size), rows - 1))[: rows - start]
            for start in range(0, rows, size)
        ]

    def _run(self, obs: Any, rows: int | NDArray[Any]) -> NDArray[Any]:
        def tensor(spec: _Input, leaf: NDArray[Any]) -> torch.Tensor:
            return torch.tensor(np.asarray(leaf)[rows], dtype=spec.dtype, device=spec.device)

        with torch.no_grad():
            output = self._module(map_leaves(tensor, self._inputs, obs))
        if isinstance(output, Mapping) and "action" in output:
            output = output["action"]
        elif isinstance(output, tuple | list):
            output = output[0]
        if not isinstance(output, torch.Tensor):
            raise TypeError(
                f"{self.name}: expected the actions as a tensor, first in a tuple or under "
                f"'action' in a dict, got {type(output).__name__}"
            )
        return to_numpy(output)  # type: ignore[no-any-return]

    def _open(self) -> None:
        try:
            archive = self._archive if self._trust else harmless_copy(self.name, self._archive)
            program = torch.export.load(io.BytesIO(archive))
        except FormatError:
            raise
        except Exception as error:  # On damaged input torch raises a dozen unrelated types.
            raise FormatError(
                f"{self.name} is damaged, or torch {torch.__version__} cannot read it: {error}"
            ) from error
        names = program.graph_signature.user_inputs
        examples = [node.meta["val"] for node in program.graph.nodes if node.name in names]
        if len(examples) != len(names) or not all(torch.is_tensor(item) for item in examples):
            raise FormatError(f"{self.name}: expected all its inputs to be tensors, got {names}")
        inputs = [
            _Input(tuple(n if isinstance(n, int) else None for n in x.shape), x.dtype, x.device) for x in examples
        ]
        args, keywords = _pytree.tree_unflatten(inputs, program.call_spec.in_spec)
        if len(args) != 1 or keywords:
            raise FormatError(
                f"{self.name}: expected a program of one argument, the observations, got "
                f"{len(args) + len(keywords)}. Wrap one that has a state in an rs.Policy"
            )
        self._inputs, self._module = args[0], program.module()
        batch = examples[0].shape[0] if examples[0].ndim else 1
        if isinstance(batch, int):
            self._fewest, self._most = float(batch), float(batch)
        else:
            limits = program.range_constraints[batch.node.expr]
            self._fewest, self._most = float(limits.lower), float(limits.upper)
