"""Every keyword has a flag, errors name the flags, and stored text stays text."""

import inspect
import re
import warnings
from pathlib import Path

import click
import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.optional import need
from helpers.shell import error_of, invoke, run, run_json, write
from helpers.systems import unix_only
from rollstore import cli
from rollstore.collection.options import RolloutOptions

HOSTILE = "x\x1b]0;title\x07\x1b[2J\x9b2J\x08\u202e\r\nforged"
# These take objects, which only Python can give.
OBJECTS = {"map", "metadata", "observation_space", "action_space"}


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


@pytest.mark.parametrize("name", ["collect", "evaluate", "convert", "export", "filter", "merge"])
def test_every_keyword_has_a_flag(name):
    wanted = keywords(getattr(rs, name, rs.save))
    if name in ("collect", "evaluate"):
        wanted |= RolloutOptions.__annotations__.keys() | keywords(rs.policies.load)
    command = cli.main.get_command(click.Context(cli.main), name)
    flags = {flag for parameter in command.params for flag in parameter.opts}
    assert {f"--{keyword.replace('_', '-')}" for keyword in wanted - OBJECTS} <= flags


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("pass autoreset='same_step' or autoreset=\"disabled\"", "pass --autoreset same_step or --autoreset disabled"),
        ("pass trust=True.", "pass --trust."),
        ("pass clip_actions=False, or seed_episodes=False", "pass --no-clip-actions, or --no-seed-episodes"),
        ("pass frame_stack=4 (or frame_stack=)", "pass --frame-stack 4 (or --frame-stack)"),
        ("pass step_timeout=None or info=True", "pass --step-timeout 0 or --whole-info"),
        ("pass info=['a b', 'c']", "pass --info 'a b' --info c"),
        ("do not fit model=. Pass action_mask=False", "do not fit --model. Pass no --action-mask"),
        ("use rs.policies.load(path, vecnormalize=False)", "use --vecnormalize none"),
        ("in reset(seed=3), or with other=True", "in reset(seed=3), or with other=True"),
    ],
)
def test_an_error_spells_keywords_as_flags(monkeypatch, message, expected):
    def refuse(*arguments, **options):
        raise OSError(message)

    monkeypatch.setattr(rs, "evaluate", refuse)
    assert error_of("evaluate", "CartPole-v1") == f"error: {expected}"


def test_the_version():
    assert run("--version").stdout == f"rollstore {rs.__version__}\n"


def check_plain(result, *, forged_lines=0):
    assert "\\x1b]0;title" in result.output
    assert all(line.isprintable() for line in result.output.split("\n"))
    assert len(re.findall("^forged", result.output, re.MULTILINE)) == forged_lines


@pytest.fixture
def hostile(tmp_path):
    metadata = dict.fromkeys((HOSTILE, "env", "note"), HOSTILE)
    metadata |= {"policies": [{"name": HOSTILE}], "versions": {HOSTILE: HOSTILE}, "collect": {HOSTILE: HOSTILE}}
    metadata["source"] = {"format": HOSTILE, "path": HOSTILE, "notes": [HOSTILE]}
    space = spaces.Dict({HOSTILE: spaces.Box(0, 255, (16, 16, 3), np.uint8)})
    return write(tmp_path / "data", [(1, 2, 0, "terminated")], space=space, metadata=metadata, info=[HOSTILE])


def test_stored_text_stays_text(hostile, tmp_path):
    check_plain(run("info", hostile))
    check_plain(run("merge", hostile, tmp_path / "copy"))
    check_plain(invoke("filter", hostile, tmp_path / "none", "--policy", "other"))
    check_plain(invoke("--traceback", "filter", hostile, tmp_path / "none", "--policy", "other"), forged_lines=1)
    assert run_json("info", hostile)["env"] == HOSTILE


def test_a_warning_stays_text(monkeypatch):
    monkeypatch.setattr(rs, "evaluate", lambda *arguments, **options: warnings.warn(HOSTILE, stacklevel=1))
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        check_plain(run("evaluate", "CartPole-v1"))


@unix_only
def test_a_folders_name_stays_text(hostile):
    check_plain(run("verify", hostile.rename(hostile.with_name(HOSTILE))))


def test_a_plot_of_such_text_is_valid_svg(hostile, tmp_path):
    need("matplotlib")
    assert run("plot", hostile, tmp_path / "plot.svg").stderr == ""
    assert "\x1b" not in (tmp_path / "plot.svg").read_text("utf-8")


@unix_only
@pytest.mark.parametrize(("name", "package"), [("x.mp4", "av"), ("x.png", "matplotlib")])
def test_a_path_with_a_colon_is_a_file_and_a_url_is_refused(hostile, tmp_path, monkeypatch, name, package):
    need(package)
    monkeypatch.chdir(tmp_path)
    run("plot", hostile, f"run-10:30/{name}", "--dpi=20")
    assert [file.name for file in Path("run-10:30").iterdir()] == [name]
    assert "expected a local path" in error_of("plot", hostile, f"s3://bucket/{name}")
