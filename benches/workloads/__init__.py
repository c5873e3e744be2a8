"""One module for each group of rows. Each has a `run(bench)`."""

GROUPS = (
    "sampling",
    "windows",
    "adding",
    "grid",
    "collecting",
    "calls",
    "vectorized",
    "tensors",
    "memory",
    "disk",
    "opening",
    "compression",
    "pictures",
    "convert",
    "ray",
    "training",
    "atari",
    "learning",
    "large",  # last, because it pushes everything else out of the page cache
)
