"""The reference has an entry for every public name, and its docstrings explain every argument."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import rollstore as rs
from helpers.optional import need
from rollstore.collection.options import RolloutOptions
from rollstore.formats import registry

REFERENCE = Path(__file__).parent.parent / "docs/reference"
ENTRIES = [
    name for page in sorted(REFERENCE.glob("*.md")) for name in re.findall(r"^::: (\S+)$", page.read_text(), re.M)
]
MODULES = ["rollstore", "rollstore.policies", "rollstore.collection"]
MODULES += [f"rollstore.compat.{name}" for name in rs.compat.__all__]
NOT_MADE_BY_USERS = {"rollstore.Stats"}


def resolve(name):
    if ".sb3." in name:
        need("stable_baselines3")
    module, _, attribute = name.rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def explained(docstring, sections="Args"):
    """The names that have an entry in one of these sections."""
    bodies = re.findall(rf"^(?:{sections}):\n((?:    .*\n)+)", f"{docstring}\n", re.M)
    return set(re.findall(r"^    \**(\w+)(?: \(.*?\))?: \S", "".join(bodies), re.M))


def parameters(function):
    return set(inspect.signature(function).parameters) - {"self", "cls"}


def is_own(thing):
    return (getattr(thing, "__module__", None) or "").startswith("rollstore")


def test_every_public_name_has_one_entry():
    public = {"rollstore.compat.sb3.ReplayBuffer"}
    for module in map(importlib.import_module, MODULES):
        # A name that the top level exports too is documented there.
        own = set(module.__all__) - set(rs.__all__ if module in (rs.policies, rs.collection) else ())
        public |= {f"{module.__name__}.{name}" for name in own - {"__version__", "policies"}}
    assert public - set(ENTRIES) == set()
    assert len(ENTRIES) == len(set(ENTRIES))


@pytest.mark.parametrize("name", ENTRIES)
def test_every_argument_is_explained(name):
    thing = resolve(name)
    if not inspect.isclass(thing):
        assert explained(inspect.getdoc(thing)) == parameters(thing)
        return
    if is_own(thing.__init__) and name not in NOT_MADE_BY_USERS:
        docstrings = [inspect.getdoc(base) for base in thing.__mro__ if is_own(base)]
        assert parameters(thing.__init__) <= explained("\n\n".join(filter(None, docstrings)), "Args|Attributes")
    for member, method in inspect.getmembers(thing, inspect.isroutine):
        if is_own(method) and not member.startswith("_"):
            assert explained(inspect.getdoc(method)) == parameters(method), member


@pytest.mark.parametrize("name", ["add", "cut"])
def test_the_stub_explains_the_native_methods(name):
    stub = ast.parse((Path(rs.__file__).parent / "_core.pyi").read_text())
    target = next(node for node in stub.body if getattr(node, "name", None) == "Target")
    method = next(node for node in target.body if getattr(node, "name", None) == name)
    assert explained(ast.get_docstring(method)) == parameters(getattr(rs.ReplayBuffer, name))


def test_every_rollout_option_is_explained():
    assert explained(inspect.getdoc(rs.Collector), "Keyword Args") == set(RolloutOptions.__annotations__)


def test_every_export_option_is_explained():
    table = (REFERENCE / "formats.md").read_text().partition("## Export options")[2].partition("\n## ")[0]
    listed = {
        (option, format)
        for options, formats in re.findall(r"^\| (`.*?) \| (.*?) \|", table, re.M)
        for option in re.findall(r"`(.*?)`", options)
        for format in re.findall(r"`(.*?)`", formats)
    }
    writers = {name: registry.FORMATS[name].write for name in registry.WRITABLE}
    assert listed == {(option, name) for name in writers for option in parameters(writers[name]) - {"outgoing", "path"}}
