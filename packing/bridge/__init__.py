"""The Megatron-Bridge adapter: the only code that imports Megatron."""

from packing.core.extras import require

require("megatron.bridge", "packing.bridge")

from packing.bridge.provider import MixedPackedDataProvider  # noqa: E402

__all__ = ["MixedPackedDataProvider"]
