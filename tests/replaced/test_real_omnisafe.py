"""rollstore beside the real OmniSafe, on checkpoints that it trains. Run by `make test-replaced`."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import omnisafe
import pytest
import torch
from omnisafe.common.offline import data_collector, dataset

import rollstore as rs
from rollstore.compat import omnisafe as compat

ENV = "SafetyPointCircle1-v0"
LOGGER = {"use_wandb": False, "use_tensorboard": False, "save_model_freq": 1, "log_dir": "runs"}
RNG = np.random.default_rng(0)
OBS = RNG.normal(size=(16, 28)).astype(np.float32)


def write_steps():
    widths = {"obs": 28, "action": 2, "reward": 1, "cost": 1, "next_obs": 28, "init_obs": 28}
    arrays = {key: RNG.uniform(-1, 1, (300, width)).astype(np.float32) for key, width in widths.items()}
    np.savez("data.npz", done=np.float32(np.arange(300) % 100 == 99)[:, None], **arrays)


def train(algorithm, settings):
    agent = omnisafe.Agent(algorithm, ENV, custom_cfgs={**settings, "logger_cfgs": LOGGER})
    agent.learn()
    return agent.agent, max(Path("runs").rglob("epoch-*.pt"))


def own_actions(policy, obs, noise=None):
    """The actor's output, with `noise` for its standard normal draws."""
    rng = SimpleNamespace(standard_normal=lambda shape: noise[:, : shape[1]])
    with rs.Collector(ENV, None) as probe:
        policy.bind(probe.observation_space, probe.action_space)
    context = rs.policies.Context(np.arange(len(obs)), rng, deterministic=True)
    return policy.act(obs, None, context)[2]["policy_action"]


@pytest.mark.parametrize("algorithm", omnisafe.ALGORITHMS["offline"])
def test_every_offline_algorithms_checkpoint_acts_as_its_actor(algorithm):
    write_steps()
    training = {"total_steps": 2, "torch_threads": 1, "dataset": "data.npz", "evaluate_epoisodes": 1}
    trained, checkpoint = train(algorithm, {"train_cfgs": training, "algo_cfgs": {"steps_per_epoch": 2}})
    torch.manual_seed(0)
    latent = torch.distributions.Normal(0, 1).sample([len(OBS), 4]).numpy()
    torch.manual_seed(0)
    expected = trained._actor.predict(torch.tensor(OBS), deterministic=True).detach()
    np.testing.assert_allclose(own_actions(rs.policies.load(checkpoint), OBS, latent), expected, atol=1e-4)
    assert len(rs.collect(ENV, checkpoint, "steps", steps=5, progress=False)) == 5


@pytest.mark.parametrize("algorithm", ["PPOLag", "SACLag", "TD3"])
def test_the_collector_writes_omnisafes_file(algorithm):
    settings = {"steps_per_epoch": 500, "update_iters": 1, "obs_normalize": False}
    training = {"total_steps": 500, "vector_env_nums": 1, "torch_threads": 1}
    if algorithm != "PPOLag":
        training["eval_episodes"] = 0
    trained, checkpoint = train(algorithm, {"train_cfgs": training, "algo_cfgs": settings})
    actor = trained._actor_critic.actor
    expected = actor.predict(torch.tensor(OBS), deterministic=True).detach()
    np.testing.assert_allclose(own_actions(rs.policies.load(checkpoint), OBS), expected, atol=1e-4)

    files, noises = [], []
    for folder, module in (("theirs", data_collector), ("ours", compat)):
        collector = module.OfflineDataCollector(600, ENV)
        collector.register_agent(str(checkpoint.parents[1]), checkpoint.name, 600)
        collector.collect(folder)
        file = np.load(f"{folder}/{ENV}_data.npz")
        means = actor.predict(torch.tensor(file["obs"]), deterministic=True).detach().numpy()
        files.append(file)
        noises.append((file["action"] - means).std())
    theirs, ours = files
    for key in theirs:
        assert (ours[key].dtype, ours[key].shape) == (theirs[key].dtype, theirs[key].shape)
    np.testing.assert_array_equal(ours["done"], theirs["done"])
    assert noises[1] == pytest.approx(noises[0], rel=0.25)
    for path in (f"theirs/{ENV}_data.npz", f"ours/{ENV}_data.npz"):
        torch.testing.assert_close(compat.OfflineDataset(path)[:], dataset.OfflineDataset(path)[:])


@pytest.mark.parametrize("gpu_threshold", [0, 1024])
@pytest.mark.parametrize("name", ["OfflineDataset", "OfflineDatasetWithInit"])
def test_datasets_give_omnisafes_items(name, gpu_threshold):
    write_steps()
    theirs, ours = (getattr(module, name)("data.npz", 8, gpu_threshold) for module in (dataset, compat))
    assert len(ours) == len(theirs)
    for row in (0, 99, 299):
        torch.testing.assert_close(ours[row], theirs[row])
    assert [part.shape for part in ours.sample()] == [part.shape for part in theirs.sample()]
