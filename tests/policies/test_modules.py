"""Modules of every dtype, and what their outputs mean in each action space."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions, nn

import rollstore as rs
from helpers.toy_envs import Count


def actions(tmp_path, env, policy, **options):
    return rs.collect(env, policy, tmp_path / "data", steps=6, seed=0, progress=False, overwrite=True, **options)[
        "action"
    ]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("how", ["module", "state dict", "exported"])
def test_a_module_gets_its_own_dtype(tmp_path, dtype, how):
    policy = module = nn.Sequential(nn.Linear(3, 1), nn.Tanh()).to(dtype)
    if how == "state dict":
        torch.save(module.state_dict(), tmp_path / "n.pt")
        policy = rs.policies.load(tmp_path / "n.pt", model=module)
    elif how == "exported":
        torch.export.save(torch.export.export(module, (torch.zeros(1, 3, dtype=dtype),)), policy := tmp_path / "n.pt2")
    found = actions(tmp_path, "Pendulum-v1", policy)
    expected = module(torch.tensor(rs.Dataset(tmp_path / "data")["obs"]).to(dtype)).detach().float()
    np.testing.assert_allclose(found, expected, atol=0.01)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.values = nn.Embedding(16, 4)

    def forward(self, obs):
        return self.values(obs).argmax(1)


def test_an_embedding_gets_integers_and_another_error_is_the_modules_own(tmp_path):
    module = Table()
    found = actions(tmp_path, "FrozenLake-v1", module)
    assert found.tolist() == module(torch.tensor(rs.Dataset(tmp_path / "data")["obs"])).tolist()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        actions(tmp_path, "Pendulum-v1", nn.Linear(9, 1))


class Last(nn.Module):
    """Prefers the last of three choices."""

    def __init__(self, wrap, shape=()):
        super().__init__()
        self.scores, self.wrap, self.shape = nn.Parameter(torch.tensor([0.0, 0.0, 50.0])), wrap, shape

    def forward(self, obs):
        return self.wrap(self.scores.expand(len(obs), *self.shape, 3))


def categorical(scores):
    return distributions.Categorical(logits=scores)


@pytest.mark.parametrize("deterministic", [False, True])
def test_an_index_counts_from_the_spaces_start(tmp_path, deterministic):
    one, two = spaces.Discrete(3, start=-1), spaces.MultiDiscrete([3, 3], start=[-1, 5])
    torch.save(Last(categorical).state_dict(), tmp_path / "n.pt")
    loaded = [rs.policies.load(tmp_path / "n.pt", model=Last(wrap)) for wrap in (categorical, torch.clone)]
    for space, policy, expected in [
        *((one, policy, 1) for policy in (Last(categorical), *loaded)),
        (two, Last(categorical, (2,)), [1, 7]),
        (spaces.Dict(a=one), Last(lambda scores: {"a": categorical(scores)}), 1),
    ]:
        found = actions(tmp_path, Count(actions=space), policy, deterministic=deterministic)
        assert (found["a"] if isinstance(found, dict) else found).tolist() == [expected] * 6


@pytest.mark.parametrize(
    ("space", "value"),
    [(spaces.Discrete(3), 7), (spaces.MultiDiscrete([2]), [2]), (spaces.MultiBinary(1), [3]), (None, [np.nan])],
)
def test_an_action_outside_its_space_is_refused(tmp_path, space, value):
    with pytest.raises(ValueError, match=r"action: expected (values in|numbers from the policy)"):
        actions(tmp_path, Count(actions=space), lambda obs: np.array([value] * len(obs)))


class OnDevice(rs.Policy):
    def initial_state(self, n):
        return torch.zeros(n, 2)

    def act(self, obs, state, context):
        return np.zeros((len(obs), 1)), state.to("meta") + 1, None


def test_a_state_may_start_on_the_cpu_and_move_to_a_device(tmp_path):
    assert len(actions(tmp_path, [lambda: Count(1), lambda: Count(4)], OnDevice())) == 6
