"""Torch modules, recurrent policies, random actions and noise."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions, nn

import rollstore as rs
from helpers.toy_envs import Count, same_steps, varied_env, zeros
from rollstore.policies import EpsilonGreedy, GaussianNoise, OrnsteinUhlenbeckNoise
from rollstore.policies.uniform import uniform

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def run(tmp_path, policy, env=varied_env, name="data", **options):
    return rs.collect(env, policy, tmp_path / name, **{"progress": False, "seed": 0, **options})


class Gaussian(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 16), nn.Dropout(0.5), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, obs):
        assert obs.dtype == torch.float32 and not self.training and not torch.is_grad_enabled()
        return distributions.Normal(self.net(obs), 0.5)


def test_a_module_runs_in_eval_mode_and_is_left_as_it_was(tmp_path):
    module = Gaussian()
    module.net[0].eval()
    data = run(tmp_path, module, "Pendulum-v1", steps=50, num_envs=2, deterministic=True)
    assert [part.training for part in module.modules()] == [True, True, False, True, True, True]
    assert torch.is_grad_enabled()
    expected = module.eval().net(torch.tensor(data["obs"])).detach().numpy()
    np.testing.assert_allclose(data["action"], expected, atol=1e-6)


def test_a_modules_own_train_method_is_respected(tmp_path):
    class Switching(nn.Module):
        value = 1.0

        def train(self, mode=True):
            self.value = float(mode)
            return super().train(mode)

        def forward(self, obs):
            return torch.full((len(obs), 1), self.value)

    module = Switching()
    assert not run(tmp_path, module, steps=3)["action"].any()
    assert module.training and module.value == 1


def test_torch_draws_follow_the_seed_and_leave_the_users_stream_alone(tmp_path):
    module, options = Gaussian(), {"env": "Pendulum-v1", "episodes": 2, "num_envs": 2}
    before = torch.get_rng_state()
    here = run(tmp_path, module, name="a", **options)
    assert torch.equal(before, torch.get_rng_state())
    torch.rand(3)
    assert same_steps(here, run(tmp_path, module, name="b", **options))
    assert same_steps(here, run(tmp_path, module, name="c", workers=1, **options))


def test_a_collectors_torch_stream_goes_on_between_calls():
    env = Count(9)
    with rs.Collector(env, lambda obs: torch.rand(len(obs), 1), seed=0) as collector:
        for _ in range(3):
            torch.manual_seed(0)
            collector.collect(steps=1)
    assert len({float(action[0]) for action in env.received}) == 3


@pytest.mark.parametrize(
    ("make", "space", "expected"),
    [
        (lambda n: distributions.Categorical(torch.tensor([[0.3, 0.4, 0.3]] * n)), spaces.Discrete(3), 1),
        (lambda n: distributions.Bernoulli(torch.tensor([[0.5, 0.6]] * n)), spaces.MultiBinary(2), [0, 1]),
        (
            lambda n: distributions.TransformedDistribution(
                distributions.Normal(torch.ones(n, 1), 1.0), [distributions.TanhTransform()]
            ),
            None,
            [np.tanh(1)],
        ),
    ],
)
def test_the_deterministic_action_of_a_distribution(tmp_path, make, space, expected):
    class Head(nn.Module):
        def forward(self, obs):
            return make(len(obs))

    data = run(tmp_path, Head(), lambda: Count(actions=space), episodes=2, num_envs=2, deterministic=True)
    np.testing.assert_allclose(data["action"], [expected] * 6, rtol=1e-6)


@pytest.mark.parametrize("as_state", [np.asarray, torch.as_tensor])
def test_state_follows_its_env_restarts_with_each_episode_and_is_stored(tmp_path, as_state):
    class Memory(rs.Policy):
        def initial_state(self, n):
            return {"h": as_state(np.zeros((n, 2), np.int64))}

        def act(self, obs, state, context):
            return zeros(obs), {"h": state["h"] + 0.5}, {"h": state["h"] * 1.0, "who": context.envs}

    with rs.Collector(varied_env, Memory(), tmp_path / "data", num_envs=5) as collector:
        for steps in (3, 100, 7, 90):
            collector.collect(steps=steps)
    data = rs.Dataset(tmp_path / "data")
    assert np.array_equal(data["h"][:, 0] * 2, data["obs"][:, 1])
    assert np.array_equal(data["who"], np.repeat(data.episodes["env"], data.episodes["length"]))


def test_the_context_in_workers(tmp_path):
    class Told(rs.Policy):
        def bind(self, observation_space, action_space):
            self.high = action_space.high

        def act(self, obs, state, context):
            return context.rng.random((len(obs), 1)) * self.high, None, {"who": context.envs}

    data = run(tmp_path, Told(), Count, episodes=4, num_envs=4, workers=2)
    assert data["who"][::3].tolist() == data.episodes["env"].tolist() == [0, 2, 1, 3]
    assert len(np.unique(data["action"])) == 12


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (zeros, r"\(action, state, extras\)"),
        (lambda obs: (zeros(obs), zeros(obs), {}), "initial_state"),
        (lambda obs: (zeros(obs), None, {"value": 1.0}), "value: expected"),
        (lambda obs: (zeros(obs), None, {"reward": zeros(obs)}), "reward"),
    ],
)
def test_a_wrong_result_of_act_is_refused(tmp_path, result, message):
    class Wrong(rs.Policy):
        def act(self, obs, state, context):
            return result(obs)

    with pytest.raises((TypeError, ValueError), match=message):
        run(tmp_path, Wrong(), steps=5)


@pytest.mark.parametrize(("clip", "expected"), [(True, 1), (False, 3)])
def test_the_stored_action_is_what_the_env_received(tmp_path, clip, expected):
    env = Count()
    data = run(tmp_path, lambda obs: np.full((len(obs), 1), 3.0), env, episodes=1, clip_actions=clip)
    assert data["action"].tolist() == np.array(env.received).tolist() == [[expected]] * 3
    assert env.received[0].dtype == np.float32


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([-1, 0, -np.inf, -np.inf]), np.float32([3, np.inf, -2, np.inf])),
        spaces.Box(250, 255, (2, 2), np.uint8),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([2, 5], start=[4, -9]),
        spaces.MultiBinary([2, 3]),
    ],
)
def test_random_actions_follow_the_spaces_own_law(space):
    drawn = uniform(space)(np.random.default_rng(0), 4000)
    space.seed(0)
    theirs = np.array([space.sample() for _ in range(4000)])
    assert all(action in space for action in drawn)
    np.testing.assert_allclose([drawn.mean(0), drawn.std(0)], [theirs.mean(0), theirs.std(0)], atol=0.15)


def noisy(tmp_path, noise, actions=None, policy=zeros):
    options = {"episodes": 400, "num_envs": 50, "noise": noise, "clip_actions": False}
    return run(tmp_path, policy, lambda: Count(20, actions=actions), **options)["action"].reshape(400, 20)


def test_gaussian_noise(tmp_path):
    actions = noisy(tmp_path, GaussianNoise(0.3))
    assert actions.std() == pytest.approx(0.3, rel=0.05)
    assert abs(np.corrcoef(actions[:, 5], actions[:, 6])[0, 1]) < 0.15


def test_ornstein_uhlenbeck_noise_is_correlated_and_restarts(tmp_path):
    actions = noisy(tmp_path, OrnsteinUhlenbeckNoise(0.2, theta=0.1))
    assert actions[:, 0].std() == pytest.approx(0.2, rel=0.1)
    assert (actions[:, 1:] - 0.9 * actions[:, :-1]).std() == pytest.approx(0.2, rel=0.05)


def test_epsilon_greedy(tmp_path):
    actions = noisy(tmp_path, EpsilonGreedy(0.4), spaces.Discrete(4), lambda obs: np.zeros(len(obs), int))
    np.testing.assert_allclose(np.bincount(actions.ravel()) / actions.size, [0.7, 0.1, 0.1, 0.1], atol=0.02)


def test_a_noise_schedule_reaches_the_workers(tmp_path):
    noise = EpsilonGreedy(1.0)
    with rs.Collector(Count, zeros, tmp_path / "data", workers=1, noise=noise) as collector:
        collector.collect(episodes=1)
        noise.epsilon = 0.0
        collector.collect(episodes=1)
    assert (rs.Dataset(tmp_path / "data")["action"].ravel() != 0).tolist() == [True] * 3 + [False] * 3


def test_noise_that_makes_no_sense_is_refused():
    with pytest.raises(ValueError, match="needs a Box"):
        rs.Collector("CartPole-v1", None, noise=GaussianNoise())
    with pytest.raises(ValueError, match="sigma"):
        rs.Collector(Count, None, noise=GaussianNoise([0.1, 0.2]))
    with pytest.raises(ValueError, match="epsilon"):
        EpsilonGreedy(2)


@cuda
@pytest.mark.parametrize("workers", [0, 2])
def test_a_cuda_policy(tmp_path, workers):
    module, options = Gaussian().cuda(), {"env": "Pendulum-v1", "episodes": 4, "num_envs": 4, "workers": workers}
    data = run(tmp_path, module, deterministic=True, **options)
    expected = module.eval().net(torch.tensor(data["obs"]).cuda()).detach().cpu().numpy()
    np.testing.assert_allclose(data["action"], expected, atol=1e-4)
    assert same_steps(run(tmp_path, module, name="a", **options), run(tmp_path, module, name="b", **options))


@cuda
def test_a_recurrent_state_on_the_gpu(tmp_path):
    class Memory(rs.Policy):
        def initial_state(self, n):
            return torch.zeros(n, device="cuda")

        def act(self, obs, state, context):
            return torch.zeros(len(obs), 1, device="cuda"), state + 1, {"h": state}

    data = run(tmp_path, Memory(), steps=300, num_envs=4)
    assert np.array_equal(data["h"], data["obs"][:, 1])


def swap_the_memory(net):
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(net.parameters()) * 0.5, net.parameters())


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net[0].weight.data.mul_(3),
        swap_the_memory,
        lambda net: net.load_state_dict({key: -value for key, value in net.state_dict().items()}, assign=True),
        lambda net: net.append(nn.Sigmoid()),
        lambda net: net.__setitem__(1, nn.ReLU()),
        lambda net: net[2].register_forward_hook(lambda module, inputs, output: output + 1),
        lambda net: nn.utils.parametrizations.orthogonal(net[0]),
    ],
)
def test_a_plain_network_is_followed_through_every_kind_of_change(tmp_path, change):
    net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8, bias=False), nn.ReLU(), nn.Linear(8, 1))

    def check(fields, infos):
        np.testing.assert_allclose(fields["action"], net(torch.tensor(fields["obs"])).detach(), atol=1e-5)

    with rs.Collector("Pendulum-v1", net, num_envs=4, clip_actions=False, on_step=check) as collector:
        collector.collect(steps=8)
        change(net)
        assert collector.collect(steps=8).steps == 8
