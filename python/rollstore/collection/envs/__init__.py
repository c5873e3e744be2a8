"""Presents every kind of env to the stepping loop as one `Envs`."""
