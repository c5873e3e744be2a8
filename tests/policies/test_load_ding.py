import pickle
import shutil

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import nn

from helpers.acting import DATA, act, assert_close
from rollstore.errors import FormatError
from rollstore.policies import load

RUN = DATA / "ding/cartpole_dqn"
OBS = np.linspace(-1, 1, 24, dtype=np.float32).reshape(8, 3)


def q_values(policy, obs):
    logit = policy._forward(obs)["logit"]
    return torch.cat(logit, dim=1) if isinstance(logit, list) else logit


def variant(tmp_path, name, model="dict()"):
    """An experiment folder. DI-engine 0.5.3's DQN class gave these weights and Q values."""
    saved = np.load(DATA / "ding/dqn_variants.npz")
    prefix = f"{name}/state/"
    weights = {key.removeprefix(prefix): torch.tensor(saved[key]) for key in saved if key.startswith(prefix)}
    (tmp_path / "ckpt").mkdir()
    torch.save({"model": weights}, tmp_path / "ckpt/ckpt_best.pth.tar")
    config = f"main_config = dict(policy=dict(model={model}))\ncreate_config = dict()"
    (tmp_path / "formatted_total_config.py").write_text(config)
    return saved[f"{name}/obs"], saved[f"{name}/q"]


@pytest.mark.parametrize("name", ["ckpt_best", "iteration_400"])
def test_actions_match_di_engine(name):
    expected = np.load(RUN / "expected.npz")
    generator = torch.get_rng_state()
    policy = pickle.loads(pickle.dumps(load(RUN / f"{name}.pth.tar")))
    assert torch.equal(generator, torch.get_rng_state())
    policy.bind(Box(-1, 1, (4,)), Discrete(2))
    assert_close(q_values(policy, expected["policy/obs"]), expected[f"policy/{name}/q"])
    for rng in (None, np.random.default_rng(0)):
        action, _ = act(policy, expected["policy/obs"], rng=rng)
        np.testing.assert_array_equal(action, expected[f"policy/{name}/action"], strict=True)


@pytest.mark.parametrize(
    "name",
    ["plain", "one_layer", "dropout_deep_head", "layer_norm", "batch_norm", "multi_head", "conv", "conv_residual"],
)
def test_every_form_of_the_stock_network(tmp_path, name):
    obs, q = variant(tmp_path, name)
    assert_close(q_values(load(tmp_path), obs), q)


def test_several_heads_give_a_multi_discrete_action(tmp_path):
    obs, q = variant(tmp_path, "multi_head")
    policy = load(tmp_path)
    policy.bind(Box(-2, 2, (4,)), MultiDiscrete([2, 3]))
    np.testing.assert_array_equal(act(policy, obs)[0], np.c_[q[:, :2].argmax(1), q[:, 2:].argmax(1)])


@pytest.mark.parametrize("source", ["LeakyReLU(negative_slope=0.2)", "torch.nn.LeakyReLU(0.2)"])
def test_the_activation_comes_from_the_experiments_config(tmp_path, source):
    obs, q = variant(tmp_path, "leaky", f"dict(activation={source})")
    assert_close(q_values(load(tmp_path), obs), q)


def test_without_the_config_the_activation_has_to_be_named(tmp_path):
    obs, q = variant(tmp_path, "leaky")
    (tmp_path / "formatted_total_config.py").unlink()
    with pytest.raises(FormatError, match="activation='relu'"):
        load(tmp_path)
    with pytest.raises(ValueError, match=r"activation: expected.*got 'rleu'"):
        load(tmp_path, activation="rleu")
    assert_close(q_values(load(tmp_path, activation=nn.LeakyReLU(0.2)), obs), q)


@pytest.mark.parametrize("model", ["dict(activation=Swish())", "dict(norm_type='IN')"])
def test_a_network_that_cannot_be_rebuilt_is_refused(tmp_path, model):
    variant(tmp_path, "plain", model)
    with pytest.raises(FormatError, match="model="):
        load(tmp_path)


@pytest.mark.parametrize(
    ("add", "drop"), [("core.weight", None), (None, "head.V.1.0.bias"), (None, "encoder.init.weight")]
)
def test_other_weights_are_refused(tmp_path, add, drop):
    weights = torch.load(RUN / "ckpt_best.pth.tar")["model"]
    weights.pop(drop, None)
    torch.save({"model": {**weights, **({add: torch.ones(1)} if add else {})}}, tmp_path / "other.pth.tar")
    with pytest.raises(FormatError, match="model="):
        load(tmp_path / "other.pth.tar", activation="relu")


def test_an_experiment_without_a_best_checkpoint_lists_the_others(tmp_path):
    (tmp_path / "ckpt").mkdir()
    for name in ("iteration_0.pth.tar", "iteration_40.pth.tar"):
        shutil.copy(RUN / "ckpt_best.pth.tar", tmp_path / "ckpt" / name)
    with pytest.raises(ValueError, match=r"name one of: ckpt/iteration_0\.pth\.tar, ckpt/iteration_40"):
        load(tmp_path)


def test_an_unreadable_config_is_not_passed_over(tmp_path):
    variant(tmp_path, "plain", "dict(activation=<Tanh>)")
    with pytest.raises(FormatError, match=r"formatted_total_config\.py is not valid Python.*copy it elsewhere"):
        load(tmp_path)


def test_another_env_is_refused(tmp_path):
    policy = load(shutil.copy(RUN / "ckpt_best.pth.tar", tmp_path), activation="relu")
    policy.bind(Box(-1, 1, (4,)), Discrete(3))
    with pytest.raises(ValueError, match=r"scores 2 discrete actions.*Discrete\(3\)"):
        act(policy, np.zeros((1, 4)))
    with pytest.raises(ValueError, match=r"observations, of shape \[3\]"):
        act(policy, OBS)


class Actor(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 2), nn.Dropout(0.5))
        self.form = form

    def forward(self, obs, mode):
        assert mode == "compute_actor"
        return self.form(self.net(obs))


def through_model(tmp_path, form, space):
    trained = Actor(form).eval()
    torch.save({"model": trained.state_dict(), "last_iter": 3}, tmp_path / "actor.pth.tar")
    policy = load(tmp_path / "actor.pth.tar", model=Actor(form))
    policy.bind(Box(-1, 1, (3,)), space)
    return policy, trained.net(torch.tensor(OBS)).detach().numpy()


@pytest.mark.parametrize(
    ("form", "squash", "sigma"),
    [
        (lambda y: {"logit": [y, torch.full_like(y, 0.5)]}, np.tanh, 0.5),
        (lambda y: {"logit": {"mu": y, "sigma": torch.full_like(y, 0.5)}}, lambda y: y, 0.5),
        (lambda y: {"action": y}, lambda y: y, 0),
    ],
)
def test_continuous_actors_come_through_model(tmp_path, form, squash, sigma):
    policy, y = through_model(tmp_path, form, Box(0, 4, (2,)))
    action, own = act(policy, OBS)
    assert_close(own, squash(y))
    assert_close(action, 2 + 2 * own)
    noise = np.random.default_rng(1).standard_normal(y.shape)
    assert_close(act(policy, OBS, rng=np.random.default_rng(1))[1], squash(y + sigma * noise))


def test_a_squeezed_action_gets_its_axis_back(tmp_path):
    policy, y = through_model(tmp_path, lambda y: {"action": y[:, 0]}, Box(-2, 2, (1,)))
    action, own = act(policy, OBS)
    assert own.shape == action.shape == (8, 1)
    assert_close(action, 2 * y[:, :1])


def test_a_discrete_actor_samples_its_softmax(tmp_path):
    policy, _ = through_model(tmp_path, lambda y: {"logit": y * 0 + torch.tensor([1, 3]).log()}, Discrete(2, start=5))
    assert act(policy, OBS)[0].tolist() == [6] * 8
    drawn, _ = act(policy, np.zeros((4000, 3)), rng=np.random.default_rng(0))
    assert drawn.mean() == pytest.approx(5.75, abs=0.03)


def test_a_plain_state_dict_goes_into_a_copy_of_the_model(tmp_path):
    trained, model = nn.Linear(3, 2), nn.Linear(3, 2)
    torch.save(trained.state_dict(), tmp_path / "net.pt")
    y = trained(torch.tensor(OBS)).detach().numpy()
    policy = load(tmp_path / "net.pt", model=model)
    assert model.training and not torch.equal(model.weight, trained.weight)
    policy.bind(Box(-1, 1, (3,)), Box(-5, 5, (2,)))
    assert_close(act(policy, OBS)[0], y)
    policy.bind(Box(-1, 1, (3,)), Discrete(2))
    np.testing.assert_array_equal(act(policy, OBS)[0], y.argmax(1))
    with pytest.raises(FormatError, match="pass that network as model="):
        load(tmp_path / "net.pt")
    with pytest.raises(ValueError, match="do not fit model="):
        load(tmp_path / "net.pt", model=nn.Linear(4, 2))


def test_a_whole_pickled_module_is_refused(tmp_path):
    torch.save(nn.Linear(3, 2), tmp_path / "net.pt")
    with pytest.raises(FormatError, match=r"torch\.nn\.modules\.linear\.Linear.*trust=True"):
        load(tmp_path / "net.pt")
