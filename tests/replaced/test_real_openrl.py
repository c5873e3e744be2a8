"""rollstore's recorders beside the real OpenRL's. Run by `make test-replaced`."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from openrl.configs.config import create_config_parser
from openrl.envs.common import make
from openrl.envs.vec_env.wrappers import gen_data
from openrl.envs.wrappers.monitor import Monitor
from openrl.modules.common import BCNet, DQNNet, PPONet
from openrl.runners.common import BCAgent, DQNAgent, PPOAgent

import rollstore as rs
from rollstore.compat import openrl as compat

ENVS = pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])


def generated(wrapper, name):
    env = wrapper(make(name, env_num=1, env_wrappers=[Monitor]), "data.pkl", 3)
    env.reset(seed=0)
    env.action_space.seed(0)
    finished = False
    while not finished:
        finished = env.step(env.random_action())[2]
    env.close()
    return pickle.loads(Path("data.pkl").read_bytes())


def without_clock(value):
    if isinstance(value, dict):
        return {key: without_clock(part) for key, part in value.items() if key != "t"}
    return [without_clock(part) for part in value] if isinstance(value, list | tuple) else value


@ENVS
@pytest.mark.parametrize("wrapper", ["GenDataWrapper", "GenDataWrapper_v1"])
def test_the_wrappers_write_openrls_file(wrapper, name):
    theirs, ours = (generated(getattr(module, wrapper), name) for module in (gen_data, compat))
    np.testing.assert_equal(without_clock(ours), without_clock(theirs))


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "simple_spread"])
def test_a_recording_is_exported_with_the_envs_spaces(name):
    with rs.Recorder(make(name, env_num=2), "steps", episodes=2, info=True) as env:
        env.reset(seed=0)
        while not env.finished:
            env.step(env.random_action())
    rs.export("steps", "data.pkl", "openrl")
    expected = {
        "agent_num": env.agent_num,
        "observation_space": env.observation_space,
        "action_space": env.action_space,
    }
    assert pickle.loads(Path("data.pkl").read_bytes())["env_info"] == expected


@ENVS
def test_an_agent_cloned_from_a_recording_plays_the_env(name):
    with rs.Recorder(make(name, env_num=2), "steps", episodes=4, info=True) as env:
        env.reset(seed=0)
        while not env.finished:
            env.step(env.random_action())
    rs.export("steps", "data.pkl", "openrl")
    config = create_config_parser().parse_args(["--expert_data", "data.pkl"])
    agent = BCAgent(BCNet(make("OfflineEnv", env_num=1, cfg=config), cfg=config))
    agent.train(total_time_steps=200)
    env = make(name, env_num=1)
    agent.set_env(env)
    assert np.isfinite(env.step(agent.act(env.reset(seed=0)[0])[0])[1]).all()


@pytest.mark.parametrize(
    ("name", "agent", "net"),
    [("CartPole-v1", PPOAgent, PPONet), ("Pendulum-v1", PPOAgent, PPONet), ("CartPole-v1", DQNAgent, DQNNet)],
)
def test_an_agent_trains_on_a_recorded_env(name, agent, net):
    with rs.Recorder(make(name, env_num=2), "steps") as env:
        agent(net(env, cfg=create_config_parser().parse_args([]))).train(total_time_steps=400)
    assert len(rs.Dataset("steps")) == 400
