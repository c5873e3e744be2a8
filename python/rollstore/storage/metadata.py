"""Cleans metadata of absolute paths and secrets, so that a dataset can be published as it is."""

import functools
import hashlib
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

HIDDEN = "<hidden>"
_ALREADY_HIDDEN = re.compile(r"<hidden(-[0-9a-f]+)?>")

# These match a name in snake case.
_OWNERS = "api|access|account|app|auth|client|encryption|licen[cs]e|private|service|session|signing|ssh|subscription"
_SECRET_NAME = re.compile(
    r"secret(?!ar|ion)|passw(or)?d|passphrase|credential|authori[sz]ation|connection_string|webhook"
    rf"|(^|_)({_OWNERS})_?(key|token)s?(_|$)"
    r"|(^|_)(auth|bearer|cookies?|dsn|jwt|pass|pwd|sig|signature)$"
    r"|token$"
)
_VOCABULARY_NAME = re.compile(r"(^|_)(action|bos|cls|end|eos|image|mask|pad|per|sep|start|stop|unk)_token$")
# ROS topics and USD prims are written as absolute paths are.
_NO_FILE_NAME = re.compile(r"(^|_)(topic|prim)s?(_|$)")
# In what `convert` records of its source, these are by a field's name, which may be "token". Exporters need them.
_FIELD_TABLES = ("columns", "extras", "features", "keys", "last_obs")
_FIELD = re.compile(r"([A-Za-z]+[0-9]{0,2}([_./]+|$)|[0-9]{1,2}([_./]+|$))*")

_URL_LOGIN = re.compile(r"(?<=://)[^\s/?#\"']+(?=@)")
_BEARER = re.compile(r"(?<=\bBearer )[\w.~+/=-]+")
_ASSIGNMENT = re.compile(r"""(?<![\w<-])(?P<name>[\w-]+)(?:["']?=|["']: ?|(?<=[A-Za-z]): )""")
_FLAG = re.compile(r"(?<!\S)(?P<name>--[\w-]+) (?!-)")
_VALUE = re.compile(r"""(?<=")[^"]+|(?<=')[^']+|(?!["'])[^\s,;&)}\]"']+""")

_ROOT = r"(?:file://+|~[\w.-]*/|[A-Za-z]:[\\/]|\\\\|/)(?=[\w.~$-])"
# Only a path that is the whole text, or is in quotes, is known to go on after a space.
_PATH = re.compile(
    rf"""\A{_ROOT}(?:(?![,:;] | [-/])[^\n"'=])*\Z"""
    rf"""|(?<=["']){_ROOT}[^\n"']*(?=["'])"""
    rf"""|(?:\A|(?<=[\s=(\[{{,;"'@])|(?<=:)(?!//)){_ROOT}[^\s"',;:)\]}}]*"""
)
_HOMES = ("home", "users")


def publishable(value: Any, *, hashed: bool = False) -> Any:
    """A copy of `value` with the last part of each absolute path, and `<hidden>` for each secret.

    A secret is what stands under a name such as `api_key` or `password`, in a dict, a text or a URL, and a URL's login.
    Cleaning a second time changes nothing.

    Args:
        hashed: Leave a hash of whatever is taken out, so that results are equal only if the values were.
    """
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        return _clean_text(value, hashed)
    if isinstance(value, Mapping):
        return _clean_mapping(value, hashed)
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU":
        return publishable(value.tolist(), hashed=hashed)
    if isinstance(value, list):
        return _clean_items(value, hashed)
    if isinstance(value, tuple):
        return tuple(_clean_items(value, hashed))
    return value


def _clean_mapping(mapping: Mapping[Any, Any], hashed: bool) -> dict[Any, Any]:
    cleaned = {}
    for key, item in mapping.items():
        shown = publishable(key, hashed=hashed)
        if shown != key and (shown in cleaned or shown in mapping):
            shown = publishable(key, hashed=True)
        cleaned[shown] = _clean_named(key, item, hashed)
    return cleaned


def _clean_items(items: list[Any] | tuple[Any, ...], hashed: bool) -> list[Any]:
    """A list may name its values too: as a command line does, or as pairs such as HTTP headers."""
    cleaned = []
    flag = None
    for item in items:
        is_flag = isinstance(item, str) and item.startswith("--")
        if isinstance(item, list | tuple) and len(item) == 2 and is_secret(*item):
            cleaned.append([item[0], _hide(item[1], hashed)])
        elif flag is not None and not is_flag:
            cleaned.append(_clean_named(flag, item, hashed))
        else:
            cleaned.append(publishable(item, hashed=hashed))
        flag = None
        if is_flag and "=" not in item:
            flag = item
    return cleaned


def _clean_named(name: Any, value: Any, hashed: bool) -> Any:
    if is_secret(name, value):
        return _hide(value, hashed)
    if isinstance(name, str) and _NO_FILE_NAME.search(_snake_case(name)) and not isinstance(value, Mapping):
        return value
    cleaned = publishable(value, hashed=hashed)
    if name == "source" and isinstance(value, Mapping) and "format" in value:
        cleaned.update({table: value[table] for table in _FIELD_TABLES if table in value})
    return cleaned


def is_secret(name: Any, value: Any) -> bool:
    """Whether `value` looks like a secret, under this name."""
    if not isinstance(name, str) or value is None or isinstance(value, bool):
        return False
    name = _snake_case(name)
    if _SECRET_NAME.search(name):
        return not _VOCABULARY_NAME.search(name)
    # `image_key="pixels"` names a field, and `wandb_key="3f9a1c"` does not.
    return name.rpartition("_")[2] == "key" and isinstance(value, str) and not _FIELD.fullmatch(value)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+", "_", name).lower()


def _clean_text(text: str, hashed: bool) -> str:
    for pattern in (_URL_LOGIN, _BEARER):
        text = pattern.sub(lambda found: _hide(found[0], hashed), text)
    for pattern in (_ASSIGNMENT, _FLAG):
        text = _hide_values(text, pattern, hashed)
    return _PATH.sub(lambda found: _last_part(found[0], hashed), text)


def _hide_values(text: str, names: re.Pattern[str], hashed: bool) -> str:
    """Hide the value that follows each of these names, if it is a secret's."""
    for named in reversed(list(names.finditer(text))):
        is_quoted = text.startswith(("'", '"'), named.end())
        value = _VALUE.match(text, named.end() + is_quoted)
        if value is None or value[0] in ("None", "True", "False", "null", "true", "false"):
            continue
        if is_secret(named["name"], value[0]):
            text = text[: value.start()] + _hide(value[0], hashed) + text[value.end() :]
    return text


def _last_part(path: str, hashed: bool) -> str:
    parts = re.split(r"[\\/]+", path.rstrip("\\/"))
    last = parts[-1]
    if len(parts) > 1 and parts[-2].lower() in _HOMES:  # A user's name.
        last = HIDDEN
    if hashed:
        return f"{_hide(path, hashed)}{last}"
    return last


def _hide(value: Any, hashed: bool) -> str:
    if isinstance(value, str) and _ALREADY_HIDDEN.fullmatch(value):
        return value
    if hashed:
        return f"<hidden-{_slow_hash(repr(value))}>"
    return HIDDEN


@functools.lru_cache(maxsize=1024)
def _slow_hash(text: str) -> str:
    """Slow, so that guesses are costly, and of 24 bits, so that very many passwords fit it. It only shows a change."""
    return hashlib.pbkdf2_hmac("sha256", text.encode(), b"rollstore metadata", 20_000, dklen=3).hex()
