"""Environment variables, read once at import."""

import os

ENGINES = ("auto", "cublaslt", "sm90", "dequantized", "portable")  # In the order of te_engine.


def _read_choice(names: tuple[str, ...], choices: tuple[str, ...]) -> int | None:
    """The index of the choice that the variable holds, under any of its spellings."""
    given = {name: os.environ[name].strip() for name in names if os.environ.get(name)}
    for name, value in given.items():
        if value not in choices:
            raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(choices)}")
    values = set(given.values())
    if len(values) > 1:
        raise ValueError(f"{' and '.join(given)} are one setting, but they disagree")
    return choices.index(values.pop()) if values else None


_high_precision = _read_choice(
    ("NVTE_FP8_GEMM_HIGH_PRECISION_ACCUMULATION", "TE_FP8_GEMM_HIGH_PRECISION_ACCUMULATION"), ("0", "1")
)

# Scales that vary along K are always summed in high precision, whatever these say.
fast_forward = _high_precision != 1
fast_elsewhere = _high_precision == 0

engine = _read_choice(("TE_FP8_GEMM_ENGINE",), ENGINES) or 0
