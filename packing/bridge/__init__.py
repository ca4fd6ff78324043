"""The Megatron-Bridge adapter: the only code that imports Megatron."""

from packing.core.imports import require

require("megatron.bridge", "packing.bridge")

from packing.bridge.configure import use_packplan  # noqa: E402
from packing.bridge.provider import MixedPackedDataProvider  # noqa: E402
from packing.bridge.steps import forward_step  # noqa: E402

__all__ = ["MixedPackedDataProvider", "forward_step", "use_packplan"]
