"""Images: finding them, counting their tokens, loading and batching them."""
