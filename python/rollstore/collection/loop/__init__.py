"""The stepping loop, which runs one actor on one group of envs."""
