"""Stands in for the evaluation and demonstration functions of `ding.entry`."""

from rollstore.compat.ding.entry import collect_demo_data, collect_episodic_demo_data, eval
from rollstore.compat.ding.transitions import episode_to_transitions, episode_to_transitions_filter

__all__ = [
    "collect_demo_data",
    "collect_episodic_demo_data",
    "episode_to_transitions",
    "episode_to_transitions_filter",
    "eval",
]
