"""Rows in, token ids and their loss out."""
