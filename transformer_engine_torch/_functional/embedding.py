"""The gradient of an embedding whose weight the head shares.

torch would zero a whole matrix for the embedding, and add it to the head's. Here the head's gradient passes
through the embedding's node instead, which adds only the batch's rows to it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._base.torch_internals import is_traced, is_transformed, saves_privately
from .._ops.loss import add_embedding_gradient
from .._plan.accumulation import PASSES_WEIGHT, grads_to_add_to, is_worthwhile, placeholder_for

_ROWS_PER_TOKEN = 4  # With fewer, adding the whole matrix is as fast.
_NO_PADDING = -1


class _TiedEmbedding(torch.autograd.Function):
    """Also returns an alias of the weight. Backward writes to its gradient, so only our loss may use it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding: int) -> tuple[Tensor, Tensor]:
        ctx.ids = ids.clone()  # A saved tensor would not outlast a pass through the head alone.
        ctx.set_materialize_grads(False)
        ctx.rows, ctx.padding = len(weight), padding
        setattr(ctx, PASSES_WEIGHT, True)
        return torch.embedding(weight, ids), weight.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dw: Tensor | None) -> tuple[Tensor | None, None, None]:
        if dy is None:
            return dw, None, None
        dw = None if dw is None or dw.is_sparse else dw  # The loss has added to `.grad`.
        may_write = not (torch.is_grad_enabled() or is_traced())
        total = grads_to_add_to(ctx, [(0, 0)]).get(0) if may_write and dw is None else dw
        if total is None or not may_write:
            own = torch.ops.aten.embedding_dense_backward(dy, ctx.ids, ctx.rows, ctx.padding, False)
            return own if dw is None else own + dw, None, None
        add_embedding_gradient(total, dy, ctx.ids, ctx.padding)
        return placeholder_for(total) if dw is None else dw, None, None


class TiedWeight:
    """A head's weight, during one call of its model."""

    def __init__(self, head: Any) -> None:
        self._head = head  # FSDP2 may yet gather its weight.
        self._embedded: Tensor | None = None
        self._alias: Any = None

    def _takes(self, ids: Any, weight: Any) -> bool:
        if weight is not self._head.weight or type(ids) is not Tensor or ids.is_nested:
            return False
        # A checkpoint would run torch's embedding again, which saves a tensor more.
        is_eager = saves_privately() and not is_transformed()
        is_trained = weight.requires_grad and torch.is_grad_enabled()
        has_few_tokens = 0 < _ROWS_PER_TOKEN * ids.numel() <= len(weight)
        return is_eager and is_trained and has_few_tokens and is_worthwhile(weight)

    def embed(self, ids: Any, weight: Any, padding_idx: int | None = None, **options: Any) -> Tensor:
        """In place of `F.embedding`, as that calls a function mode."""
        is_plain = options["max_norm"] is None and not (options["scale_grad_by_freq"] or options["sparse"])
        if not (is_plain and self._takes(ids, weight) and -len(weight) <= (padding_idx or 0) < len(weight)):
            return functional.embedding(ids, weight, padding_idx, **options)
        padding = _NO_PADDING if padding_idx is None else padding_idx % len(weight)
        embeddings, self._alias = _TiedEmbedding.apply(weight, ids, padding)
        self._embedded = weight
        return embeddings

    def for_loss(self, weight: Tensor) -> Tensor:
        """What the loss takes for the head's weight. A hook may have replaced that, or its data."""
        return self._alias if weight is self._embedded and self._alias.is_set_to(weight) else weight
