"""The token store's format on disk, and views of it."""
