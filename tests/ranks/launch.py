from tests.launch import on_ranks  # noqa: F401  # MOVED
