"""Imports of the optional dependencies."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

_EXTRAS = {
    "av": "media",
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


def lazy_names(package: str, homes: Mapping[str, str]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`. `homes` gives each name's module, relative to the package."""

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name], package), name)

    return get, lambda: sorted({*vars(sys.modules[package]), *homes})


def check_samplers_is_ours() -> None:
    spec = importlib.util.find_spec("samplers")
    if spec is None or spec.origin is None or (Path(spec.origin).parent / "splitmix.py").exists():
        return
    raise ImportError(
        f"{spec.origin} hides packplan's own 'samplers' package, which 'packing' needs. "
        "Rename that module, or move it into a package of yours."
    )
