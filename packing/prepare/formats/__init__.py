"""Records in, rows out: which columns a record has, and what they mean. Knows nothing of files."""
