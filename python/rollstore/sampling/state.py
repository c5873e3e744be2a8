"""A sampler's place and priorities as plain values, which JSON and `torch.load` both take."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstore import _core
from rollstore.sampling.orders import check_number

_VERSION = 1


def save(core: _core.Sampler, order: Any, beta: float) -> dict[str, Any]:
    stream, position = json.loads(core.tell())
    priorities = [
        {"step_id": _encode(ids), "scaled": _encode(scaled), "largest": largest}
        for ids, scaled, largest in core.save_priorities()
    ]
    place = {"stream": stream, "position": position}
    return {"version": _VERSION, "order": order, **place, "beta": beta, "priorities": priorities}


def load(core: _core.Sampler, order: Any, state: Mapping[str, Any]) -> float:
    """Move `core` to a saved state, or raise and leave it as it was. Returns the saved beta."""
    before = core.tell()
    mine = json.loads(before)[0]
    try:
        if (state["version"], state["order"]) != (_VERSION, order):
            got = f"{state['version']} of {state['order']}"
            raise ValueError(f"state: expected version {_VERSION} of {order}, got {got}")
        beta = check_number("beta", state["beta"])
        stream = state["stream"] | ({key: mine[key] for key in ("rank", "ranks")} if mine["ranks"] > 1 else {})
        place = json.dumps([stream, state["position"]])
        priorities = [
            (_decode(saved["step_id"], "<u8"), _decode(saved["scaled"], "<f8"), float(saved["largest"]))
            for saved in state["priorities"]
        ]
    except (KeyError, TypeError) as error:
        raise ValueError(f"state: expected a sampler's state_dict(), got {state!r:.80}") from error
    core.seek(place)
    try:
        core.load_priorities(priorities)
    except ValueError:
        core.seek(before)
        raise
    return beta


def _encode(array: NDArray[Any]) -> str:
    return base64.b64encode(array.data).decode()


def _decode(text: str, dtype: str) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(text), dtype)
