"""The manual's code runs, its links lead somewhere, and every public name is documented."""

import ast
import importlib
import inspect
import pkgutil
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import rollstore
from helpers.optional import need

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / name for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "examples/README.md")]
PAGES += sorted(ROOT.glob("docs/**/*.md"))
EXTRAS = {
    "docs/formats.md": ["h5py", "pyarrow"],
    "docs/tutorial.md": ["matplotlib"],
    "docs/guides/atari.md": ["ale_py"],
    "docs/guides/editing-and-sharing.md": ["h5py", "pyarrow"],
    "docs/guides/imitation.md": ["av"],
    "docs/guides/migrating.md": ["h5py"],
    "docs/guides/multi-agent.md": ["mpe2"],
}
# The pages whose `rollstore` commands need only what their Python code has made.
WITH_COMMANDS = ["docs/tutorial.md", "docs/guides/editing-and-sharing.md"]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```$", page.read_text("utf-8"), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=name_of)
def test_the_code_runs(page, tmp_path):
    for module in EXTRAS.get(name_of(page), []):
        need(module)
    (tmp_path / "page.py").write_text(code_of(page), "utf-8")
    commands = ["page.py"]
    if name_of(page) in WITH_COMMANDS:
        commands += [
            f"-m {line}" for line in re.findall(r"^rollstore [a-z]+ data/.*", page.read_text("utf-8"), re.MULTILINE)
        ]
    for command in commands:
        run = subprocess.run([sys.executable, *shlex.split(command)], cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https?:)([^)#]+)[^)]*\)", re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []


def strings_of(file):
    """The text of a source file's string literals, without docstrings and comments."""
    text = file.read_text("utf-8")
    if file.suffix == ".rs":
        return re.sub(r"\\\n\s*|//.*", "", text)
    nodes = list(ast.walk(ast.parse(text)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)


def test_troubleshooting_quotes_real_messages():
    sources = [strings_of(file) for file in [*ROOT.glob("python/**/*.py"), *ROOT.glob("rust/*/src/**/*.rs")]]
    messages = re.findall(r"^### `?(.*?)`?$", (ROOT / "docs/troubleshooting.md").read_text("utf-8"), re.MULTILINE)
    assert len(messages) > 20

    def is_real(message):
        return any(all(part.strip() in source for part in message.split("…")) for source in sources)

    assert [message for message in messages if not is_real(message)] == []


def public_things():
    packages = [found.name for found in pkgutil.walk_packages(rollstore.__path__, "rollstore.") if found.ispkg]
    for module in [rollstore, *map(importlib.import_module, packages)]:
        for name in getattr(module, "__all__", ()):
            thing = getattr(module, name)
            yield f"{module.__name__}.{name}", thing
            for member, value in inspect.getmembers(thing) if inspect.isclass(thing) else ():
                home = getattr(getattr(value, "fget", value), "__module__", None) or ""
                if not member.startswith("_") and home.startswith("rollstore"):
                    yield f"{module.__name__}.{name}.{member}", value


def test_every_public_name_has_a_docstring():
    things = dict(public_things())
    assert "rollstore.Sampler.sample" in things
    assert [name for name, thing in things.items() if not inspect.getdoc(thing)] == []
