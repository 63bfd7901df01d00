"""NVIDIA's Transformer Engine puts its extension into `sys.modules` under this package's name.

It does so whenever `transformer_engine` is imported, as PEFT does if that is installed. After that,
importing this package runs none of its code. So setup.py also installs this file by itself, with a `.pth`
file that calls `watch` as Python starts. It must stay quick to import, and import nothing of the package.
"""

import sys

_PACKAGE = "transformer_engine_torch"
_LOADS_EXTENSION = "transformer_engine.pytorch"

_KEPT_OUT = (
    f"NVIDIA's Transformer Engine ({_LOADS_EXTENSION}) was not loaded, because its extension would replace "
    f"te-torch-fp8's module {_PACKAGE}, which is already imported. One process can use only one of the two"
)
_TAKEN = (
    f"NVIDIA's Transformer Engine is being imported, perhaps by PEFT, and takes the module name {_PACKAGE}. "
    f"From now on `import {_PACKAGE}` gives NVIDIA's extension. To use te-torch-fp8, import it first, or "
    "uninstall transformer-engine"
)


class NameClashFinder:
    """A finder for `sys.meta_path` that finds nothing."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """It also warns, because NVIDIA's package hides an ImportError and goes on without its torch half."""
        if name != _LOADS_EXTENSION:
            return
        import warnings

        is_ours = hasattr(sys.modules.get(_PACKAGE), "__path__")
        warnings.warn(_KEPT_OUT if is_ours else _TAKEN, RuntimeWarning, stacklevel=2)
        if is_ours:
            raise ImportError(_KEPT_OUT)


def watch() -> None:
    """Installs the finder once. It compares class names, since both copies of this file may be imported."""
    if not any(type(finder).__name__ == NameClashFinder.__name__ for finder in sys.meta_path):
        sys.meta_path.insert(0, NameClashFinder())
