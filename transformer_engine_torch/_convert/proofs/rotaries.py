"""Functions of `(q, k, cos, sin)` that are rotary embeddings."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .probes import agrees, normal

_BATCH, _TOKENS = 2, 5


class RotaryForm(NamedTuple):
    heads_first: bool  # Whether q is [B, H, S, D] and not [B, S, H, D].
    interleaved: bool
    halved: bool  # Whether the tables have one channel for each pair.
    partial: bool = False  # Whether narrower tables rotate only the first channels.
    keeps_dtype: bool = False  # Whether wider tables leave the results with the dtypes of q and k.


def full_table(form: RotaryForm, table: Tensor) -> Tensor:
    """With one channel for each that is rotated."""
    if not form.halved:
        return table
    return torch.stack([table, table], -1).flatten(-2) if form.interleaved else torch.cat([table, table], -1)


def _formula(form: RotaryForm, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = (full_table(form, each).unsqueeze(-3 if form.heads_first else -2) for each in (cos, sin))
    y, half = x.double(), cos.shape[-1] // 2
    first = torch.arange(half) * (2 if form.interleaved else 1)
    second = first + (1 if form.interleaved else half)
    a, b = y[..., first], y[..., second]
    y[..., first] = a * cos[..., first] - b * sin[..., first]
    y[..., second] = b * cos[..., second] + a * sin[..., second]
    return y


def _operands(form: RotaryForm, table_axes: int, width: int, rotated: int) -> list[Tensor]:
    q, k = (normal(_BATCH, _TOKENS, heads, width, seed=heads) for heads in (4, 3))
    table = (_BATCH, _TOKENS, rotated // 2 if form.halved else rotated)[-table_axes:]
    heads = [q.transpose(1, 2), k.transpose(1, 2)] if form.heads_first else [q, k]
    return [*heads, normal(*table, seed=1), normal(*table, seed=2)]


def _computes(function: Callable[..., Any], form: RotaryForm, operands: list[Tensor]) -> bool:
    given = [each.clone() for each in operands]
    try:
        results = function(*given)
    except (IndexError, RuntimeError, ValueError):
        return False
    if type(results) is not tuple or len(results) != 2 or not all(map(torch.equal, given, operands)):
        return False
    return all(agrees(y, _formula(form, x, *operands[2:])) for x, y in zip(operands, results, strict=False))


def prove_rotary(function: Callable[..., Any], table_axes: int) -> RotaryForm | None:
    for choices in itertools.product((True, False), repeat=3):
        form = RotaryForm(*choices)
        if all(_computes(function, form, _operands(form, table_axes, width, width)) for width in (8, 1028)):
            operands = _operands(form, table_axes, 8, 8)
            narrow = [each.bfloat16() for each in operands]
            if any(each.dtype != torch.bfloat16 for each in function(*narrow)):
                return None
            keeps_dtype = all(each.dtype == torch.bfloat16 for each in function(*narrow[:2], *operands[2:]))
            partial = all(
                _computes(function, form, _operands(form, table_axes, *each)) for each in ((12, 4), (20, 14))
            )
            return form._replace(partial=partial, keeps_dtype=keeps_dtype)
    return None
