"""The fields of a report, as `packplan inspect --json` prints them. The manual says what each means."""

from typing import Any, TypedDict

Record = dict[str, Any]  # Passed on as the plan has recorded it.


class Spread(TypedDict):
    min: int
    median: int
    mean: float
    p99: int
    max: int


class Drift(TypedDict):
    gap: float
    source: str
    start: int
    stop: int
    share: float
    stage_share: float


class Steps(TypedDict):
    global_batch_size: int
    data_parallel_size: int
    micro_batch_size: int
    assumed: bool
    count: int
    remainder: int
    waiting: float | None
    uneven_images: int
    first_uneven_images: list[int]
    passes: int
    uneven_image_passes: int


class Source(TypedDict):
    name: str
    rows: int
    samples: int
    tokens: int
    supervised_tokens: int | None
    asked_share: float
    sample_share: float
    token_share: float
    supervised_share: float | None
    epochs: float
    repeats: int
    dropped: int
    dropped_tokens: int
    extended: int
    max_length_for_99: int | None
    without_loss: int | None
    skipped_rows: int | None
    row_notes: list[Record] | None
    dropped_document_tokens: int | None
    ops: list[Record]
    unread_columns: list[str] | None
    file_warnings: list[str] | None
    left_out: dict[str, int] | None
    origin: Record | None


class Alternative(TypedDict):
    max_length: int
    strategy: str
    packs: int
    fill: float
    dropped: int
    lower_bound: int | None
    steps: int


class Advice(TypedDict):
    kind: str
    message: str


class Report(TypedDict):
    version: int
    fingerprint: str
    split: str | None
    tokenizer: str | None
    refusal: str | None
    continues: list[Record]
    settings: Record
    packs: int
    lower_bound: int
    fill: float
    samples: int
    tokens: int
    supervised_tokens: int | None
    shared_tokens: int | None
    media: dict[str, int]
    dropped: int
    dropped_tokens: int
    extended: int
    oversize: dict[str, int]
    lengths: Spread
    samples_per_pack: Spread
    stages: list[int]
    drift: Drift | None
    sample_drift: Drift | None
    trained_held_out: dict[str, int] | None
    steps: Steps
    asked_unit: str
    sources: list[Source]
    comparison: list[Alternative] | None
    warnings: list[Advice]
