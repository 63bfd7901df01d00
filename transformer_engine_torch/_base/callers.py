"""Recognising another library's call, where its arguments do not tell it from anyone else's."""

import traceback


def is_called_from(module: str, function: str) -> bool:
    """Whether that function is on this thread's stack."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(
        frame.f_code.co_name == function and frame.f_globals.get("__name__") == module for frame in frames
    )
