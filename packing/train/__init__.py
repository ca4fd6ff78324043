"""What knows a model or a trainer."""
