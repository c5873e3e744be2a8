"""One module for each group of rows. Each has a `run(bench)`."""

GROUPS = (
    "sampling",
    "adding",
    "grid",
    "collecting",
    "vectorized",
    "memory",
    "disk",
    "large",
    "opening",
    "compression",
    "convert",
    "ray",
    "learning",
)
