"""Copies a `torch.export` archive without anything that torch would run as Python while it loads it.

Torch unpickles members, loads compiled libraries, evaluates sizes and guards, imports what the structure of the inputs
names, and writes every name into source code. The copy has only what was checked here.
"""

from __future__ import annotations

import ast
import io
import json
import re
import zipfile
from collections.abc import Mapping
from typing import Any

import torch

from rollstore.policies.checkpoints.weights import read_saved, untrusted

_PROGRAMS = ("models/model.json", "serialized_exported_program.json")
_PAYLOAD_LISTS = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
_RAW_MEMBER = re.compile(
    r"archive_format|archive_version|byteorder|version|\.data/(version|serialization_id)"
    r"|data/(weights/weight|constants/tensor)_\d+"
)
_SAMPLE_INPUTS = ("data/sample_inputs/model.pt", "serialized_example_inputs.pt")
_SAVED_TENSORS = (
    "data/weights/model.pt",
    "data/constants/model.pt",
    "serialized_state_dict.pt",
    "serialized_constants.pt",
)

_NAME = re.compile(r"\w*", re.ASCII)
_ATTRIBUTE_PATH = re.compile(r"(?!(.*\.)?__.*\.)[\w.-]*", re.ASCII)  # Such as `layers.0.weight`, never `__class__.x`.
_ATTRIBUTE_KEYS = ("parameter_name", "buffer_name", "tensor_constant_name", "fqn")
_KEY = re.compile(r"[\w./:+ -]*")
_ARGUMENT = re.compile(r"[\w.,>() -]*", re.ASCII)  # Such as an einsum's equation. Torch writes it as a literal.
_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims)\.(?!from_file|save|_print)\w+\.[A-Za-z]\w*"
    r"|torch\.ops\.higher_order\.(cond|while_loop|map_impl|scan|wrap_with_set_grad_enabled|wrap_with_autocast)"
    r"|torch\.sym_(float|int|ite|max|min|not|sum)|math\.(ceil|floor|trunc)"
    r"|_operator\.(add|sub|mul|truediv|floordiv|mod|pow|neg|pos|eq|ne|lt|le|gt|ge|and_|or_|getitem)"
)
_SIZE_WORDS = frozenset(
    "Add And CeilDiv CeilToInt CleanDiv Equality Float FloatTrueDiv FloorDiv FloorToInt GreaterThan IntTrueDiv Integer "  # noqa: SIM905
    "LessThan Max Min Mod Mul Not Or Pow PowByNatural PythonMod Rational StrictGreaterThan StrictLessThan Symbol "
    "ToFloat TruncToInt Unequality ceiling false floor int_oo oo true".split()
)
_CONTAINERS = (None, "builtins.tuple", "builtins.list", "builtins.dict", "collections.OrderedDict")


class _Unsafe(Exception):
    """Its text says what an archive holds that is not on the allow-list."""


def harmless_copy(name: str, content: bytes) -> bytes:
    """Raises a `FormatError` that names `trust=True` if the program needs more than tensors and torch's operators."""
    copy = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(copy, "w") as target:
        is_flat = "serialized_exported_program.json" in source.namelist()  # As torch wrote them until 2.7.
        for member in source.namelist():
            inner = member if is_flat else member.partition("/")[2]
            try:
                checked = _checked_member(f"{name} ({inner})", inner, source.read(member))
            except _Unsafe as error:
                raise untrusted(name, str(error)) from None
            if checked is not None:
                target.writestr(inner if is_flat else f"archive/{inner}", checked)
    return copy.getvalue()


def _checked_member(name: str, member: str, content: bytes) -> bytes | None:
    """What the copy has for this member, if anything."""
    if _RAW_MEMBER.fullmatch(member):
        return content
    if member in _PROGRAMS or member in _PAYLOAD_LISTS:
        return json.dumps(_checked(json.loads(content), "")).encode()
    if member in _SAMPLE_INPUTS:
        return b""  # They serve only to write guards, which are code. Torch checks the inputs' shapes without them.
    if member in _SAVED_TENSORS and content:
        tensors = read_saved(io.BytesIO(content), name)
        saved = io.BytesIO()
        torch.save({_matching(_ATTRIBUTE_PATH, key): _as_weight(tensor) for key, tensor in tensors.items()}, saved)
        return saved.getvalue()
    if member.startswith("data/aotinductor/"):
        raise _Unsafe("a compiled library")
    return None


def _as_weight(tensor: torch.Tensor) -> torch.Tensor:
    """Torch wants a `Parameter` for each parameter, and takes one for a buffer."""
    return torch.nn.Parameter(tensor, requires_grad=False)


def _checked(value: Any, key: str) -> Any:
    """The JSON under `key`, without what only describes the program's source."""
    if key in ("metadata", "treespec_namedtuple_fields"):
        return {}
    if key == "guards_code":
        return []
    if key == "use_pickle" and value:
        raise _Unsafe("a pickled object")
    if key in ("as_operator", "as_custom_obj"):
        raise _Unsafe("an operator or an object as an argument")
    if isinstance(value, Mapping):
        return {_matching(_ATTRIBUTE_PATH, name): _checked(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_checked(item, key) for item in value]
    if isinstance(value, str):
        _check_text(value, key)
    return value


def _check_text(text: str, key: str) -> None:
    if key == "target":
        _matching(_OPERATOR, text)
    elif key in _ATTRIBUTE_KEYS:
        _matching(_ATTRIBUTE_PATH, text)
    elif key in ("torch_version", "as_float", "as_floats"):  # Such as "-Infinity".
        _matching(re.compile(r"[\w.+<=-]*"), text)
    elif key == "path_name":
        _matching(re.compile(r"(weight|tensor)_\d+"), text)
    elif key in ("as_string", "as_strings"):
        _matching(_ARGUMENT, text)
    elif key == "expr_str":
        _check_size(ast.parse(text, mode="eval").body)
    elif key in ("in_spec", "out_spec"):
        _check_structure(json.loads(text)[1])
    else:
        _matching(_NAME, text)


def _matching(pattern: re.Pattern[str], text: Any) -> str:
    if not (isinstance(text, str) and pattern.fullmatch(text)):
        raise _Unsafe(f"{text!r:.80}")
    return text


def _check_size(node: ast.expr) -> None:
    """SymPy evaluates a size, and evaluates again any text in it that is not a symbol's name or a float's digits."""
    match node:
        case ast.Constant(value=int() | float()):
            return
        case ast.Name(id=word) if word in _SIZE_WORDS:
            return
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            _check_size(operand)
        case ast.Call(func=ast.Name(id="Symbol" | "Float"), args=[ast.Constant(value=str(text))], keywords=keywords):
            _matching(re.compile(r"[a-z]{1,3}\d+|-?[\d.]+(e[+-]?\d+)?"), text)
            for keyword in keywords:
                _check_size(keyword.value)
        case ast.Call(func=ast.Name(id=word), args=arguments, keywords=[]) if word in _SIZE_WORDS:
            for argument in arguments:
                _check_size(argument)
        case _:
            raise _Unsafe(f"the expression {ast.unparse(node)!r:.80}")


def _check_structure(node: Mapping[str, Any]) -> None:
    """The nesting of the inputs or the outputs."""
    if node["type"] not in _CONTAINERS:
        raise _Unsafe(f"inputs or outputs in a {node['type']!r:.80}")
    for key in json.loads(node["context"] or "null") or ():
        if not isinstance(key, int):
            _matching(_KEY, key)
    for child in node["children_spec"]:
        _check_structure(child)
