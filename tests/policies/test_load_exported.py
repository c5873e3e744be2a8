import pickle

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn
from torch.export import Dim

from helpers.acting import act, assert_close
from rollstore.errors import FormatError
from rollstore.policies import load

OBS = np.random.default_rng(0).normal(size=(11, 3))
NET = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))
EXPECTED = NET(torch.tensor(OBS).float()).detach().numpy()


def export(path, module, *inputs, **options):
    torch.export.save(torch.export.export(module, inputs, **options), path)
    return path


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return export(tmp_path_factory.mktemp("export") / "actor.pt2", NET, torch.zeros(4, 3))


@pytest.mark.parametrize(
    ("shape", "batch"),
    [((3,), None), ((1, 3), None), ((3, 3), None), ((4, 3), Dim("n")), ((4, 3), Dim("n", min=3, max=5))],
)
def test_any_exported_batch_size_serves_any_number_of_envs(tmp_path, shape, batch):
    policy = load(export(tmp_path / "a.pt2", NET, torch.zeros(shape), dynamic_shapes=batch and ({0: batch},)))
    policy.bind(Box(-9, 9, (3,), np.float64), Box(-9, 9, (2,)))
    for rows in (1, 3, 11):
        assert_close(act(policy, OBS[:rows])[0], EXPECTED[:rows])


def test_scores_become_discrete_actions_also_after_pickling(program):
    policy = load(program)
    policy.bind(Box(-9, 9, (3,)), Discrete(2, start=1))
    np.testing.assert_array_equal(act(pickle.loads(pickle.dumps(policy)), OBS)[0], 1 + EXPECTED.argmax(1))


def test_dict_observations_keep_their_dtypes(tmp_path):
    class Net(nn.Module):
        def forward(self, obs):
            return obs["x"].gather(1, obs["pick"][:, None]), obs["x"]

    policy = load(export(tmp_path / "a.pt2", Net(), {"x": torch.zeros(2, 3), "pick": torch.zeros(2).long()}))
    pick = np.arange(11) % 3
    assert_close(act(policy, {"pick": pick, "x": OBS})[0][:, 0], OBS[np.arange(11), pick])


def test_what_does_not_fit_is_named(program, tmp_path):
    policy = load(program)
    with pytest.raises(ValueError, match=r"\(4, 3\).*\(5,\)"):
        act(policy, np.zeros((2, 5)))
    policy.bind(Box(-9, 9, (3,)), Discrete(4))
    with pytest.raises(ValueError, match="4 scores a row"):
        act(policy, OBS)
    with pytest.raises(ValueError, match="leave out model="):
        load(program, model=NET)
    with pytest.raises(FormatError, match="one argument"):
        load(export(tmp_path / "a.pt2", nn.Bilinear(3, 3, 1), torch.zeros(2, 3), torch.zeros(2, 3)))
