"""Where the boundary lint lies, and sources that it does and does not report."""

from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
SCRIPT = REPO / "qa/L0_pytorch_lint/check_torch_boundary.py"
DIRTY = "at::Tensor t;\n"
CLEAN = "int x;\n"
