"""FP8 training for PyTorch in one line: `te.convert(model)`."""

import sys as _sys

from . import _stored, optim, recipe
from ._base.extension import build_info, path_counts
from ._base.formats import Format
from ._base.name_clash import watch as _watch_name_clash
from ._checkpoints.public import load_fp8, save_fp8
from ._convert.convert import convert, revert
from ._convert.frozen import quantize_frozen
from ._convert.gather import gather_in_fp8
from ._convert.report import LayerReport, report
from ._diagnose.benchmark import benchmark
from ._diagnose.diagnose import diagnose
from ._diagnose.table import LayerDiagnosis
from ._diagnose.timings import StepTiming
from ._distributed import tensor_parallel as _tensor_parallel  # noqa: F401  Teaches `linear` DTensors.
from ._distributed.collective_linear import all_gather_linear, linear_reduce_scatter
from ._functional.einsum import einsum, scaled_dot_general
from ._functional.fused import gated_mlp, mlp, multi_linear
from ._functional.gemm import GemmConfig, gemm, grouped_gemm, scaled_matmul
from ._functional.linear import grouped_linear, linear
from ._functional.loss import linear_cross_entropy
from ._functional.moe_mlp import moe_mlp
from ._functional.norm import NormSpec
from ._functional.quantize import Quantized, quantize, quantize_pair
from ._functional.recipes import support
from ._functional.rotary import rotary
from ._functional.routing import (
    moe_permute,
    moe_permute_and_pad_with_probs,
    moe_permute_with_probs,
    moe_sort_chunks_by_index,
    moe_sort_chunks_by_index_with_probs,
    moe_tokens_per_expert,
    moe_unpermute,
)
from ._huggingface import rules as _rules  # noqa: F401  Teaches `convert` Hugging Face's modules.
from ._huggingface.trainers.prepare import prepare
from ._modules.grouped import GroupedLinear
from ._modules.linear import Linear
from ._ops.flops import PRODUCT_OPS
from .recipe import (
    DelayedScaling,
    Float8Backward,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowScaling,
    Float8TokenScaling,
    FormatRecipe,
    MXFP8BlockScaling,
)

__all__ = [
    "PRODUCT_OPS",
    "DelayedScaling",
    "Float8Backward",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8RowScaling",
    "Float8TokenScaling",
    "Format",
    "FormatRecipe",
    "GemmConfig",
    "GroupedLinear",
    "LayerDiagnosis",
    "LayerReport",
    "Linear",
    "MXFP8BlockScaling",
    "NormSpec",
    "Quantized",
    "StepTiming",
    "all_gather_linear",
    "benchmark",
    "build_info",
    "convert",
    "diagnose",
    "einsum",
    "gated_mlp",
    "gather_in_fp8",
    "gemm",
    "grouped_gemm",
    "grouped_linear",
    "linear",
    "linear_cross_entropy",
    "linear_reduce_scatter",
    "load_fp8",
    "mlp",
    "moe_mlp",
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_tokens_per_expert",
    "moe_unpermute",
    "multi_linear",
    "optim",
    "path_counts",
    "prepare",
    "quantize",
    "quantize_frozen",
    "quantize_pair",
    "recipe",
    "report",
    "revert",
    "rotary",
    "save_fp8",
    "scaled_dot_general",
    "scaled_matmul",
    "support",
]

_watch_name_clash()
_stored.publish(_sys.modules[__name__])
