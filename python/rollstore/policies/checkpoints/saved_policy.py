"""The base of the policies that `load` gives."""

from __future__ import annotations

from typing import Any

from rollstore.policies.base import Policy


class SavedPolicy(Policy):
    """Refuses an assignment to a setting that it does not have, such as `epsilon`, which would change nothing."""

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name.startswith("_") or hasattr(type(self), name) or name in getattr(self, "__dataclass_fields__", ())):
            raise AttributeError(
                f"a loaded policy has no setting {name!r}: only its name can be assigned. To explore, pass the rollout "
                "options noise= and deterministic="
            )
        super().__setattr__(name, value)
