"""Tells a user when a module of theirs hides our `samplers` package."""

import importlib.util
from pathlib import Path


def check_samplers_is_ours() -> None:
    spec = importlib.util.find_spec("samplers")
    if spec is None or spec.origin is None or (Path(spec.origin).parent / "splitmix.py").exists():
        return
    raise ImportError(
        f"{spec.origin} hides packplan's own 'samplers' package, which 'packing' needs. "
        "Rename that module, or move it into a package of yours."
    )
