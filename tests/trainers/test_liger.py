"""Liger Kernel on the same model, against the plain one. On the CPU, Triton interprets its kernels.

Liger patches transformers for the whole process, so the cases run in one of their own.
"""

import importlib.util
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from common import EXACT, nodes_behind
from trained_models import (
    assert_gradients,
    count_converted,
    fused_names,
    new_ids,
    new_model,
)

import transformer_engine_torch as te

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="needs liger-kernel"),
]

# Its SwiGLU does not run in the interpreter. Its norm and rotary function work in place.
LOSS_ONLY = {"rope": False, "rms_norm": False, "swiglu": False}
MOST = {"swiglu": False}


def check_orders(parts, original, ids):
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    first, last = te.convert(new_model(), EXACT, min_features=1, fuse_loss=True), new_model()
    for model in first, last:
        apply_liger_kernel_to_llama(model=model, **parts)
    te.convert(last, EXACT, min_features=1, fuse_loss=True)
    for model in first, last:
        loss = model(ids, labels=ids).loss
        nodes = nodes_behind(loss)
        loss.backward()
        table = te.report(model)
        assert_gradients(model, original, 1e-3)
        assert count_converted(table) == 7
        assert any(each.startswith("LigerFusedLinearCrossEntropy") for each in nodes)
        assert "unfused" in table[-1].reason
        assert "FusedLayersBackward" in nodes
        assert ("LigerRMSNormFunctionBackward" in nodes) == (parts is MOST)
        assert parts is MOST or len(fused_names(table)) == 7


def liger_case():
    from liger_kernel.ops import rms_norm
    from triton import language

    rms_norm.rsqrt = lambda x: language.rsqrt(x)  # The interpreter lacks the one in libdevice.
    torch.set_num_threads(1)
    original, ids = new_model(), new_ids(1)
    original(ids, labels=ids).loss.backward()
    for parts in LOSS_ONLY, MOST:  # In this order, since a patch stays.
        check_orders(parts, original, ids)


def test_liger_before_and_after_converting(monkeypatch):
    pytest.importorskip("triton", minversion="3.9")  # The interpreter of 3.6 fails under newer NumPy.
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(liger_case).result()
