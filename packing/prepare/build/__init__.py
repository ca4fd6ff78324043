"""Finds a source's token store in the cache, or builds it shard by shard."""
