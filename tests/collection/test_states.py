"""What a collector's state holds of envs, policies and hooks, when it is exact, and when it is refused."""

import base64
import collections
import dataclasses
import enum
import functools
import io
import json
import logging
import pickle
import random
import threading
import zlib

import gymnasium as gym
import numpy as np
import pytest
import torch

import rollstore as rs
from helpers.optional import need
from rollstore.nested import leaves


def through_files(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return json.loads(json.dumps(torch.load(file, weights_only=True), allow_nan=False))


def steps_of(collector, steps=14):
    return {name: np.asarray(values).tobytes() for name, values in leaves(collector.rollout(steps)).items()}


def check_goes_on(env, policy=lambda: None, *, trust=False, **options):
    """Taking the state changes nothing, and the run that loads it is the same run."""
    with rs.Collector(env, policy(), seed=3, **options) as undisturbed:
        undisturbed.rollout(9)
        expected = steps_of(undisturbed)
    with rs.Collector(env, policy(), seed=3, **options) as first:
        first.rollout(9)
        state = through_files(first.state_dict())
        assert steps_of(first) == expected
    assert state["inexact_because"] is None and state["exact"] and "rollstore" not in json.dumps(state)
    with rs.Collector(env, policy(), **options) as second:
        for _ in range(2):  # The second time, the envs have been used.
            second.load_state_dict(state, trust=trust)
            assert steps_of(second) == expected
    return state


class Line(gym.Env):
    """Observes what `move` gives, for seven steps."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.begin()
        return np.zeros(1), {}

    def step(self, action):
        self.t += 1
        return np.array([self.move(action)], np.float64), 1.0, self.t == 7, False, {}

    def begin(self):
        pass

    def move(self, action):
        return self.np_random.random() + action


class Mood(enum.Enum):
    CALM, WILD = 1, 2


Place = collections.namedtuple("Place", "x y")


@dataclasses.dataclass(slots=True)
class Enemy:
    place: Place
    mood: Mood
    home: object


class Level:
    def __init__(self, size):
        self.size = size


LEVELS = [Level(1), Level(10), Level(100)]


class Game(Line):
    """Its classes and functions first appear in `reset`."""

    def __init__(self):
        self.level, self.grid, self.own_rng = LEVELS[0], np.zeros((2, 3)), random.Random(0)
        self.visits = collections.defaultdict(int)

    def begin(self):
        self.enemies = [Enemy(Place(1, self.np_random.random()), Mood.WILD, self)]
        self.level = LEVELS[1 + self.np_random.integers(2)]
        self.row, self.recent = self.grid[1, ::-1], collections.deque([float("inf")], maxlen=3)
        pull = self.np_random.random()
        self.force = lambda x: x * pull
        self.draw = functools.partial(self.own_rng.uniform, 0, b=2)

    def move(self, action):
        self.visits[int(action), frozenset([self.t])] += 1
        self.row[0] += 1
        self.recent.append(self.draw())
        enemy = self.enemies[0]
        assert enemy.home is self and enemy.mood is Mood.WILD
        total = sum(self.visits.values()) + self.grid.sum() + min(self.recent) + LEVELS.index(self.level)
        return total + self.force(enemy.place.y)


class Forgetful(Line):
    def begin(self):
        self.speed = self.np_random.random()

    def move(self, action):
        return self.speed

    def __getstate__(self):
        return vars(self) | {"speed": 0.0}


def with_closure():
    count = 0

    def counted(obs):
        nonlocal count
        count += 1
        return obs + count

    return gym.wrappers.TransformObservation(Line(), counted, None)


def wrapped_pendulum():
    env = gym.wrappers.ClipAction(gym.wrappers.RecordEpisodeStatistics(gym.make("Pendulum-v1", max_episode_steps=7)))
    return gym.wrappers.FrameStackObservation(gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env)), 2)


def vec_normalize():
    need("stable_baselines3")
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

    return VecFrameStack(VecNormalize(make_vec_env("CartPole-v1", 2)), 2)


def mujoco_with_a_view():
    need("mujoco")

    class Height(gym.ObservationWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.height = env.unwrapped.data.qpos[1:2]

        def observation(self, obs):
            return obs + self.height

    return Height(gym.make("Hopper-v5"))


def minigrid():
    need("minigrid")
    from minigrid.wrappers import ImgObsWrapper

    return ImgObsWrapper(gym.make("MiniGrid-DoorKey-5x5-v0", max_steps=7))


ENVS = {
    "game": Game,
    "forgetful": Forgetful,
    "closure": with_closure,
    "wrappers": wrapped_pendulum,
    "text": "Taxi-v4" if "Taxi-v4" in gym.registry else "Taxi-v3",
    "vectorized": lambda: gym.make_vec("CartPole-v1", 3, "vector_entry_point"),
    "vec normalize": vec_normalize,
    "mujoco": mujoco_with_a_view,
    "minigrid": minigrid,
}


@pytest.mark.parametrize("name", ENVS)
def test_ordinary_envs_go_on_without_trust(name):
    check_goes_on(ENVS[name])
    assert [level.size for level in LEVELS] == [1, 10, 100]


def test_an_env_that_draws_from_the_global_generators_gets_them_back():
    class Careless(Line):
        def move(self, action):
            return np.random.random() + (random.random() if self.t == 6 else 0)

    with rs.Collector(Careless, None) as first, rs.Collector(Careless, None) as second:
        first.rollout(8)
        state = first.state_dict()
        expected = steps_of(first)
        second.load_state_dict(state)
        assert state["exact"] and steps_of(second) == expected


def test_the_users_references_to_an_env_and_its_parts_stay_good():
    with rs.Collector(env := wrapped_pendulum(), None) as collector:
        collector.rollout(5)
        state = collector.state_dict()
    other = wrapped_pendulum()
    inner, statistics = other.unwrapped, other.get_wrapper_attr("obs_rms")
    with rs.Collector(other, None) as collector:
        collector.load_state_dict(state)
    assert other.unwrapped is inner and inner.state.tolist() == env.unwrapped.state.tolist()
    assert statistics.count == env.get_wrapper_attr("obs_rms").count


def test_objects_that_the_user_gave_to_an_env_are_not_overwritten():
    class Choosing(Line):
        def __init__(self, levels):
            self.level, self.levels = levels[0], levels

        def begin(self):
            self.level = self.levels[1]

    with rs.Collector(Choosing([Level(1), Level(2)]), None) as collector:
        collector.rollout(2)
        state = collector.state_dict()
    first, second = Level(1), Level(2)
    with rs.Collector(env := Choosing([first, second]), None) as collector:
        collector.load_state_dict(state)
    assert (first.size, second.size, env.level.size) == (1, 2, 2) and env.level is env.levels[1]


CLOCK, ENDS = {"now": 0}, 0


class InAGlobal(Line):
    def move(self, action):
        CLOCK["now"] += 1
        return CLOCK["now"]


class InItsClass(Line):
    now = 0

    def move(self, action):
        type(self).now += 1
        return self.now


class AtEachEnd(Line):
    """The copies' few steps do not come as far."""

    def move(self, action):
        global ENDS
        if self.t == 7:
            ENDS += 1
        return ENDS + self.t


class InAFile(Line):
    def __init__(self, path):
        self.path = path

    def move(self, action):
        with open(self.path, "a") as file:
            file.write("x")
            return file.tell()


class Unseeded(Line):
    def move(self, action):
        return np.random.default_rng().random()


@pytest.mark.parametrize("kind", [InAGlobal, InItsClass, AtEachEnd, InAFile, Unseeded])
def test_an_env_with_state_outside_itself_is_not_exact_and_is_not_disturbed(tmp_path, kind):
    with rs.Collector(InAFile(tmp_path / "steps") if kind is InAFile else kind(), None) as collector:
        before = collector.rollout(2)["next_obs"][-1].item()
        state = collector.state_dict()
        assert not state["exact"]
        assert kind is Unseeded or collector.rollout(1)["next_obs"].item() == before + 1
        collector.load_state_dict(state)
        assert collector.rollout(1)["is_first"].all()


class Locked(Line):
    def __init__(self):
        self.lock = threading.Lock()


@pytest.mark.parametrize(("before", "after"), [(0, 0), (2, 0)])
def test_wrappers_keep_their_statistics_where_episodes_cannot_go_on(before, after):
    def make():
        return gym.wrappers.NormalizeObservation(Line() if before != after else Locked())

    with rs.Collector(make, None, num_envs=2, workers=before) as collector:
        collector.rollout(10)
        state, expected = through_files(collector.state_dict()), collector.call("obs_rms")
    with rs.Collector(make, None, num_envs=2, workers=after) as collector:
        collector.load_state_dict(state)
        assert [own.mean for own in collector.call("obs_rms")] == [own.mean for own in expected]
        assert collector.rollout(1)["is_first"].all()


def test_statistics_in_and_around_a_vector_envs_processes_are_kept():
    def make(count):
        inner = [lambda: gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1"))] * count
        return gym.wrappers.vector.NormalizeReward(gym.vector.AsyncVectorEnv(inner))

    first, second = make(2), make(3)
    with rs.Collector(first, None) as collector:
        collector.rollout(10)
        state = through_files(collector.state_dict())
    with rs.Collector(second, None) as collector:
        collector.load_state_dict(state)
        assert not state["exact"] and second.return_rms.count == first.return_rms.count
        assert [round(own.count) for own in collector.call("obs_rms")] == [11, 11, 0]
        collector.rollout(2)
    first.close(), second.close()


class Logged(gym.wrappers.NormalizeObservation):
    def __init__(self, env, path):
        super().__init__(env)
        self.path, self.lock = path, threading.Lock()


def test_a_wrapper_keeps_what_can_be_stored_and_its_new_path(tmp_path):
    first, second = (Logged(Line(), str(tmp_path / name)) for name in ("first", "second"))
    with rs.Collector(first, None) as collector:
        collector.rollout(5)
        state = through_files(collector.state_dict())
    with rs.Collector(second, None) as collector:
        collector.load_state_dict(state)
    assert "lock" in state["inexact_because"] and second.obs_rms.count == first.obs_rms.count
    assert second.path.endswith("second") and second.lock is not first.lock


class Lives(gym.Wrapper):
    """As Atari's: a reset goes on with the game unless that is over."""

    def __init__(self, env):
        super().__init__(env)
        self.is_over = True

    def reset(self, **keywords):
        return self.env.reset(**keywords) if self.is_over else (self.env.step(0)[0], {})

    def step(self, action):
        result = self.env.step(action)
        self.is_over = result[2]
        return result


def test_a_wrapper_does_not_go_on_with_a_game_that_its_new_env_has_not_begun():
    with rs.Collector(Lives(Locked()), None) as collector:
        collector.rollout(2)
        state = collector.state_dict()
    with rs.Collector(Lives(Locked()), None) as collector:
        collector.load_state_dict(state)
        assert collector.collect(episodes=1).steps == 7


def test_taking_a_state_records_no_steps(tmp_path):
    with rs.Recorder(Line(), tmp_path / "data") as env, rs.Collector(env, None) as collector:
        collector.load_state_dict(collector.state_dict())
        collector.rollout(3)
        collector.state_dict()
    assert len(rs.Dataset(tmp_path / "data")) == 3


def test_an_atari_state_loads_without_trust():
    need("ale_py")
    with rs.Collector("ALE/Pong-v5", None) as collector:
        collector.collect(steps=2)
        state = through_files(collector.state_dict())
        collector.load_state_dict(state)
        assert not state["exact"] and collector.rollout(1)["is_first"].all()


class Marking:
    """Unpickling it makes an empty file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


class Scripted(Line):
    """An iterator can only be pickled."""

    def begin(self):
        self.script = iter(self.np_random.random(7).tolist())

    def move(self, action):
        return next(self.script)


def test_only_what_must_be_pickled_needs_trust(tmp_path):
    state = check_goes_on(Scripted, trust=True)
    marking = base64.b64encode(zlib.compress(pickle.dumps(Marking(tmp_path / "ran")))).decode()
    (node,) = [node for node in state["workers"][0]["copy"]["objects"]["nodes"] if node["kind"] == "pickle"]
    node["data"] = marking
    with rs.Collector(Scripted, None) as collector:
        with pytest.raises(ValueError, match="trust=True"):
            collector.load_state_dict(state)
        node.update({"kind": "call", "class": "io.FileIO", "items": [str(tmp_path / "ran"), "w"]})
        with pytest.raises(ValueError, match="trust=True"):
            collector.load_state_dict(state)
        with pytest.raises(ValueError, match="a collector's state_dict"):
            collector.load_state_dict({"version": 1, "pickle": marking})
    assert not (tmp_path / "ran").exists()


def test_a_table_that_has_not_changed_needs_no_trust():
    pandas = need("pandas")

    class Market(Line):
        def __init__(self):
            self.prices = pandas.DataFrame({"price": np.arange(9.0)})

        def move(self, action):
            return self.prices["price"].iloc[self.t]

    check_goes_on(Market)


def test_a_function_from_set_attr_needs_trust():
    with rs.Collector(with_closure, None, seed=0) as collector:
        collector.set_attr("func", lambda obs: obs * 100)
        collector.rollout(2)
        state, expected = through_files(collector.state_dict()), steps_of(collector)
    with rs.Collector(with_closure, None) as collector:
        with pytest.raises(ValueError, match="trust=True"):
            collector.load_state_dict(state)
        collector.load_state_dict(state, trust=True)
        assert steps_of(collector) == expected


def test_values_from_set_attr_may_be_of_the_envs_classes_or_stay_as_they_are():
    class Moody(Line):
        def __init__(self):
            self.mood, self.log = Mood.CALM, None

    with rs.Collector(Moody, None) as collector:
        collector.set_attr("mood", Mood.WILD)
        state = through_files(collector.state_dict())
    with rs.Collector(Moody, None) as collector:
        collector.load_state_dict(state)
        collector.set_attr("log", log := logging.getLogger("moods"))
        collector.load_state_dict(collector.state_dict())
        assert collector.call("mood") == [Mood.WILD] and collector.call("log") == [log]


def test_an_envs_secret_stays_out_of_the_state():
    class Remote(Line):
        def __init__(self, api_key):
            self.api_key = api_key

    with rs.Collector(Remote, None, env_kwargs={"api_key": "hunter2"}) as collector:
        state = collector.state_dict()
        collector.load_state_dict(state)
        assert "hunter2" not in json.dumps(state) and collector.call("api_key") == ["hunter2"]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"env_kwargs": {"g": 1.0}}, "env.*: expected"),
        ({"env": lambda: gym.wrappers.ClipReward(gym.make("Pendulum-v1"), -1, 1)}, "env: expected"),
        ({"noise": rs.policies.GaussianNoise()}, "noise: expected"),
        ({"deterministic": True}, "deterministic: expected"),
        ({"seed_episodes": False}, "seed_episodes: expected"),
        ({"info": True}, "info: expected"),
    ],
)
def test_a_state_of_another_run_is_refused(other, message):
    with rs.Collector("Pendulum-v1", None) as collector:
        state = collector.state_dict()
    arguments = {"env": "Pendulum-v1", "policy": None} | other
    with rs.Collector(**arguments) as collector, pytest.raises(ValueError, match=message):
        collector.load_state_dict(state)


def test_an_env_whose_files_have_moved_can_be_taken_for_the_same(tmp_path):
    class Loaded(Line):
        def __init__(self, folder):
            self.folder = folder

    with rs.Collector(Loaded(tmp_path / "old"), None) as collector:
        collector.rollout(2)
        state, expected = collector.state_dict(), steps_of(collector)
    with rs.Collector(env := Loaded(tmp_path / "new"), None) as collector:
        with pytest.raises(ValueError, match='assume_same="env"'):
            collector.load_state_dict(state)
        collector.load_state_dict(state, assume_same="env")
        assert steps_of(collector) == expected and env.folder.name == "new"


def test_a_pool_that_would_repeat_its_episodes_is_refused_and_goes_on():
    envpool = need("envpool")
    with rs.Collector(envpool.make("CartPole-v1", "gymnasium", num_envs=2), None) as collector:
        collector.rollout(2)
        with pytest.raises(ValueError, match="EnvPool is seeded"):
            collector.load_state_dict(collector.state_dict())
        assert not collector.rollout(1)["is_first"].any()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_refused_state_changes_nothing(workers):
    noise = rs.policies.GaussianNoise(0.1)
    with rs.Collector(wrapped_pendulum, None, num_envs=2, workers=workers, noise=noise) as collector:
        collector.rollout(3)
        damaged = collector.state_dict()
        damaged["workers"][-1]["lanes"]["memory"].pop()
        noise.sigma = 0.5
        collector.rollout(5)
        state, expected = collector.state_dict(), steps_of(collector)
        collector.load_state_dict(state)
        with pytest.raises(ValueError, match="a collector's state_dict"):
            collector.load_state_dict(damaged)
        assert collector.totals.steps == 16 and steps_of(collector) == expected


class Learner(rs.Policy):
    def __init__(self, weight=0.0):
        self.weight, self.network = np.full(1, weight), torch.nn.Linear(1, 1)
        self.calls, self.rng = 0, np.random.default_rng(0)
        torch.nn.init.constant_(self.network.bias, weight)

    def act(self, obs, state, context):
        self.calls += 1
        values = self.calls, self.rng.random(), self.weight[0], self.network.bias.item()
        return np.zeros(len(obs), np.int64), None, {"own": np.tile(values, (len(obs), 1))}


def counting_hook():
    seen = collections.Counter()

    def preprocess(fields):
        if "reward" in fields:
            seen.update(fields["action"].tolist())
            return {"reward": fields["reward"] * seen.total()}

    return preprocess


def test_the_workers_policies_and_hooks_keep_their_own_state_and_get_the_learners_weights():
    with rs.Collector(Line, Learner(1.0), workers=2, preprocess=counting_hook()) as collector:
        collector.rollout(5)
        state, expected = through_files(collector.state_dict()), collector.rollout(3)
    with rs.Collector(Line, Learner(2.0), workers=2, preprocess=counting_hook()) as collector:
        collector.load_state_dict(state)
        found = collector.rollout(3)
        collector.update_policy(None)
        with pytest.raises(ValueError, match="policy: expected one like"):
            collector.load_state_dict(state)
    assert state["exact"] and torch.equal(found["reward"], expected["reward"]) and found["reward"][0, 0] == 6
    assert torch.equal(found["own"][..., :2], expected["own"][..., :2]) and (found["own"][..., 2:] == 2).all()


def test_sets_are_exact_whatever_their_history():
    class Visiting(Line):
        def begin(self):
            self.words, self.cells = gym.spaces.Text(5), {(number * 7 % 11, number % 5) for number in range(40)}
            self.left = set(range(100)) - set(range(90))

        def move(self, action):
            self.left.discard(max(self.left))
            return len(self.left)

    check_goes_on(Visiting)
