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

Shape = tuple[int, ...]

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


def _viewed_product(heads: Any) -> Any:
    """The product, still in its buffer, if `heads` is only a view of one. Else None."""
    is_view = type(heads) is Rearranged and heads.value is None and heads.method in ("view", "reshape")
    if is_view and isinstance(heads.source, (Product, Cut)) and heads.source.value is None:
        return heads.source.compute(may_be_strided=True)
    return None


def _strided(heads: Any) -> Any:
    """As `computed`, but heads of a merged product stay in its buffer."""
    x = _viewed_product(heads)
    if x is None:
        return computed(heads)
    return x.derived() if type(x) is Placeholder else x.reshape(*heads.arguments)


def _cut_into_heads(x: Tensor, sizes: tuple[Any, ...]) -> Shape:
    """[B, S, H, D], if a view with these sizes does nothing but cut up the last axis. Else ()."""
    shape = x.shape
    if len(shape) != 3 or len(sizes) != 4 or type(sizes[3]) is not int or sizes[3] <= 0 or 0 in shape:
        return ()
    heads = shape[2] // sizes[3]
    keeps_tokens = sizes[0] == shape[0] and sizes[1] == shape[1]
    fits = keeps_tokens and heads * sizes[3] == shape[2] and (sizes[2] == -1 or sizes[2] == heads)
    return (shape[0], shape[1], heads, sizes[3]) if fits else ()


def _peeled(heads: Any, heads_first: bool) -> tuple[Any, Shape, Normed | None]:
    """As [B, S, H, D] or as a product [B, S, H * D], the former shape, and the norm that is yet to come."""
    normed = None
    while isinstance(heads, Deferred) and heads.value is None:
        if type(heads) is Normed and normed is None:
            normed = heads
        elif heads_first and type(heads) is Rearranged and heads.swaps:
            heads_first = False
        else:
            break
        heads = heads.source
    x = None if heads_first else _viewed_product(heads)
    if isinstance(x, Tensor) and (shape := _cut_into_heads(x, heads.arguments)):
        return x, shape, normed
    x = _strided(heads)
    if not isinstance(x, Tensor) or x.is_nested or x.dim() != 4:
        return x, (), normed
    x = x.transpose(1, 2) if heads_first else x
    return x, x.shape, normed


def _suits_kernel(form: RotaryForm, q: Any, k: Any, queries: Shape, keys: Shape, cos: Any, sin: Any) -> bool:
    """Whether these are like the operands that the function was proved on."""
    if not (queries and keys and isinstance(sin, Tensor) and are_plain(q, k, cos, sin)):
        return False
    (batch, tokens, _, width), table = queries, cos.shape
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
    q, q_shape, q_normed = _peeled(queries, form.heads_first)
    k, k_shape, k_normed = _peeled(keys, form.heads_first)
    if type(q) is Placeholder and type(k) is Placeholder:
        features = ["head norms"] * bool(q_normed or k_normed) + ["rotary"]
        q.record(Fusion([*q.made_by, *k.made_by], None, features, [q_normed, k_normed]))
        return Placeholder(q.record), Placeholder(q.record)
    if not _suits_kernel(form, q, k, q_shape, k_shape, cos, sin):
        return None
    q_norm = (NO_NORM,) if q_normed is None else q_normed.operands(q, q_shape)
    k_norm = (NO_NORM,) if k_normed is None else k_normed.operands(k, k_shape)
    if q_norm is None or k_norm is None:
        return None
    if form.halved:
        cos, sin = full_table(form, cos), full_table(form, sin)
    if q_normed is None and k_normed is None:
        _mark_spent(queries)
    others = cos, sin, q_norm[0], k_norm[0], form.interleaved
    if form.heads_first and q.dim() == k.dim() == 3:
        return run_rotary(q, k, *others, q_shape[3])
    q, k = run_rotary(q if q.dim() == 4 else q.view(q_shape), k if k.dim() == 4 else k.view(k_shape), *others)
    return (q.transpose(1, 2), k.transpose(1, 2)) if form.heads_first else (q, k)
