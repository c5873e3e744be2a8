"""No checkpoint runs its code unless it is trusted. A payload here only makes an empty marker file."""

import base64
import io
import json
import pickle
import warnings
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

import rollstore as rs
from helpers.acting import DATA, act, assert_close
from helpers.optional import need
from rollstore.policies import load

OBS = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).touch, (self.path,)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def rewritten(source, target, ending, change):
    """A copy of a zip, with `change` applied to the members whose names end so."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(ending) else old.read(name))
    return target


def each_entry_point(path, tmp_path, **options):
    def update():
        with rs.Collector("Pendulum-v1", None) as collector:
            collector.update_policy(path, **options)
            collector.collect(steps=1)

    yield lambda: load(path, **options)
    yield lambda: rs.evaluate("Pendulum-v1", path, episodes=1, **options)
    yield lambda: rs.collect("Pendulum-v1", path, tmp_path / "one", steps=2, progress=False, **options)
    yield lambda: rs.collect("Pendulum-v1", [(None, 1), (path, 1)], tmp_path / "mix", progress=False, **options)
    yield lambda: rs.Collector("Pendulum-v1", path, **options).close()
    yield update


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickled_module_needs_trust_wherever_a_path_is_a_policy(tmp_path, zipped):
    module, marker = nn.Linear(3, 1), tmp_path / "marker"
    module.note = Marker(marker)
    torch.save(module, tmp_path / "actor.pt", _use_new_zipfile_serialization=zipped)
    for call in each_entry_point(tmp_path / "actor.pt", tmp_path):
        with pytest.raises(rs.FormatError, match="pass trust=True"):
            call()
    with pytest.raises(rs.FormatError, match="pass trust=True"):
        rs.Collector("Pendulum-v1", {"agent": tmp_path / "actor.pt"})
    with pytest.raises(TypeError, match="trust: expected True or False"):
        load(tmp_path / "actor.pt", trust="no")
    assert not marker.exists()
    for call in each_entry_point(tmp_path / "actor.pt", tmp_path, trust=True):
        call()
        marker.unlink()
    assert_close(act(load(tmp_path / "actor.pt", trust=True), OBS)[0], module(torch.tensor(OBS)).detach())


def test_torchs_own_allow_list_does_not_widen_ours(tmp_path):
    torch.save({"model": {}, "note": Marker(tmp_path / "marker")}, tmp_path / "actor.pt")
    with torch.serialization.safe_globals([type(tmp_path).touch]), pytest.raises(rs.FormatError, match="trust=True"):
        load(tmp_path / "actor.pt", model=nn.Identity())
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_an_ordinary_training_checkpoint_needs_no_trust(tmp_path, dtype):
    def network():
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).to(dtype)

    trained, obs = network(), torch.tensor(OBS).to(dtype)
    optimizer = torch.optim.Adam(trained.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5])
    trained(obs).sum().backward()
    optimizer.step()
    others = {"best": np.float32(1), "shape": obs.shape, "dtype": dtype, "version": torch.__version__}
    parts = {"model": trained, "optimizer": optimizer, "schedule": schedule}
    torch.save({name: part.state_dict() for name, part in parts.items()} | others, tmp_path / "last.pt")
    assert_close(act(load(tmp_path / "last.pt", model=network()), OBS)[0], trained.eval()(obs).detach().float())


@pytest.mark.skipif(not hasattr(torch.jit, "load"), reason="this torch has no TorchScript")
def test_torchscript_needs_trust(tmp_path):
    module = nn.Linear(3, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.save(torch.jit.script(module), tmp_path / "actor.pt")
        with pytest.raises(rs.FormatError, match=r"TorchScript.*trust=True"):
            load(tmp_path / "actor.pt")
        assert_close(act(load(tmp_path / "actor.pt", trust=True), OBS)[0], module(torch.tensor(OBS)).detach())


@pytest.mark.parametrize("entry", ["note", "lr_schedule", "policy_class", "policy_kwargs", "action_space", "_last_obs"])
def test_no_entry_of_an_sb3_zip_runs(tmp_path, entry):
    need("stable_baselines3")
    payload = {entry: {":serialized:": base64.b64encode(pickle.dumps(Marker(tmp_path / "marker"))).decode()}}
    source = DATA / "sb3/sac_pendulum/model.zip"
    path = rewritten(source, tmp_path / "model.zip", "data", lambda text: json.dumps(json.loads(text) | payload))
    if entry in ("note", "lr_schedule"):  # Acting does not need them.
        assert_close(act(load(path, vecnormalize=False), OBS)[0], act(load(source, vecnormalize=False), OBS)[0])
    else:
        with pytest.raises(rs.FormatError, match=f"in its {entry}.*trust=True"):
            load(path)
    assert not (tmp_path / "marker").exists()


def test_neither_sb3s_weights_nor_its_statistics_run(tmp_path):
    need("stable_baselines3")
    source, marker = DATA / "sb3/ppo_cartpole/model.zip", Marker(tmp_path / "marker")
    with pytest.raises(rs.FormatError, match="trust=True"):
        load(rewritten(source, tmp_path / "model.zip", "policy.pth", lambda _: saved(marker)))
    (tmp_path / "statistics.pkl").write_bytes(pickle.dumps(marker))
    with pytest.raises(rs.FormatError, match="expected a VecNormalize"):
        load(source, vecnormalize=tmp_path / "statistics.pkl")
    assert not marker.path.exists()


def test_sb3s_and_torchs_classes_need_no_trust_and_the_users_do(tmp_path):
    sb3 = need("stable_baselines3")

    class Doubling(nn.Module):
        def forward(self, x):
            return 2 * x

    flatten, own_optimizer = sb3.common.torch_layers.FlattenExtractor, type("Own", (torch.optim.SGD,), {})
    for activation, trust in [(nn.LeakyReLU, False), (Doubling, True)]:
        options = {"activation_fn": activation, "features_extractor_class": flatten, "optimizer_class": own_optimizer}
        model = sb3.PPO("MlpPolicy", gym.make("Pendulum-v1"), lambda left: left, policy_kwargs=options, device="cpu")
        model.save(tmp_path / "model.zip")
        assert_close(act(load(tmp_path / "model.zip", trust=trust), OBS)[0], model.predict(OBS, deterministic=True)[0])
    with pytest.raises(rs.FormatError, match=r"in its policy_kwargs.*trust=True"):
        load(tmp_path / "model.zip")


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.GELU("tanh"))
        self.scale = torch.arange(4.0)

    def forward(self, obs):
        with torch.no_grad():
            x = self.layers(obs["arm/joints"]) * self.scale
        x = x.reshape(x.shape[0] * 2, -1).reshape(x.shape[0], -1)
        x = torch.cond(x.sum() > 1e9, lambda x: x + 1, lambda x: x - 1, (x,))
        return {"action": torch.einsum("bi,bi->bi", x, x).clamp(max=float("inf"))}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    module, path = Branching().eval(), tmp_path_factory.mktemp("export") / "actor.pt2"
    shapes = ({"arm/joints": {0: torch.export.Dim.AUTO}},)
    torch.export.save(torch.export.export(module, ({"arm/joints": torch.zeros(4, 3)},), dynamic_shapes=shapes), path)
    return path, module({"arm/joints": torch.tensor(OBS)})["action"]


@pytest.mark.parametrize("trust", [False, True])
def test_an_ordinary_program_needs_no_trust(program, trust):
    assert_close(act(load(program[0], trust=trust), {"arm/joints": OBS})[0], program[1])


@pytest.mark.parametrize("place", ["sample inputs", "guards"])
def test_what_a_program_does_not_need_is_left_out(program, tmp_path, place):
    marker = tmp_path / "marker"
    guards = {"guards_code": [f"open({str(marker)!r}, 'w').close() is None"]}
    ending, change = {
        "sample inputs": (".pt", lambda _: saved(Marker(marker))),
        "guards": ("model.json", lambda text: json.dumps(json.loads(text) | guards)),
    }[place]
    policy = load(rewritten(program[0], tmp_path / "actor.pt2", ending, change))
    assert_close(act(policy, {"arm/joints": OBS})[0], program[1])
    assert not marker.exists()


@pytest.mark.parametrize(
    ("ending", "old", "new"),
    [
        ("model.json", '"expr_str": "', '"expr_str": "PAYLOAD or '),
        ("model.json", "Integer(2)", 'Max(\\"PAYLOAD\\")'),
        ("model.json", '"forward_arg_names": ["obs', '"forward_arg_names": ["obs=PAYLOAD'),
        ("model.json", "torch.ops.aten.gelu.default", "torch.save"),
        ("model.json", '"layers.0.weight"', '"__class__.weight"'),
        ("model.json", '"name": "gelu"', '"name": "torch.gelu"'),
        ("model.json", "builtins.dict", "collections.defaultdict"),
        ("weights_config.json", '"use_pickle": false', '"use_pickle": true'),
        ("constants_config.json", "tensor_0", "opaque_obj_0"),
    ],
)
def test_a_program_that_would_run_python_is_refused(program, tmp_path, ending, old, new):
    def change(content):
        assert old in content.decode()
        return content.decode().replace(old, new.replace("PAYLOAD", f"open('{marker.as_posix()}', 'w')"))

    marker = tmp_path / "marker"
    with pytest.raises(rs.FormatError, match="pass trust=True"):
        load(rewritten(program[0], tmp_path / "actor.pt2", ending, change))
    assert not marker.exists()
