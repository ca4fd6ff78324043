import io

from PIL import Image

from packing.prepare.ops import Filter, Mapper, Pipeline, ShardSummary, load_ops
from packing.prepare.ops.batches import STATS
from packing.prepare.rows import Row


def own(name):
    """The import path of one of the operators below."""
    return f"{__name__}.{name}"


class Reciprocal(Filter):
    """Raises on an empty text, so it needs a guard."""

    def compute_stats_batched(self, samples):
        for stats, text in zip(self.stats(samples), self.shared("text", samples), strict=True):
            stats["reciprocal"] = 1 / len(text)
        return samples

    def process_batched(self, samples):
        return [stats["reciprocal"] < 0.5 for stats in self.stats(samples)]


class EvenWords(Filter):
    """Reads what words_num_filter wrote."""

    reads, writes, movable = ("num_words",), (), True

    def process_batched(self, samples):
        return [stats.get("num_words", 0) % 2 == 0 for stats in self.stats(samples)]


class Counting(Filter):
    reads, writes, movable = ("text",), (), True

    def __init__(self, reject="", work=0):
        self.reject, self.work, self.seen = reject, work, 0

    def process_batched(self, samples):
        self.seen += len(samples["text"])
        sum(range(self.work * len(samples["text"])))
        return [text != self.reject for text in samples["text"]]


class Double(Mapper):
    def process_batched(self, samples):
        return self.rewrite(samples, lambda text: f"{text} {text}")


class ShoutInPlace(Mapper):
    def process_batched(self, samples):
        for turns in samples["messages"]:
            turns[0]["content"] += "!"
        return samples


class Returning(Mapper):
    def __init__(self, columns):
        self.columns = columns

    def process_batched(self, samples):
        return self.columns


def op(name, **arguments):
    return load_ops([{name: arguments}])[0]


def chat(*turns):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]}


def picture(width, height, orientation=1):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (width, height)).save(file, "JPEG", exif=exif)
    return file.getvalue()


def through(ops, rows):
    for each in ops:
        rows = each.run(rows)
    return [{name: value for name, value in row.items() if name != STATS} for row in rows]


def numbered(fields):
    return [Row("a.jsonl", i, {"text": f} if isinstance(f, str) else f) for i, f in enumerate(fields, 1)]


def build(pipeline, fields, shard_rows=10**6):
    """The rows that are left and the report, by the way that the tokenizing pass takes."""
    pipeline = pipeline if isinstance(pipeline, Pipeline) else Pipeline(pipeline)
    rows = numbered(fields)
    shards = [pipeline.run(rows[i : i + shard_rows], i // shard_rows) for i in range(0, len(rows), shard_rows)]
    duplicates, report = pipeline.merge((ShardSummary.from_bytes(s.to_bytes()) for _, s in shards), source="web")
    pairs = zip(shards, duplicates, strict=True)
    return [row for (kept, _), gone in pairs for i, row in enumerate(kept) if i not in gone], report
