"""A token store in, the samples of each split out."""
