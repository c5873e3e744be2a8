"""The names that people give to the fields of a step."""

import re

OBS = ("obs", "observations", "observation", "states", "state")
NEXT_OBS = ("next_obs", "next_observations", "next_observation", "obs_next", "next_states", "next_state", "new_obs")
ACTION = ("action", "actions", "act", "acts")
REWARD = ("reward", "rewards", "rew", "rews")
NEARLY_REWARD = re.compile(r"reward|^(r|rs|r_t|rwd|rwds)$", re.IGNORECASE)
TERMINATED = ("terminated", "terminations", "terminals", "terminal", "terminateds")
TRUNCATED = ("truncated", "truncations", "timeouts", "timeout", "truncateds")
DONE = ("done", "dones")
FIRST = ("episode_starts", "is_first")
EPISODE = ("episode", "episode_id", "episode_index")
ENV = ("env", "env_id", "env_index")
COST = ("cost", "costs")
ALL = frozenset((*OBS, *NEXT_OBS, *ACTION, *REWARD, *TERMINATED, *TRUNCATED, *DONE, *FIRST, *EPISODE, *ENV, *COST)) | {
    "is_last",
    "is_terminal",
}
