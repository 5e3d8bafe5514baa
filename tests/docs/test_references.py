"""The generated references are current and complete, and the examples in the docstrings work."""

import importlib
import pkgutil
import runpy
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

import tensorkeep
import tensorkeep.integrations

ROOT = Path(__file__).parent.parent.parent
api = SimpleNamespace(**runpy.run_path(str(ROOT / "tools/api_reference.py")))
PACKAGE = api.package()
NAMES = [name for names, _ in api.GROUPS.values() for name in names.split()]
METHODS = [f"{name}.{method.name}" for name in NAMES for method in api.members(PACKAGE[name], "function")]
EXAMPLES = {name: code for name in NAMES + METHODS if (code := api.example(PACKAGE[name]))}
FIRST_EXAMPLE = textwrap.dedent(api.example(PACKAGE))


@pytest.mark.parametrize("name", ["api", "cli"])
def test_the_page_is_current(name, capsys):
    runpy.run_path(str(ROOT / f"tools/{name}_reference.py"), run_name="__main__")
    assert capsys.readouterr().out == (ROOT / f"docs/reference/{name}.md").read_text(), "run `make docs`"


def test_every_public_name_is_on_the_page():
    packages = [one.name for one in pkgutil.iter_modules(tensorkeep.integrations.__path__) if one.ispkg]
    integrations = [f"integrations.{one}.{name}" for one in packages for name in PACKAGE["integrations"][one].exports]
    assert sorted(NAMES) == sorted([*tensorkeep.__all__, *integrations])


@pytest.mark.parametrize("name", [name for name in EXAMPLES if not name.startswith("integrations.")])
def test_the_example_works(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A hook cannot be taken back, and must not reach other tests.
    monkeypatch.setattr(importlib.import_module("tensorkeep.tracking.run"), "_added_hooks", [])
    exec(f"{FIRST_EXAMPLE}\n{EXAMPLES[name]}", {"__name__": "example"})


@pytest.mark.ecosystem
@pytest.mark.parametrize("name", [name for name in EXAMPLES if name.startswith("integrations.")])
def test_the_example_of_an_integration_works(name, python):
    python(FIRST_EXAMPLE, EXAMPLES[name])
