"""A resume continues the same run, or is refused and changes nothing."""

import contextlib
import dataclasses
import functools
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers import TimeLimit, TransformReward

import rollstore as rs
from helpers.acting import DATA
from helpers.optional import need
from helpers.toy_envs import Count, jobs, same_steps, varied_env, zeros

RELEASE = DATA / "rollstore/release-907b257"


def run(path, env="Pendulum-v1", policy=zeros, **options):
    return rs.collect(env, policy, path, **{"progress": False, "seed": 0, **options})


def files(path):
    return {file.name: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def pendulum(**kwargs):
    return gym.make("Pendulum-v1", **{"max_episode_steps": 5, **kwargs})


def remote(api_key, xml_file):
    return pendulum().unwrapped


def constant(value):
    def policy(obs):
        return np.full((len(obs), 1), value)

    return policy


def linear(seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return torch.nn.Linear(3, 1)


def around(network):
    return lambda obs: network(torch.as_tensor(obs))


class Gain(rs.Policy):
    def __init__(self, gain):
        self.gain = gain
        self.calls = 0

    def act(self, obs, state, context):
        self.calls += 1
        return self.gain * obs[:, :1], None, None


# The argument that the error names, and the arguments of the first call and of another run.
OTHER_RUNS = {
    "spec": ("env", {"env": lambda: pendulum(g=1.0)}, {"env": lambda: pendulum(g=9.0)}),
    "limit": ("env", {}, {"env": lambda: pendulum(max_episode_steps=6)}),
    "wrapper": ("env", {}, {"env": lambda: TransformReward(pendulum(), abs)}),
    "wrapper's function": (
        "env",
        {"env": lambda: TransformReward(pendulum(), lambda reward: reward + 2)},
        {"env": lambda: TransformReward(pendulum(), lambda reward: reward * 2)},
    ),
    "no spec": ("env", {"env": lambda: Count(3)}, {"env": lambda: Count(4)}),
    "no spec, wrapped": ("env", {"env": lambda: TimeLimit(Count(9), 3)}, {"env": lambda: TimeLimit(Count(9), 4)}),
    "second of a list": ("env", {"env": [pendulum, pendulum]}, {"env": [pendulum, functools.partial(pendulum, g=1.0)]}),
    "array": ("env_kwargs", {"env_kwargs": {"g": np.float32(1)}}, {"env_kwargs": {"g": np.float32(2)}}),
    "name": ("policy", {}, {"policy": None}),
    "lambda": ("policy", {"policy": lambda obs: obs[:, :1]}, {"policy": lambda obs: -obs[:, :1]}),
    "closure": ("policy", {"policy": constant(0.0)}, {"policy": constant(1.0)}),
    "weights": ("policy", {"policy": linear(0)}, {"policy": linear(1)}),
    "weights in a function": ("policy", {"policy": around(linear(0))}, {"policy": around(linear(1))}),
    "setting": ("policy", {"policy": Gain(1.0)}, {"policy": Gain(2.0)}),
    "noise": ("noise", {"noise": rs.policies.GaussianNoise(0.1)}, {"noise": rs.policies.GaussianNoise(0.2)}),
    "preprocess": ("preprocess", {}, {"preprocess": lambda fields: None}),
    "frame_stack": ("frame_stack", {}, {"frame_stack": 2}),
    "seed_episodes": ("seed_episodes", {}, {"seed_episodes": False}),
    "tasks": ("tasks", {"env": Count, "tasks": jobs([1, 2, 3])}, {"tasks": jobs([1, 5, 3])}),
}


@pytest.mark.parametrize("episodes", [2, 3], ids=["complete", "to extend"])
@pytest.mark.parametrize("case", OTHER_RUNS)
def test_another_run_is_refused_and_the_same_goes_on(tmp_path, case, episodes):
    argument, first, other = OTHER_RUNS[case]
    first = {"env": pendulum, **first}
    run(tmp_path, episodes=2, **first)
    before = files(tmp_path)
    with pytest.raises(ValueError, match=f"^{argument}: expected .* with which this dataset was begun, got"):
        run(tmp_path, episodes=episodes, resume=True, **{**first, **other})
    assert files(tmp_path) == before
    assert len(run(tmp_path, episodes=episodes, resume=True, **first).episodes["id"]) == episodes


def test_a_jax_policy_is_known_by_its_parameters(tmp_path):
    jax = need("jax")

    def policy(weight):
        parameters = {"dense": {"kernel": jax.numpy.asarray([weight])}}
        return lambda obs: obs[:, :1] * np.asarray(parameters["dense"]["kernel"])

    run(tmp_path, pendulum, policy(1.0), episodes=1)
    run(tmp_path, pendulum, policy(1.0), episodes=2, resume=True)
    with pytest.raises(ValueError, match=r"^policy: expected"):
        run(tmp_path, pendulum, policy(2.0), episodes=3, resume=True)


def test_workers_do_not_join_a_dataset_of_other_envs(tmp_path):
    def envs(g):
        return ["Pendulum-v1", dataclasses.replace(gym.spec("Pendulum-v1"), kwargs={"g": g})]

    run(tmp_path, envs(1.0), episodes=2, workers=2)
    before = files(tmp_path)
    with pytest.raises(ValueError, match=r"^env: expected \{'kwargs': \{'g': 1.0\}\}.*got \{'kwargs': \{'g': 2.0\}\}"):
        run(tmp_path, envs(2.0), episodes=4, workers=2, resume=True)
    assert files(tmp_path) == before


def test_an_env_is_the_same_however_it_is_given_and_is_made_once(tmp_path):
    made = []

    def make():
        made.append(gym.make("Pendulum-v1"))
        return made[-1]

    run(tmp_path, "Pendulum-v1", episodes=1)
    run(tmp_path, make, episodes=2, resume=True)
    assert len(made) == 1
    assert len(run(tmp_path, gym.make("Pendulum-v1"), episodes=3, num_envs=2, resume=True)) == 600


def test_assume_same_is_the_way_through(tmp_path):
    run(tmp_path, pendulum, constant(0.0), episodes=1)
    with pytest.raises(ValueError, match='pass assume_same="policy"'):
        run(tmp_path, pendulum, zeros, episodes=2, resume=True, assume_same="env")
    run(tmp_path, pendulum, zeros, episodes=2, resume=True, assume_same="policy")
    assert len(run(tmp_path, pendulum, zeros, episodes=3, resume=True)) == 15
    with pytest.raises(ValueError, match="assume_same: expected some of"):
        run(tmp_path, pendulum, episodes=4, resume=True, assume_same=["seed"])
    with pytest.raises(ValueError, match="assume_same: expected resume=True"):
        run(tmp_path, pendulum, episodes=4, overwrite=True, assume_same="env")


@pytest.mark.parametrize("checkpoint", ["state dict", "omnisafe"])
def test_a_checkpoint_is_known_by_its_weights_and_not_by_its_folder(tmp_path, checkpoint):
    def policy(folder, change):
        if checkpoint == "state dict":
            folder.mkdir()
            torch.save(linear(change).state_dict(), folder / "actor.pt")
            return rs.policies.load(folder, model=torch.nn.Linear(3, 1))
        shutil.copytree(DATA / "omnisafe/td3_pendulum", folder)
        for file in folder.rglob("*.pt"):
            saved = torch.load(file)
            next(iter(saved["pi"].values())).add_(change)
            torch.save(saved, file)
        return folder

    run(tmp_path / "data", pendulum, policy(tmp_path / "a", 0), episodes=1)
    run(tmp_path / "data", pendulum, policy(tmp_path / "b", 0), episodes=2, resume=True)
    with pytest.raises(ValueError, match=r"^policy: expected"):
        run(tmp_path / "data", pendulum, policy(tmp_path / "c", 1), episodes=3, resume=True)


@pytest.mark.parametrize("change", [{"api_key": "sk-another"}, {"xml_file": "/home/someone/other/arm.xml"}])
def test_secrets_and_paths_are_compared_and_not_stored(tmp_path, change):
    spec = gym.envs.registration.EnvSpec("Remote-v0", f"{__name__}:remote", max_episode_steps=5)
    given = {"api_key": "sk-not-a-real-key", "xml_file": "/home/someone/arm.xml"}
    run(tmp_path, spec, episodes=1, env_kwargs=given)
    assert len(run(tmp_path, spec, episodes=2, env_kwargs=given, resume=True)) == 10
    assert not any(b"sk-not" in content or b"someone" in content for content in files(tmp_path).values())
    with pytest.raises(ValueError, match=r"^env_kwargs: expected"):
        run(tmp_path, spec, episodes=3, env_kwargs=given | change, resume=True)


def test_the_record_shows_no_text_from_inside_an_env_or_an_argument(tmp_path):
    class Client(Count):
        def __init__(self, login, backup=None):
            super().__init__()
            self.login = login

    run(tmp_path, lambda backup: Client("someone"), episodes=1, env_kwargs={"backup": Client("someone")})
    assert not any(b"someone" in content for content in files(tmp_path).values())
    with pytest.raises(ValueError, match=r"^env: expected \{'kwargs': \{'login'"):
        run(tmp_path, lambda backup: Client("other"), episodes=2, env_kwargs={"backup": Client("someone")}, resume=True)


def test_a_dataset_of_the_last_release_resumes_with_what_it_recorded(tmp_path):
    path = shutil.copytree(RELEASE / "begun-collect", tmp_path / "data")
    first = {"env": lambda g: gym.wrappers.ClipAction(pendulum(g=g)), "env_kwargs": {"g": 2.0}, "seed": 5}
    for argument, other in [("env", lambda g: pendulum(g=g)), ("policy", None), ("env_kwargs", {"g": 3.0})]:
        with pytest.raises(ValueError, match=f"^{argument}: expected"):
            run(path, episodes=4, resume=True, **{**first, argument: other})
    assert same_steps(run(path, episodes=4, resume=True, **first), run(tmp_path / "unbroken", episodes=4, **first))


def stop_after(steps):
    def watch(fields, infos):
        nonlocal steps
        steps -= len(infos)
        if steps <= 0:
            raise KeyboardInterrupt

    return watch


def halved(fields):
    return {name: value / 2 for name, value in fields.items() if name == "reward"}


@pytest.mark.parametrize("seed", range(25))
def test_any_series_of_interrupts_refusals_and_resumes_equals_the_unbroken_run(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    quota = pick({"steps": 150}, {"episodes": 14}, {"tasks": jobs(rng.integers(1, 20, 14).tolist())})
    call = {
        "env": varied_env,
        "policy": pick(zeros, constant(0.5), Gain(1e-12)),
        "seed": seed,
        "preprocess": pick(None, halved),
        "compress": pick(False, True),
        **quota,
    }
    others = [{"seed": seed + 1}, {"policy": constant(0.25)}, {"env": Count}, {"clip_actions": False}]
    path = tmp_path / "broken"
    for _ in range(rng.integers(1, 5)):
        with contextlib.suppress(KeyboardInterrupt):
            run(path, resume=True, num_envs=pick(1, 2, 5), on_step=stop_after(rng.integers(1, 60)), **call)
        before = files(path)
        with pytest.raises(ValueError, match="with which this dataset was begun"):
            run(path, resume=True, **{**call, **pick(*others)})
        assert files(path) == before
    resumed = run(path, resume=True, num_envs=pick(1, 3), **call)
    unbroken = run(tmp_path / "unbroken", **call)
    assert len(resumed) == len(unbroken)
    if "steps" in quota:  # An episode that finished early is kept, so the cut may fall in another.
        assert (resumed.episodes["end"] == "cut").sum() <= 1
        unbroken = run(tmp_path / "whole", **{**call, "steps": None, "episodes": int(resumed.episodes["id"].max()) + 1})
    for position, number in enumerate(resumed.episodes["id"]):
        episode, expected = resumed.episode(position), unbroken.episode(int(number))
        assert episode["seed"] == expected["seed"]
        length = len(episode["action"])
        assert length == len(expected["action"]) or resumed.episodes["end"][position] == "cut"
        for key in ("obs", "action", "reward"):
            assert np.array_equal(episode[key][:length], expected[key][:length])
