"""Imports of the optional dependencies."""

import importlib
from types import ModuleType

_EXTRAS = {
    "highspy": "optimal",
    "datasets": "data",
    "ray": "ray",
    "pyarrow": "data",
    "tokenizers": "data",
    "transformers": "data",
    "accelerate": "train",
    "backports": "data",
    "huggingface_hub": "data",
    "scipy": "data",
    "megatron": "bridge",
}


def require(module: str, purpose: str) -> ModuleType:
    """Imports an optional module, or says which extra brings it. `purpose` opens the sentence."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        extra = _EXTRAS[package]
        raise ModuleNotFoundError(
            f"{purpose} needs {package}, which is not installed. Install packplan with its {extra!r} extra, "
            f'packplan[{extra}] (in a clone: pip install ".[{extra}]").',
            name=package,
        ) from error
