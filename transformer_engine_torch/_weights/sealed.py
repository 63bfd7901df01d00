"""Tensors whose values can be read, but not changed: a write would reach only a dequantized copy."""

from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from .._base.torch_internals import NO_TORCH_FUNCTION, new_wrapper, tree_map_only, written_arguments

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_writes = [0]
_REFUSAL = "is not possible for a weight that is stored in FP8; te.revert(model) gives back plain weights"


def refuse(action: str) -> NoReturn:
    raise RuntimeError(f"{action} {_REFUSAL}")


def write_count() -> int:
    """Counts copies into any sealed tensor. torch bumps no version counter beneath a subclass."""
    return _writes[0]


def new_sealed(cls: Any, like: Tensor, dtype: torch.dtype) -> Any:
    return new_wrapper(cls, like, dtype, f"using its memory directly {_REFUSAL}")


class Sealed(Tensor):
    """An operator gets `read()` in its place, unless the subclass `serve`s that operator itself."""

    __torch_function__ = NO_TORCH_FUNCTION

    handlers: ClassVar[dict[Any, Any]] = {}  # By operator. Each may decline, as `serve` does.

    def read(self) -> Tensor:
        raise NotImplementedError

    def serve(self, op: Any, args: Arguments, kwargs: Keywords) -> Any:
        """For an operator whose first argument it is. NotImplemented leaves it to the general rules."""
        handler = self.handlers.get(op)
        return NotImplemented if handler is None else handler(self, *args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        if op.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            with torch.inference_mode(False):  # A view must be the same kind of tensor as its base.
                return _dispatch(op, args, kwargs or {})
        return _dispatch(op, args, kwargs or {})

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def tolist(self) -> Any:
        return self.read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self.read().numpy(force=force)
        values.flags.writeable = False
        return values

    def _parts(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.__tensor_flatten__()[0]]  # type: ignore[attr-defined]

    def share_memory_(self) -> "Sealed":
        for part in self._parts():
            part.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(part.is_shared() for part in self._parts())

    def data_ptr(self) -> int:
        """Null, as for any tensor without memory. Libraries ask every parameter, to find the tied ones."""
        return 0


class ReadOnlyView(Sealed):
    """A view of a weight's dequantized values."""

    viewed: Tensor

    def __new__(cls, viewed: Tensor) -> "ReadOnlyView":
        view = new_sealed(cls, viewed, viewed.dtype)
        view.viewed = viewed
        return view

    def read(self) -> Tensor:
        return self.viewed

    def data_ptr(self) -> int:
        return self.viewed.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.viewed.untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.viewed.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.viewed.clone()

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["viewed"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], *unused: Any) -> "ReadOnlyView":
        return ReadOnlyView(tensors["viewed"])


class Unevaluated(Sealed):
    """A result that is computed only if something reads it."""

    compute: Callable[[], Tensor]

    def __new__(cls, compute: Callable[[], Tensor], like: Tensor, dtype: torch.dtype) -> "Unevaluated":
        result = new_sealed(cls, like, dtype)
        result.compute = compute
        return result

    def read(self) -> Tensor:
        return self.compute().contiguous()


def _dispatch(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    _writes[0] += op is torch.ops.aten.copy_.default and isinstance(args[0], Sealed)
    result = op.decompose(*args, **kwargs)  # Under inference mode, composite operators arrive whole.
    if result is NotImplemented and args and isinstance(args[0], Sealed):
        result = args[0].serve(op, args[1:], kwargs)
    return _run_on_values(op, args, kwargs) if result is NotImplemented else result


def _run_on_values(op: Any, args: Arguments, kwargs: Keywords) -> Any:
    if op.namespace == "c10d":
        _check_collective(op, args[0])
    if any(isinstance(argument, Sealed) for argument in written_arguments(op, args, kwargs)):
        refuse(f"{op}, which writes in place,")
    args, kwargs = tree_map_only(Sealed, lambda sealed: sealed.read(), (args, kwargs))
    result = op(*args, **kwargs)
    return tree_map_only(Tensor, ReadOnlyView, result) if op.is_view else result


def _check_collective(op: Any, written: Any) -> None:
    """Refuses writes that c10d's schemas do not declare. DDP may broadcast a view, which it copies back."""
    allowed = ReadOnlyView if op is torch.ops.c10d.broadcast_.default else ()
    for tensor in written if isinstance(written, list) else [written]:
        if isinstance(tensor, Sealed) and not isinstance(tensor, allowed):
            refuse(f"{op}, which writes in place,")
