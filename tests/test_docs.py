"""The manual's code runs, its links lead somewhere, and every public name is documented."""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rollstore
from optional import need

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "examples/README.md"]
EXTRAS = {
    "formats.md": ["h5py", "pyarrow"],
    "migrating.md": ["h5py"],
    "collecting.md": ["imageio"],
    "pictures.md": ["av"],
}


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    for module in EXTRAS.get(page.name, []):
        need(module)
    (tmp_path / "page.py").write_text(code_of(page))
    run = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))
    assert [target for target in targets if not (page.parent / target).exists()] == []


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
