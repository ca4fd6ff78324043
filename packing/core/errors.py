"""The errors that several layers raise and catch."""


class RowError(ValueError):
    """One row is broken; the rest of its file can still be read."""

    def __init__(self, file: str, line: int, reason: str) -> None:
        super().__init__(file, line, reason)
        self.file, self.line, self.reason = file, line, reason

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.reason}"


class DamagedError(ValueError):
    """Stored bytes are not those that were written."""
