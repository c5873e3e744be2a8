"""Works out the variables of a DI-engine config file, which is Python, without running it.

Such files are assignments of nested dicts, with some arithmetic and formatting. A value that
needs more becomes an ``Unread``, which is an error only if someone asks for that setting. A
statement that needs more might change any setting, and is an error at once.
"""

from __future__ import annotations

import ast
import copy
import operator
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollstore.errors import FormatError

ADVICE = (
    "Config files are read, not run: write the value out, or give compat.ding trust=True or the pair "
    "(main_config, create_config)"
)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod,
    ast.Pow: operator.pow, ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Not: operator.not_,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Is: operator.is_, ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items, ast.NotIn: lambda item, items: item not in items,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (int, float, str, len, min, max, list, tuple)},
    "deepcopy": copy.deepcopy,
    "copy.deepcopy": copy.deepcopy,
}
_DICTS = ("dict", "EasyDict", "easydict.EasyDict")
_LARGEST = 10_000
"""The longest repetition, and the most bits of a power: a slip must not take hours."""


@dataclass(frozen=True, eq=False)
class Unread:
    """A value that only running the file would give."""

    node: ast.expr | ast.stmt

    def __repr__(self) -> str:
        return ast.unparse(self.node)

    def __bool__(self) -> bool:
        raise FormatError(f"line {self.node.lineno} of the config: a setting depends on `{self!r}`. {ADVICE}")


class _NeedsRunning(Exception):
    pass


def read_variables(path: Path) -> dict[str, Any]:
    """The file's top-level variables, as they would be after importing it."""
    try:
        tree = ast.parse(path.read_bytes(), str(path))
    except (SyntaxError, ValueError) as error:
        raise FormatError(f"{path} is not valid Python in UTF-8: {error}") from None
    reader = _Reader(path)
    reader.run(tree.body)
    return reader.variables


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.variables: dict[str, Any] = {"__name__": path.stem}

    def run(self, statements: list[ast.stmt]) -> None:
        for node in statements:
            try:
                self.statement(node)
            except (_NeedsRunning, LookupError, TypeError, ValueError):
                line = ast.unparse(node).partition("\n")[0][:80]
                raise FormatError(f"{self.path}, line {node.lineno}: cannot follow `{line}`. {ADVICE}") from None

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets, value):
                result = self.value(value)
                if isinstance(result, Unread) and isinstance(value, ast.Call) and self.reaches_settings(value):
                    raise _NeedsRunning
                for target in targets:
                    self.assign(target, result)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self.assign(target, self.value(value))
            case ast.AugAssign(target, op, value):
                result = self.value(ast.copy_location(ast.BinOp(target, op, value), node))
                self.assign(target, result)
            case ast.If(test, body, orelse):
                self.run(body if self.known(test) else orelse)
            case ast.Expr(ast.Call(ast.Attribute(owner, "update"), args, keywords)):
                self.dict_at(owner).update(self.make_dict(args, keywords))
            case ast.Expr(ast.Call(ast.Name("print")) | ast.Constant()) | ast.Assert() | ast.Pass():
                pass
            case ast.Expr(ast.Call() as call) if not self.reaches_settings(call):
                pass
            case ast.Import(names) | ast.ImportFrom(_, names):
                self.variables.update({name.asname or name.name: Unread(node) for name in names})
            case ast.FunctionDef() | ast.ClassDef():
                self.variables[node.name] = Unread(node)
            case _:
                raise _NeedsRunning

    def reaches_settings(self, node: ast.AST) -> bool:
        """Whether the code names a container of this file, or a function of it that might."""
        for part in ast.walk(node):
            value = self.variables.get(part.id) if isinstance(part, ast.Name) else None
            if isinstance(value, dict | list) or (
                isinstance(value, Unread) and isinstance(value.node, ast.FunctionDef)
            ):
                return True
        return False

    def assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.variables[name] = value
            case ast.Attribute(owner, key):
                self.dict_at(owner)[key] = value
            case ast.Subscript(owner, index):
                if not self.is_foreign(owner):  # Such as os.environ.
                    self.known(owner)[self.known(index)] = value
            case ast.Tuple(targets) | ast.List(targets):
                values = [value] * len(targets) if isinstance(value, Unread) else value
                for part, item in zip(targets, values, strict=True):
                    self.assign(part, item)
            case _:
                raise _NeedsRunning

    def is_foreign(self, node: ast.expr) -> bool:
        return isinstance(self.value(node), Unread) and not self.reaches_settings(node)

    def dict_at(self, node: ast.expr) -> dict[Any, Any]:
        value = {} if self.is_foreign(node) else self.known(node)
        if not isinstance(value, dict):
            raise _NeedsRunning
        return value

    def known(self, node: ast.expr) -> Any:
        value = self.value(node)
        if isinstance(value, Unread):
            raise _NeedsRunning
        return value

    def value(self, node: ast.expr) -> Any:
        try:
            return self.evaluate(node)
        except (_NeedsRunning, ArithmeticError, LookupError, TypeError, ValueError):
            return Unread(node)

    def evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.variables[name]
            case ast.List(items) | ast.Tuple(items):
                if any(isinstance(item, ast.Starred) for item in items):
                    raise _NeedsRunning
                return (list if isinstance(node, ast.List) else tuple)(map(self.value, items))
            case ast.Dict(keys, values):
                result: dict[Any, Any] = {}
                for key, item in zip(keys, values, strict=True):
                    result.update({self.known(key): self.value(item)} if key else self.known(item))
                return result
            case ast.Attribute(owner, attribute):
                return self.known(owner)[attribute]
            case ast.Subscript(owner, index):
                return self.known(owner)[self.known(index)]
            case ast.UnaryOp(op, operand):
                return _OPERATORS[type(op)](self.known(operand))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _operate(type(op), self.known(left), self.known(right))
            case ast.IfExp(test, body, orelse):
                return self.value(body if self.known(test) else orelse)
            case ast.JoinedStr(parts):
                return "".join(self.known(part) for part in parts)
            case ast.FormattedValue(part, -1, None):
                return str(self.known(part))
            case ast.Call(function, args, keywords) if ast.unparse(function) in _DICTS:
                made = self.make_dict(args, keywords)
                # EasyDict rebuilds nested dicts, so later changes to the original do not reach it.
                return made if ast.unparse(function) == "dict" else copy.deepcopy(made)
            case ast.Call(ast.Attribute(ast.Constant(str(text)), "format"), args, []):
                pieces = text.split("{}")
                fills = [*(str(self.known(arg)) for arg in args), ""]
                return "".join(a + b for a, b in zip(pieces, fills, strict=True))
            case ast.Call(function, args, []):
                return _FUNCTIONS[ast.unparse(function)](*map(self.known, args))
        raise _NeedsRunning

    def make_dict(self, args: list[ast.expr], keywords: list[ast.keyword]) -> dict[Any, Any]:
        result = dict(*map(self.known, args))
        for item in keywords:
            result.update({item.arg: self.value(item.value)} if item.arg else self.known(item.value))
        return result


def _operate(op: type, left: Any, right: Any) -> Any:
    whole = [abs(value) for value in (left, right) if isinstance(value, int)]
    repeats = op is ast.Mult and any(isinstance(v, str | list | tuple) for v in (left, right))
    if repeats and whole and whole[0] > _LARGEST:
        raise _NeedsRunning
    if op is ast.Pow and len(whole) == 2 and whole[0].bit_length() * whole[1] > _LARGEST:
        raise _NeedsRunning
    return _OPERATORS[op](left, right)
