import itertools
import json
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version
from PIL import Image

from packing.prepare import SourceOptions, prepare_source

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPT2 = "openai-community/gpt2"
recent_loaders = pytest.mark.skipif(
    Version(version("transformers")) < Version("5.27"),
    reason="older releases load SmolVLM, Gemma 3 and tekken.json in ways that packplan refuses",
)


def chat(*texts):
    """A user's and an assistant's turns, one after the other."""
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def prepare(folder, rows, **options):
    file = write_rows(Path(tempfile.mkstemp(".jsonl", dir=folder)[1]), rows)
    return prepare_source(file, SourceOptions(**options))


def supervised_texts(store, index=0):
    runs = itertools.groupby(zip(*store.tokens(index), strict=True), key=lambda pair: pair[1])
    return [store.decode([token for token, _ in run]) for has_loss, run in runs if has_loss]


def picture(path, size=(8, 6), seed=0, **how):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)).save(path, **how)
    return path


def about(*images, answer="A cat."):
    return chat("<image>" * len(images) + "\nWhat is it?", answer) | {"images": [str(image) for image in images]}


def contents(store):
    """Every array of a store, as bytes."""
    return {file.name: file.read_bytes() for file in store.folder.iterdir() if file.name != "manifest.json"}


def served(store):
    """Every sample, in plain lists."""

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        return [plain(each) for each in value] if isinstance(value, list) else np.asarray(value).tolist()

    return plain(store.__getitems__(range(len(store))))


def rows_of_a_shard(number):
    """Enough text for a shard of its own, and too little for two."""
    return [chat(f"{number}?", "x" * (n + 150_000 // (7 + number))) for n in range(7 + number)]
