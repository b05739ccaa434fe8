"""LoRA fine-tuning for Hugging Face models in JAX."""

import ast as _ast
import importlib as _importlib
import pathlib as _pathlib

__version__ = "0.1.0"

# The names that __init__.pyi lists load on first use, so that `jaxlora --help` does not wait for JAX.
_HOMES = {
    alias.name: statement.module
    for statement in _ast.parse(_pathlib.Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, _ast.ImportFrom)
    for alias in statement.names
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _importlib.import_module(f".{_HOMES[name] or name}", __name__)
    return getattr(module, name) if _HOMES[name] else module


def __dir__() -> list[str]:
    return __all__
