"""GEMMs that take a rank's chunk at a time, while the next chunk or the last result is in transit.

Operands come spread out, as the fields of an `Operand`. Those called `chunks` have a matrix for each rank.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, distributed

from .._base.torch_internals import group_named, is_traced
from .._ops.gemm import gemm, gemm_into
from .._ops.quantize import Operand
from .transfers import Transfer, from_each_rank

ABSENT = Operand(None)  # type: ignore[arg-type]

_library = torch.library.Library("_te_distributed", "FRAGMENT")

Function = Callable[..., Any]


def _one_node(signature: str, fake: Function) -> Callable[[Function], Function]:
    """Makes a function one node of a compiled graph, which is then the same on every rank.

    Unlike `traceable`, it hides nothing from a dispatch mode, which may be counting collectives.
    """

    def decorate(function: Function) -> Function:
        name = function.__name__
        _library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
        _library.impl(name, function, "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"{_library.ns}::{name}", fake, lib=_library)
        op = getattr(getattr(torch.ops, _library.ns), name).default

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            return op(*arguments) if torch.compiler.is_dynamo_compiling() else function(*arguments)

        return call

    return decorate


def _schema(*names: str) -> str:
    fields = "Tensor? {0}, Tensor? {0}_scale, int {0}_rows, int {0}_columns, int {0}_kind"
    return ", ".join(map(fields.format, names))


def _operands(fields: Sequence[Any]) -> list[Operand]:
    count = len(Operand._fields)
    return [Operand(*fields[start : start + count]) for start in range(0, len(fields), count)]


def _chunk(chunks: Operand, rank: int) -> Operand:
    return chunks._replace(data=chunks.data[rank], scale=None if chunks.scale is None else chunks.scale[rank])


def _transposed(operand: Operand) -> Operand:
    data, scale, rows, columns, kind = operand
    return Operand(data.mT, None if scale is None else scale.mT, columns, rows, kind)


def _multiply_into(out: Tensor, a: Operand, b: Operand, fast: bool, adds: bool, bias: Tensor | None) -> None:
    if is_traced():
        (out.add_ if adds else out.copy_)(gemm(out.dtype, fast, bias, None, *a, *b))
    else:
        gemm_into(out, a, b, fast, adds, bias)


def _operands_of_each_rank(own: Sequence[Operand], group: Any) -> Iterator[tuple[int, list[Operand]]]:
    fields = [field for operand in own for field in operand]
    for rank, tensors in from_each_rank([field for field in fields if isinstance(field, Tensor)], group):
        theirs = iter(tensors)
        yield rank, _operands([next(theirs) if isinstance(field, Tensor) else field for field in fields])


def _new_gathered(
    group: str, ranks: int, dtype: torch.dtype, fast: bool, own_first: bool, bias: Any, *fields: Any
) -> tuple[Any, Any]:
    own, weight, own_t, chunks_t = (operand.data for operand in _operands(fields))
    rows = total = None
    if weight is not None:
        rows = own.new_empty((ranks * own.shape[0], weight.shape[0]), dtype=dtype)
    if chunks_t is not None:
        sides = own.shape[1] if own_t is None else own_t.shape[0], chunks_t.shape[1]
        total = chunks_t.new_empty(sides if own_first else sides[::-1], dtype=torch.float32)
    return rows, total


@_one_node(
    "(str group, int ranks, ScalarType dtype, bool fast, bool own_first, Tensor? bias, "
    f"{_schema('own', 'weight', 'own_t', 'chunks_t')}) -> (Tensor, Tensor)",
    _new_gathered,
)
def gather_and_multiply(
    group: str, ranks: int, dtype: torch.dtype, fast: bool, own_first: bool, bias: Any, *fields: Any
) -> tuple[Any, Any]:
    """Up to two GEMMs of what each rank owns, from one gather.

    With a `weight`, the first result is every rank's `own @ weight.T + bias`, one below the other. With
    `chunks_t`, the second is the float32 sum over ranks of `own_t @ chunks_t[rank].T`, or its transpose
    unless `own_first`. If `own_t` is absent, the transpose of `own` serves.
    """
    own, weight, own_t, chunks_t = _operands(fields)
    rows, total = _new_gathered(group, ranks, dtype, fast, own_first, bias, *fields)
    arrivals = _operands_of_each_rank((own, own_t), group_named(group))
    for step, (rank, (theirs, theirs_t)) in enumerate(arrivals):
        if rows is not None:
            height = theirs.data.shape[0]
            _multiply_into(rows.narrow(0, rank * height, height), theirs, weight, fast, False, bias)
        if total is not None:
            pair = _transposed(theirs) if theirs_t.data is None else theirs_t, _chunk(chunks_t, rank)
            a, b = pair if own_first else pair[::-1]
            _multiply_into(total, a, b, fast, step > 0, None)
    return rows, total


def _new_scattered(group: str, dtype: torch.dtype, fast: bool, bias: Any, *fields: Any) -> Tensor:
    chunks, weight = (operand.data for operand in _operands(fields))
    return chunks.new_empty((chunks.shape[1], weight.shape[0]), dtype=dtype)


@_one_node(
    f"(str group, ScalarType dtype, bool fast, Tensor? bias, {_schema('chunks', 'weight')}) -> Tensor",
    _new_scattered,
)
def multiply_and_scatter(group: str, dtype: torch.dtype, fast: bool, bias: Any, *fields: Any) -> Tensor:
    """The float32 sum of every rank's `chunks[this rank] @ weight.T`, plus `bias`. Terms travel as `dtype`.

    This rank's own term comes last, to hide the last transfer.
    """
    (chunks, weight), peers = _operands(fields), group_named(group)
    rank, ranks = peers.rank(), peers.size()

    def send(step: int) -> Transfer:
        term = gemm(dtype, fast, None, None, *_chunk(chunks, (rank + step) % ranks), *weight)
        return Transfer(term, step, peers)

    if ranks == 1:
        return gemm(dtype, fast, bias, None, *_chunk(chunks, 0), *weight)
    latest = send(1)
    total = _new_scattered(group, torch.float32, fast, bias, *fields).zero_()
    for step in range(2, ranks):
        earlier, latest = latest, send(step)
        total += earlier.received()
    _multiply_into(total, _chunk(chunks, rank), weight, fast, True, bias)
    return total.add_(latest.received()).to(dtype)


def _new_row_sum(group: str, rows: Tensor) -> Tensor:
    return rows.sum(0, dtype=torch.float32)


@_one_node("(str group, Tensor rows) -> Tensor", _new_row_sum)
def sum_all_rows(group: str, rows: Tensor) -> Tensor:
    """Those of every rank, in float32."""
    total = _new_row_sum(group, rows)
    distributed.all_reduce(total, group=group_named(group))
    return total
