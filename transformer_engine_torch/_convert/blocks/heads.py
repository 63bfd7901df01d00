"""Deferred views of products, and the rotary embedding that reads through them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..._base.layer_checks import autocast_dtype
from ..._functional.norm import NO_NORM
from ..._functional.rotary import run_rotary
from ..proofs.rotaries import RotaryForm, full_table
from .deferred import Deferred, Normed, are_plain, computed
from .placeholder import Fusion, Placeholder
from .products import Cut, Product

# The calls that exchange the axes of heads and of tokens.
SWAPS = {"transpose": ((1, 2), (2, 1), (-3, -2), (-2, -3)), "permute": ((0, 2, 1, 3),)}


@dataclass(eq=False)
class Rearranged(Deferred):
    """The result of a tensor's method that needs no other tensor, such as `view`."""

    source: Deferred
    method: str
    arguments: tuple[Any, ...]
    swaps: bool = False

    def compute(self) -> Any:
        x = _strided(self.source) if self.swaps else computed(self.source)
        if type(x) is Placeholder:
            return x.derived()
        if self.swaps and x.dim() == 4 and (x.shape[1] == 1 or x.shape[2] == 1):
            x = x.contiguous()  # Only then is the original's result contiguous, which later code may rely on.
        return getattr(x, self.method)(*self.arguments)


def _strided(heads: Any) -> Any:
    """As `computed`, but heads of a merged product stay in its buffer."""
    is_view = type(heads) is Rearranged and heads.value is None and heads.method in ("view", "reshape")
    if not is_view or not isinstance(heads.source, (Product, Cut)) or heads.source.value is not None:
        return computed(heads)
    x = heads.source.compute(may_be_strided=True)
    return x.derived() if type(x) is Placeholder else x.reshape(*heads.arguments)


def _peeled(heads: Any, heads_first: bool) -> tuple[Any, Normed | None]:
    """As [B, S, H, D], and the norm that is yet to be applied to them."""
    normed = None
    while isinstance(heads, Deferred) and heads.value is None:
        if type(heads) is Normed and normed is None:
            normed = heads
        elif heads_first and type(heads) is Rearranged and heads.swaps:
            heads_first = False
        else:
            break
        heads = heads.source
    x = _strided(heads)
    return x.transpose(1, 2) if heads_first and isinstance(x, Tensor) and x.dim() == 4 else x, normed


def _suits_kernel(form: RotaryForm, q: Any, k: Any, cos: Any, sin: Any) -> bool:
    """Whether these are like the operands that the function was proved on."""
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(sin, Tensor)):
        return False
    if not are_plain(q, k, cos, sin) or q.dim() != 4 or k.dim() != 4:
        return False
    (batch, tokens, _, width), keys, table = q.shape, k.shape, cos.shape
    if keys[0] != batch or keys[1] != tokens or keys[3] != width:
        return False
    if table != sin.shape or table[-2] != tokens or cos.requires_grad or sin.requires_grad:
        return False
    if len(table) == 3 and table[0] != 1 and table[0] != batch:
        return False
    rotated = table[-1] * (2 if form.halved else 1)
    if rotated % 2 or not (rotated == width or (form.partial and 0 < rotated < width)):
        return False
    agree = q.dtype == k.dtype and (form.keeps_dtype or q.dtype == cos.dtype == sin.dtype)
    return agree or autocast_dtype(q) is not None


def _mark_spent(queries: Any) -> None:
    """Rotating saves nothing of the product, unless a norm lies between them."""
    while type(queries) is Rearranged:
        queries = queries.source
    if isinstance(queries, (Product, Cut)):
        queries.group.is_spent = True


def rotated(form: RotaryForm, queries: Any, keys: Any, cos: Any, sin: Any) -> tuple[Any, Any] | None:
    """None if the kernel does not take them."""
    (q, q_normed), (k, k_normed) = _peeled(queries, form.heads_first), _peeled(keys, form.heads_first)
    if type(q) is Placeholder and type(k) is Placeholder:
        features = ["head norms"] * bool(q_normed or k_normed) + ["rotary"]
        q.record(Fusion([*q.made_by, *k.made_by], None, features, [q_normed, k_normed]))
        return Placeholder(q.record), Placeholder(q.record)
    if not _suits_kernel(form, q, k, cos, sin):
        return None
    q_norm = (NO_NORM,) if q_normed is None else q_normed.operands(q)
    k_norm = (NO_NORM,) if k_normed is None else k_normed.operands(k)
    if q_norm is None or k_norm is None:
        return None
    if form.halved:
        cos, sin = full_table(form, cos), full_table(form, sin)
    if q_normed is None and k_normed is None:
        _mark_spent(queries)
    q, k = run_rotary(q, k, cos, sin, q_norm[0], k_norm[0], form.interleaved)
    return (q.transpose(1, 2), k.transpose(1, 2)) if form.heads_first else (q, k)
