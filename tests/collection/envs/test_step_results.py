"""Whatever form an env's `step` gives its values in, and whenever that changes, the same steps are stored."""

import gymnasium as gym
import numpy as np
import pytest

import rollstore as rs

FORMS = {
    "usual": lambda obs, reward, end, info: (obs, reward, end, False, info),
    "numpy scalars": lambda obs, reward, end, info: (obs, np.float64(reward), np.bool_(end), np.False_, info),
    "narrow reward": lambda obs, reward, end, info: (obs, np.float32(reward), end, False, info),
    "integers": lambda obs, reward, end, info: (obs, int(reward), int(end), 0, info),
    "wide obs": lambda obs, reward, end, info: (obs.astype(np.float64), reward, end, False, info),
    "obs in Fortran order": lambda obs, reward, end, info: (np.asfortranarray(obs), reward, end, False, info),
    "big-endian obs": lambda obs, reward, end, info: (obs.astype(">f4"), reward, end, False, info),
    "lists": lambda obs, reward, end, info: [obs.tolist(), reward, end, False, info],
}
GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


class Changing(gym.Env):
    """Gives its first two steps in the usual form, and the rest in another."""

    observation_space, action_space = gym.spaces.Box(0, 99, (2, 3)), gym.spaces.Discrete(2)

    def __init__(self, form):
        self.form = form

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return GRID, {}

    def step(self, action):
        self.time += 1
        form = FORMS["usual"] if self.time < 3 else self.form
        return form(GRID + self.time, float(self.time), self.time == 5, {"time": self.time})


def collected(form, tmp_path):
    envs = [Changing(FORMS["usual"]), Changing(form)]
    return rs.collect(envs, None, tmp_path / "data", episodes=[1, 1], info=["time"], progress=False)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_steps(form, tmp_path):
    data, times = collected(FORMS[form], tmp_path), np.tile(np.arange(1, 6), 2)
    assert np.array_equal(data["next_obs"], GRID + times[:, None, None])
    assert data["reward"].tolist() == data[:]["info"]["time"].tolist() == times.tolist()
    assert data["terminated"].tolist() == (times == 5).tolist() and not data["truncated"].any()


def test_a_cost_that_appears_later_is_stored(tmp_path):
    data = collected(lambda obs, reward, end, info: (obs, reward, end, False, info | {"cost": 2.0}), tmp_path)
    assert data["cost"].tolist() == [0] * 7 + [2] * 3


def test_an_observation_of_the_same_size_in_another_shape_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"obs: expected shape \(2, 3\), got \(3, 2\)"):
        collected(lambda obs, reward, end, info: (obs.T.copy(), reward, end, False, info), tmp_path)
