"""From a split's plan to the dataset of one training run. Loader workers import this, so it needs no trainer."""
