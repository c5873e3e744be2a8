"""mjlab on the CPU, where it first compiles for a minute. `make test-mjlab` runs this."""

import numpy as np
import pytest
import torch

import rollstore as rs

vars(torch.jit).setdefault("script", lambda function: function)  # mjlab still asks for TorchScript.


def cartpoles(auto_reset=True):
    import mjlab.tasks
    from mjlab.envs import ManagerBasedRlEnv

    config = mjlab.tasks.registry.load_env_cfg("Mjlab-Cartpole-Balance")
    config.scene.num_envs, config.episode_length_s, config.auto_reset = 4, 0.5, auto_reset
    return ManagerBasedRlEnv(config, device="cpu")


def replayed(env, steps):
    """What the simulator makes of each stored observation and action: position, cos, sin and both speeds."""
    results = []
    for obs, action in zip(steps["obs"]["critic"], steps["action"], strict=True):
        env.reset()
        position = torch.tensor([[obs[0], np.arctan2(obs[2], obs[1])]] * 4)
        env.scene["cartpole"].write_joint_state_to_sim(position, torch.tensor(obs[3:]).expand(4, 2))
        results.append(env.step(torch.tensor(action).expand(4, 1))[0]["critic"][0].numpy().copy())
    return np.array(results)


def test_without_its_autoreset_the_final_observations_are_kept(tmp_path):
    env = cartpoles(auto_reset=False)
    data = rs.collect(env, None, tmp_path / "data", episodes=[2, 1, 1, 2], arrays="torch", seed=0)
    assert data.episodes["has_final_obs"].all() and data.episodes["length"].tolist() == [10] * 6
    np.testing.assert_allclose(data["next_obs"]["critic"], replayed(env, data[:]), atol=1e-3)


@pytest.mark.parametrize("wrapped", [False, True])
def test_with_it_nothing_false_is_stored(tmp_path, wrapped):
    from mjlab.rl import RslRlVecEnvWrapper

    env = cartpoles()
    with pytest.warns(UserWarning, match="no final observations"):
        given = RslRlVecEnvWrapper(env) if wrapped else env
        data = rs.collect(given, None, tmp_path / "data", episodes=8, arrays="torch", seed=0)
    is_last, next_obs = data["truncated"], data["next_obs"]["critic"]
    assert is_last.sum() == 8 and not next_obs[is_last].any() and not data.episodes["has_final_obs"].any()
    np.testing.assert_allclose(next_obs[~is_last], replayed(env, data[:])[~is_last], atol=1e-3)
