"""What stored models name pickles under the package's own name."""

import inspect
import pickle

import pytest

import transformer_engine_torch as te
from transformer_engine_torch._stored import PRIVATE_NAMES

CLASSES = [name for name in te.__all__ if inspect.isclass(getattr(te, name))]


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
@pytest.mark.parametrize("name", CLASSES + [definition.__name__ for definition in PRIVATE_NAMES])
def test_it_pickles_under_the_package(name, protocol):
    stored = pickle.dumps(getattr(te, name), protocol)
    assert pickle.loads(stored) is getattr(te, name)
    assert te.__name__.encode() in stored
    assert f"{te.__name__}.".encode() not in stored
