"""Logits that are put off until the loss, and whether a head allows that now."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from ..._base.torch_internals import forward_hooks, forward_pre_hooks, is_hooked
from ..._distributed.fsdp import is_fsdp_hook
from ..._functional.loss import LossForm, run_loss
from ..._modules.linear import TORCH_LINEAR, Linear
from ...recipe import DelayedScaling, Recipe
from ..blocks.callees import as_dense, weight_obstacle
from ..class_swap import own_class

_LINEAR = functional.linear  # As it is before anyone patches it.


def _is_only_gathered(head: nn.Module) -> bool:
    """Whether it has hooks, and they are all those of FSDP2."""
    hooks = forward_pre_hooks(head) + forward_hooks(head)
    return bool(hooks) and all(map(is_fsdp_hook, hooks)) and not is_hooked(head, False, False)


def _converted_obstacle(head: Linear, will_be_gathered: bool) -> str:
    dense = as_dense(head, will_be_gathered)
    if isinstance(dense, str):
        return dense
    return "is under DelayedScaling" if isinstance(dense.recipe, DelayedScaling) else ""


def head_obstacle(head: Any, will_be_gathered: bool) -> str:
    """Why the head must be called for its logits, or ""."""
    if isinstance(head, Linear):
        return _converted_obstacle(head, will_be_gathered)
    if own_class(head) is not nn.Linear or "parametrizations" in dict(head.named_children()):
        return "is wrapped, subclassed or parametrized"
    is_stock = type(head).forward is TORCH_LINEAR.forward and TORCH_LINEAR.is_current()
    if not is_stock or functional.linear is not _LINEAR:
        return "is patched"
    if is_hooked(head):
        return "" if _is_only_gathered(head) else "is hooked"
    obstacle = weight_obstacle(head.weight) or weight_obstacle(head.bias)
    return "" if will_be_gathered and obstacle == "is sharded" else obstacle


class _Request(NamedTuple):
    """The input of a head that FSDP2 shards by itself. `F.linear` hands it the gathered weight."""

    x: Tensor
    finish: Callable[..., Tensor]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Tensor:
        request, weight, bias = args
        return request.finish(request.x, weight, bias)


class Logits:
    """`scale * head(x)`, or with a cap `cap * tanh(scale * head(x))`."""

    def __init__(self, head: Any, x: Tensor, scale: float = 1.0, cap: float | None = None) -> None:
        self.head, self.x, self.scale, self.cap = head, x, scale, cap

    def __mul__(self, factor: float) -> "Logits":
        if self.cap is None:
            return Logits(self.head, self.x, self.scale * factor)
        return Logits(self.head, self.x, self.scale, self.cap * factor)

    def __truediv__(self, divisor: float) -> "Logits":
        return self * (1 / divisor)

    def tanh(self) -> "Logits":
        return Logits(self.head, self.x, self.scale, 1.0)

    def cross_entropy(self, target: Tensor, form: LossForm, divisor: Any, recipe: Recipe) -> Tensor:
        """`target` is flat. A head that was converted itself keeps its FP8 logits and its recipe."""
        scale = self.scale if self.cap is None else self.scale * self.cap
        form = form._replace(scale=float(scale), softcap=0.0 if self.cap is None else float(abs(self.cap)))
        head, is_converted = self.head, isinstance(self.head, Linear)
        recipe = head.recipe if is_converted else recipe

        def finish(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            loss = run_loss(x.flatten(0, -2), weight, bias, target, form, recipe, is_converted)
            return loss if divisor is None else loss / divisor

        if is_hooked(head):
            return head(_Request(self.x, finish)).float()
        return finish(self.x, head.weight, head.bias)
