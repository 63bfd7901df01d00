"""`nn.MultiheadAttention`, which computes with the weights of its projections and calls no layer."""

from typing import Any

import torch
from torch import Tensor, nn

from .._base.patches import Replaced, as_it_is
from .._functional.recipes import DENSE_DEFAULT
from .._fuse import tracing
from .._fuse.records import begin_call
from .._modules.attention import attention_forward
from .class_swap import Subclass, original_class, own_class, plain_forward
from .conventions import is_defined_as
from .rule import DerivingRule

_HOME = nn.MultiheadAttention.__module__


def _is_stock(cls: type) -> bool:
    return is_defined_as(plain_forward(cls), _HOME, "forward")


class AttentionRule(DerivingRule):
    kind = "attention"
    default_recipe = DENSE_DEFAULT
    weight_names = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight", "out_proj.weight")
    listed_as = "out_proj"
    takes_codes = False  # It cuts its weight into parts.

    def matches(self, module: nn.Module) -> bool:
        """In a subclass with its own `forward`, `out_proj` is a layer like any other."""
        if not isinstance(module, nn.MultiheadAttention) or not hasattr(module, "out_proj"):
            return False
        return self.is_applied(module) or original_class(module).forward is nn.MultiheadAttention.forward

    def skip_reason(self, module: Any) -> str:
        return super().skip_reason(module) or self.fp8_skip_reason(module)

    def fp8_skip_reason(self, layer: Any) -> str:
        is_stock = layer._te_replaces.is_current() if self.is_applied(layer) else _is_stock(own_class(layer))
        return "" if is_stock else "MultiheadAttention.forward is patched"

    def sides(self, layer: Any) -> tuple[int, int]:
        return layer.embed_dim, layer.embed_dim

    def subclass(self, original: Any) -> Subclass:
        replaced = as_it_is(original) if _is_stock(original) else Replaced(original)

        def forward(
            self: Any,
            query: Tensor,
            key: Tensor,
            value: Tensor,
            key_padding_mask: Tensor | None = None,
            need_weights: bool = True,
            attn_mask: Tensor | None = None,
            average_attn_weights: bool = True,
            is_causal: bool = False,
        ) -> Any:
            if torch.compiler.is_dynamo_compiling():
                tracing.leave_graph("nn.MultiheadAttention runs by itself")
            else:
                begin_call(self)
            run = attention_forward if replaced.is_current() else original.forward
            return run(
                self,
                query,
                key,
                value,
                key_padding_mask=key_padding_mask,
                need_weights=need_weights,
                attn_mask=attn_mask,
                average_attn_weights=average_attn_weights,
                is_causal=is_causal,
            )

        return (original,), {"forward": forward, "_te_replaces": replaced}
