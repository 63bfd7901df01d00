import os
from unittest import mock

import pytest


@pytest.fixture
def fresh_accelerate(monkeypatch):
    """Accelerate keeps its settings for the whole process. TRL reports its use unless it is told not to."""
    from accelerate.state import AcceleratorState, GradientState

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
