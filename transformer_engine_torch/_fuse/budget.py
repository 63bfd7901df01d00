"""Bounding the time that capturing takes. Work is counted and not timed, so that every run fuses alike."""

import weakref

from torch import nn

from .._base.torch_internals import outermost_module

_CAPTURES = 24  # For one function, from one module's first call to the next module's.
_CALLS = 8000  # Operations traced for one model. A Llama block has about 90.

_traced_calls: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


class Budget:
    """The captures left to one function. Its model has a budget of traced operations too."""

    def __init__(self) -> None:
        self.captures, self.made_graph = _CAPTURES, False

    def take(self, module: nn.Module, is_first_call: bool, has_graph: bool) -> str:
        """Takes one capture, or says why none is left."""
        if self.made_graph and not has_graph:  # After `torch.compiler.reset()`.
            self.made_graph = False
            _traced_calls.clear()
        self.captures = (_CAPTURES if is_first_call or not has_graph else self.captures) - 1
        if self.captures < 0:
            return f"its calls differ in more than {_CAPTURES} ways"
        is_exhausted = _traced_calls.get(outermost_module(module), 0) >= _CALLS
        return f"the model's captures have traced {_CALLS} operations already" if is_exhausted else ""


def charge(module: nn.Module, calls: int) -> None:
    model = outermost_module(module)
    _traced_calls[model] = _traced_calls.get(model, 0) + calls
