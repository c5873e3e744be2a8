import json
import pickle
import shutil
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import rollstore as rs
from helpers.acting import DATA, Trap, act, assert_close
from rollstore.errors import FormatError
from rollstore.policies import load

RUNS = DATA / "omnisafe"
ALL = ["ppolag_pendulum", "sac_pendulum", "td3_pendulum", "ppolag_pointcircle", "saclag_pointcircle"]


class Replay:
    """Gives the noise that OmniSafe drew."""

    def __init__(self, noise):
        self.noise = noise

    def standard_normal(self, shape):
        return self.noise.reshape(shape)


def bound(run):
    expected = dict(np.load(RUNS / run / "expected.npz"))
    policy = load(RUNS / run)
    policy.bind(Box(-np.inf, np.inf, expected["obs"].shape[1:]), Box(expected["action_low"], expected["action_high"]))
    return policy, expected


def edited(tmp_path, run, key=None, value=None):
    folder = shutil.copytree(RUNS / run, tmp_path / run)
    if key:
        config = section = json.loads((folder / "config.json").read_text())
        *parents, last = key.split(".")
        for parent in parents:
            section = section[parent]
        section[last] = value
        (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("run", ALL)
def test_actions_match_omnisafe(run):
    policy, expected = bound(run)
    action, own = act(policy, expected["obs"])
    assert action.dtype == own.dtype == np.float32
    assert_close(own, expected["action"])
    assert_close(action, expected["action_env"])
    action, own = act(policy, expected["obs"].astype(np.float64), rng=Replay(expected["noise"]))
    assert_close(own, expected["action_sampled"])
    assert_close(action, expected["action_sampled_env"])


@pytest.mark.parametrize("actor_type", ["gaussian_learning", "gaussian_sac", "mlp"])
@pytest.mark.parametrize("activation", ["Identity", "ReLU", "Sigmoid", "Softplus", "Tanh"])
@pytest.mark.parametrize("hidden", [[], [5, 7, 4, 6, 3, 5]])
def test_every_actor_and_activation_against_torch(tmp_path, actor_type, activation, hidden):
    sizes = [3, *hidden, 4 if actor_type == "gaussian_sac" else 2]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        pairs = [(nn.Linear(sizes[i], sizes[i + 1]), getattr(nn, activation)()) for i in range(len(hidden) + 1)]
        net = nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])
        obs, noise = torch.randn(32, 3) * torch.logspace(-1, 2.5, 32)[:, None], torch.randn(32, 2)
    y = net(obs).detach()
    if actor_type == "gaussian_learning":
        log_std = torch.tensor([-1.0, 0.5])
        pi, expected = {"log_std": log_std, **net.state_dict(prefix="mean.")}, y + log_std.exp() * noise
    elif actor_type == "gaussian_sac":
        pi = {"_log2": torch.tensor(0.69), **net.state_dict(prefix="net.")}
        expected = torch.tanh(y[:, :2] + y[:, 2:].clamp(-20, 2).exp() * noise)
    else:
        pi, expected = net.state_dict(prefix="net."), (y.tanh() + 0.1 * noise).clamp(-1, 1)
    torch.save({"pi": pi}, tmp_path / "epoch-1.pt")
    actor = {"hidden_sizes": hidden, "activation": activation.lower()}
    config = {"algo_cfgs": {"obs_normalize": False}, "model_cfgs": {"actor_type": actor_type, "actor": actor}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    policy = load(tmp_path)
    policy.bind(Box(-1, 1, (3,)), Box(np.float32([0, -3]), np.float32([1, 5])))
    with np.errstate(over="raise"):
        action, own = act(policy, obs.numpy(), rng=Replay(noise.numpy()))
    assert_close(own, expected)
    assert_close(action, [0.5, 1] + own * [0.5, 4])


def test_the_normalizer_is_frozen():
    policy, expected = bound("ppolag_pendulum")
    one_by_one = np.concatenate([act(policy, row[None])[1] for row in expected["obs"]])
    assert_close(one_by_one, expected["action"])
    assert np.abs(one_by_one - expected["updating_action"]).max() > 1e-3


def test_an_untrained_normalizer_passes_observations_through():
    path = RUNS / "ppolag_pendulum/torch_save/epoch-0.pt"
    net = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    net.load_state_dict({key[5:]: value for key, value in torch.load(path)["pi"].items() if key != "log_std"})
    obs = np.float32([[0.1, 0.2, 7.5], [0, 0, 0]])
    assert_close(act(load(path), obs)[1], net(torch.tensor(obs)).detach())


def test_the_configured_exploration_noise_is_used(tmp_path):
    policy = load(edited(tmp_path, "td3_pendulum", "algo_cfgs.exploration_noise", 0.3))
    expected = np.load(RUNS / "td3_pendulum/expected.npz")
    _, own = act(policy, expected["obs"], rng=Replay(expected["noise"]))
    assert_close(own, np.clip(expected["action"] + 0.3 * expected["noise"], -1, 1))


def test_a_whole_rollout_has_omnisafes_return():
    recorded = json.loads((RUNS / "sac_pendulum/expected.json").read_text())["deterministic_rollouts"]
    policy, env = load(RUNS / "sac_pendulum"), gym.make("Pendulum-v1")
    obs, total = env.reset(seed=recorded["reset_seeds"][0])[0], 0
    for _ in range(200):
        obs, reward, *_ = env.step(act(policy, obs[None])[0][0])
        total += reward
    assert total == pytest.approx(recorded["returns"][0], abs=0.01)


def test_a_path_is_a_policy_in_workers(tmp_path):
    data = rs.collect("Pendulum-v1", RUNS / "sac_pendulum", tmp_path / "d", episodes=2, workers=1, seed=0)
    assert_close(data["action"], 2 * data["policy_action"])
    assert data.episodes["return"].min() > -500
    assert data.metadata["policies"][0]["name"] == "sac_pendulum/epoch-3.pt"


def test_a_pickled_actor_needs_no_torch():
    code = "import pickle, sys; pickle.load(sys.stdin.buffer); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(bound("td3_pendulum")[0]), check=True)


def test_paths_that_name_a_checkpoint(tmp_path, monkeypatch):
    run = edited(tmp_path, "ppolag_pendulum")
    shutil.copy(run / "torch_save/epoch-3.pt", run / "torch_save/epoch-10.pt")
    assert load(run).name == load(run / "torch_save").name == "ppolag_pendulum/epoch-10.pt"
    assert load(str(run / "torch_save/epoch-3")).name == "ppolag_pendulum/epoch-3.pt"
    monkeypatch.chdir(run / "torch_save")
    assert load("epoch-0.pt").name == "ppolag_pendulum/epoch-0.pt"
    with pytest.raises(FileNotFoundError, match=r"epoch-4\.pt.*epoch-0\.pt, epoch-10\.pt"):
        load("epoch-4.pt")
    (run / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        load(run)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    config = edited(tmp_path, "sac_pendulum") / "config.json"
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode(encoding))
    expected = np.load(RUNS / "sac_pendulum/expected.npz")
    assert_close(act(load(config.parent), expected["obs"])[0], expected["action_env"])


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model_cfgs.actor_type", "vae", "actor_type to be one of gaussian_learning, gaussian_sac, mlp, got 'vae'"),
        ("model_cfgs.actor_type", "gaussian_sac", "says that the actor is 'gaussian_sac'"),
        ("model_cfgs.actor.activation", "gelu", "activation to be one of identity"),
        ("model_cfgs.actor.hidden_sizes", [64, 64], r"\[64, 64\], but .* has \[32, 16\]"),
        ("model_cfgs.actor", None, "lacks model_cfgs.actor"),
        ("algo_cfgs.obs_normalize", False, "has an obs_normalizer"),
        ("algo_cfgs.obs_normalize", "false", "true or false"),
        ("algo_cfgs.exploration_noise", "0,1", "exploration_noise to be a number"),
    ],
)
def test_a_config_that_does_not_describe_the_checkpoint(tmp_path, key, value, message):
    with pytest.raises(FormatError, match=message):
        load(edited(tmp_path, "td3_pendulum", key, value))


def test_another_env_is_refused():
    policy = load(RUNS / "saclag_pointcircle")
    with pytest.raises(ValueError, match=r"SafetyPointCircle1-v0: expected observations of shape \(28,\)"):
        policy.bind(Box(-1, 1, (3,)), Box(-1, 1, (2,)))
    with pytest.raises(ValueError, match=r"actions of shape \(2,\)"):
        policy.bind(Box(-1, 1, (28,)), Box(-1, 1, (1,)))
    for space in (Discrete(2), Box(-np.inf, np.inf, (2,))):
        with pytest.raises(ValueError, match="bounded Box"):
            policy.bind(Box(-1, 1, (28,)), space)


def test_a_checkpoint_cannot_run_code(tmp_path):
    run = edited(tmp_path, "sac_pendulum")
    torch.save({"pi": Trap(tmp_path / "ran")}, run / "torch_save/epoch-3.pt")
    with pytest.raises(FormatError, match="trust=True"):
        load(run)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("size", [0, 3, 100, 10_000])
def test_a_truncated_checkpoint(tmp_path, size):
    file = edited(tmp_path, "sac_pendulum") / "torch_save/epoch-3.pt"
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(FormatError, match=r"epoch-3\.pt is (damaged|empty)"):
        load(file)
