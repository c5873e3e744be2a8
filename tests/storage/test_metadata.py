"""What is stored as metadata can be published."""

from pathlib import Path

import pytest

from rollstore.storage.metadata import publishable

CLEANED = [
    ("/home/someone/arm.xml", "arm.xml"),
    (Path("/data/someone/My Robots/arm.xml"), "arm.xml"),
    ("/home/someone/", "<hidden>"),
    ("~/models/arm.xml", "arm.xml"),
    ("C:\\Users\\Some One\\arm.xml", "arm.xml"),
    ("\\\\server\\someone\\arm.xml", "arm.xml"),
    ("file:///home/someone/arm.xml", "arm.xml"),
    ("left: /runs/someone/a.pt, right: /runs/someone/b.pt", "left: a.pt, right: b.pt"),
    ('<mesh file="/home/some one/a.stl"/></asset>', '<mesh file="a.stl"/></asset>'),
    ("/home/someone/envs.py:make", "envs.py:make"),
    ("https://someone:hunter2@host/a/b?id=1&token=abc", "https://<hidden>@host/a/b?id=1&token=<hidden>"),
    ("Client(api_key='sk 1', retries=3, password=None)", "Client(api_key='<hidden>', retries=3, password=None)"),
    ('{"kwargs": {"apiKey": "sk-1"}}', '{"kwargs": {"apiKey": "<hidden>"}}'),
    ("sim --password hunter2 --fast", "sim --password <hidden> --fast"),
    (["--token", "abc", "--out=/home/someone/x"], ["--token", "<hidden>", "--out=x"]),
    ([("Authorization", "abc")], [["Authorization", "<hidden>"]]),
    ({"a": [{"HF_TOKEN": "abc", "password": 1234}]}, {"a": [{"HF_TOKEN": "<hidden>", "password": "<hidden>"}]}),
    ({"credentials": {"user": "someone"}, "wandb_key": "3f9a1c"}, {"credentials": "<hidden>", "wandb_key": "<hidden>"}),
]
KEPT = [
    "ALE/Pong-v5",
    "gymnasium.envs.classic_control.cartpole:CartPoleEnv",
    "runs/7/model.zip",
    "https://host/a/b?id=1",
    "m/s, and 1 / 30 s",
    {"max_tokens": 5, "tokenizer": "gpt2", "eos_token": "</s>", "image_key": "obs/camera_0", "author": "me"},
    {"use_auth": True, "token": None, "keys": ["a", "b"], "key": 3},
    {"camera_topic": "/camera/rgb", "prim_path": "/World/Robot"},
    {"source": {"format": "lerobot", "columns": {"token": ["int64", [1]]}}},
]


@pytest.mark.parametrize(("given", "expected"), CLEANED)
def test_paths_and_secrets_are_taken_out_once(given, expected):
    assert publishable(given) == expected
    assert publishable(expected) == expected
    hashed = publishable(given, hashed=True)
    assert "someone" not in str(hashed)
    assert publishable(hashed) == publishable(hashed, hashed=True) == hashed


@pytest.mark.parametrize("given", KEPT)
def test_all_else_is_kept(given):
    assert publishable(given) == given


def test_hashes_tell_hidden_values_apart():
    values = [{"api_key": "a"}, {"api_key": "b"}, "/one/arm.xml", "/two/arm.xml"]
    assert len({str(publishable(value, hashed=True)) for value in values}) == 4


def test_keys_with_one_last_part_stay_apart():
    assert sorted(publishable({"/one/a": 1, "/two/a": 2}).values()) == [1, 2]
