"""The stepping loop, and the parts that a run composes around it."""
