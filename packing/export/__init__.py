"""A plan's packs in a folder, as another trainer reads them."""

from packing.export.folder import destination, write_export

__all__ = ["destination", "write_export"]
