"""A policy's own state goes on as in the user's own loop, and an assignment is taken or refused."""

import pickle

import numpy as np
import pytest
import torch
from torch import distributions, nn

import rollstore as rs
from helpers.acting import act
from helpers.toy_envs import Count
from rollstore.policies import EpsilonGreedy, GaussianNoise, OrnsteinUhlenbeckNoise, load


def actions(policy, **options):
    with rs.Collector(Count, policy, seed=0, **options) as collector:
        return collector.rollout(12)["action"].numpy().ravel()


class NoisyLinear(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x):
        return super().forward(x) + self.training * 0.1 * torch.randn(len(x), 1)


class NoisyParent(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = NoisyLinear().eval()

    def forward(self, x):
        return self.net(x) + self.training * 0.1 * torch.randn(len(x), 1)


class NoisyPolicy(nn.Module, rs.Policy):
    def __init__(self):
        super().__init__()
        self.net = NoisyLinear()

    def act(self, obs, state, context):
        return self.net(torch.as_tensor(obs).float()), None, None


class Preparing(nn.Sequential):
    def train(self, mode=True):
        return super().train(mode)


@pytest.mark.parametrize(
    "make",
    [NoisyLinear, NoisyParent, NoisyPolicy, lambda: nn.Sequential(NoisyLinear()), lambda: Preparing(NoisyLinear())],
)
def test_noisy_layers_explore_unless_deterministic_or_in_eval_mode(make):
    module = make()
    modes = [part.training for part in module.modules()]
    assert len(set(actions(module))) == 12
    assert not actions(module, deterministic=True).any()
    assert [part.training for part in module.modules()] == modes
    assert not actions(module.eval()).any()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.count += len(x)
        return 0 * x + 0.5


def test_own_statistics_go_on_and_torchs_regularizers_are_off():
    module = nn.Sequential(Counting(), nn.BatchNorm1d(2), nn.Dropout(), nn.Linear(2, 1))
    assert len(set(actions(module))) == 1
    actions(module, deterministic=True)
    assert module[0].count == 12
    assert module[1].num_batches_tracked == 0


def test_a_copy_of_a_program_has_its_buffers_as_they_are(tmp_path):
    class Clock(Counting):
        def forward(self, x):
            return super().forward(x) + self.count

    torch.export.save(torch.export.export(Clock(), (torch.zeros(1, 1),)), tmp_path / "clock.pt2")
    policy = load(tmp_path / "clock.pt2")
    first = act(policy, np.zeros((1, 1)))[0]
    assert act(pickle.loads(pickle.dumps(policy)), np.zeros((1, 1)))[0] == first + 1


def test_a_mixtures_most_likely_action_is_not_between_its_components():
    class Mixture(nn.Module):
        def forward(self, obs):
            means = torch.tensor([[-0.75], [0.5]]).expand(len(obs), 2, 1)
            weights = distributions.Categorical(torch.tensor([0.4, 0.6]).expand(len(obs), 2))
            return distributions.MixtureSameFamily(
                weights, distributions.Independent(distributions.Normal(means, 0.1), 1)
            )

    assert (actions(Mixture(), deterministic=True, num_envs=3) == 0.5).all()


@pytest.mark.parametrize(
    ("noise", "name", "value", "error"),
    [
        (GaussianNoise(), "sigma", -1, ValueError),
        (GaussianNoise(), "sigma", np.nan, ValueError),
        (GaussianNoise(), "sigma", "0.1", TypeError),
        (GaussianNoise(), "epsilon", 0.1, AttributeError),
        (OrnsteinUhlenbeckNoise(theta=5, dt=0.01), "dt", 1, ValueError),
        (EpsilonGreedy(), "epsilon", 1.5, ValueError),
        (EpsilonGreedy(), "epsilon", None, TypeError),
        (EpsilonGreedy(), "eps", 0.5, AttributeError),
    ],
)
def test_a_noise_refuses_what_its_constructor_would(noise, name, value, error):
    before = repr(noise)
    with pytest.raises(error, match=name):
        setattr(noise, name, value)
    assert repr(noise) == before


def test_a_loaded_policy_takes_a_name_and_no_other_setting(tmp_path):
    torch.save(nn.Linear(2, 1).state_dict(), tmp_path / "actor.pt")
    policy = load(tmp_path / "actor.pt", model=nn.Linear(2, 1))
    with pytest.raises(AttributeError, match="no setting 'deterministic'"):
        policy.deterministic = True
    policy.name = "expert"
    data = rs.collect(Count, policy, tmp_path / "data", steps=1, progress=False)
    assert data.metadata["policies"] == [{"name": "expert"}]
