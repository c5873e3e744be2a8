"""When a batch's dtype is too narrow for the values."""

from typing import Any

# From here on, float32's values are an eighth or more apart. The core's casts have the same limit.
_COARSE_FLOAT32 = 2**20


def is_blurred(values: Any, narrow: Any) -> bool:
    """Whether float32 has rounded float64 values too coarsely for times or counts. Both are arrays, or tensors."""
    return bool(((abs(values) >= _COARSE_FLOAT32) & (narrow != values)).any())


def changed_values(name: str, dtype: str) -> ValueError:
    if dtype == "float32":
        cure = f'Pass dtypes={{"{name}": "float64"}} to keep them, or "float32" to have them rounded'
    else:
        cure = "Ask for a wider dtype, or convert them in a transform"
    return ValueError(f"dtypes: {name} has values that {dtype} cannot hold. {cure}")
