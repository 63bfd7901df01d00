"""Public classes pickle under the package's own name, and `inspect` finds their source all the same."""

import inspect
import linecache
import pickle
from pathlib import Path

import pytest

import transformer_engine_torch as te

OBJECTS = {name: getattr(te, name) for name in te.__all__} | {"Recipe": te.recipe.Recipe}
CALLABLES = {name: each for name, each in OBJECTS.items() if callable(each)}
FILES = [path.read_text() for path in Path(te.__file__).parent.rglob("*.py")]


@pytest.mark.parametrize("name", CALLABLES)
def test_getsource_gives_the_whole_definition(name):
    linecache.checkcache()
    source = inspect.getsource(CALLABLES[name])
    assert f"{'class' if inspect.isclass(CALLABLES[name]) else 'def'} {name}" in source
    assert any(f"\n\n{source}\n\n" in f"{text}\n\n" for text in FILES)


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
@pytest.mark.parametrize("name", [name for name in te.__all__ if inspect.isclass(OBJECTS[name])])
def test_a_class_pickles_under_the_package(name, protocol):
    stored = pickle.dumps(OBJECTS[name], protocol)
    assert pickle.loads(stored) is OBJECTS[name]
    assert te.__name__.encode() in stored
    assert f"{te.__name__}.".encode() not in stored


def test_the_package_keeps_its_own_lines():
    assert inspect.getsource(te).startswith(Path(te.__file__).read_text())
