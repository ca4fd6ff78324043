"""Serving a plan's packs: the dataset, the batch sampler, measuring lengths, ranks and resuming."""
