"""The parents of converted layers: a gated MLP runs as `gated_mlp`, and other siblings share their input."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._layers.linear import Linear
from .class_swap import Subclass, can_derive, follows_class, original_class
from .gated_mlps import gated_form, mlp_form, mlp_obstacle, run_fused
from .huggingface.conventions import direct_layers
from .rule import FusionRule, fusion_note


class ParentRule(FusionRule):
    kind = "parent"

    def affected(self, parent: nn.Module, chosen: set[int]) -> Iterable[nn.Module]:
        """Only the parents of this call's layers change, so that calls with different filters add up."""
        return [parent] if any(id(layer) in chosen for layer in direct_layers(parent)) else []

    def obstacle(self, module: Any) -> str:
        if not follows_class(module):
            return "the parent's forward was replaced"
        return "" if can_derive(original_class(module)) else "the parent's class cannot be subclassed safely"

    def gains(self, module: nn.Module) -> bool:
        if isinstance(module, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
            return False
        widths = Counter(layer.in_features for layer in direct_layers(module) if isinstance(layer, Linear))
        return mlp_form(module) is not None or any(count > 1 for count in widths.values())

    def notes(self, module: Any, gathered: bool) -> dict[int, str]:
        if isinstance(module, nn.TransformerEncoderLayer):
            note = "not in FP8 on TransformerEncoderLayer's inference fast path"
            return {id(child): note for child in module.children()}
        if not (form := mlp_form(module)):
            return {}
        why = self.obstacle(module) or mlp_obstacle(module, form, gathered)
        if not why and not self.is_applied(module):
            why = "the MLP was not converted with fuse=True"
        children = [child for name in form[:3] if isinstance(child := getattr(module, name), nn.Module)]
        return {id(layer): fusion_note("gated_mlp", why) for child in children for layer in child.modules()}

    def subclass(self, original: Any) -> Subclass:
        proven = original.forward
        form = gated_form(proven)
        keyword = None if form is None else proven.__code__.co_varnames[1]

        @functools.wraps(proven, updated=())
        def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if form is not None and original.forward is proven and len(args) + len(kwargs) == 1:
                x = args[0] if args else kwargs.get(keyword or "")
                if isinstance(x, Tensor) and not mlp_obstacle(self, form):
                    return run_fused(self, form, x)
            return original.forward(self, *args, **kwargs)

        # torch.compile counts recompilations per code object, so each class gets its own.
        function: Any = forward
        function.__code__ = function.__code__.replace(co_name=f"{original.__name__}_forward")
        return (original,), {"forward": forward}
