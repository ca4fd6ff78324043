"""What every other part uses: files, digests, the cache, progress and argument checks."""
