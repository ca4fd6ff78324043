"""An export of a small recipe, and what any trainer must make of it."""

import contextlib
import io
import json

import numpy as np
import pytest
import torch
import transformers

from packing import MixedPackedDataloader
from packing.cli import main
from tests.collate.tiny_models import TEXT, build, loss_alone

STEP = 2


def exported(folder, to, **keys):
    """Gives the printed settings. Two sources of token ids, whose first tokens have no loss, make 8 packs."""
    rng = np.random.default_rng(0)
    for name, count in ("a", 24), ("b", 12), ("dev", 7):
        rows = (rng.integers(3, 60, rng.integers(3, 13)).tolist() for _ in range(count))
        lines = (json.dumps({"input_ids": ids, "labels": [-100, -100, *ids[2:]]}) + "\n" for ids in rows)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    sources = [{"path": "a.jsonl", "validation": "dev.jsonl"}, "b.jsonl"]
    recipe = {"max_length": 44, "multiple_of": STEP, "num_workers": 0, "sources": sources} | keys
    (folder / "mix.yaml").write_text(json.dumps(recipe))
    assert main(["build", str(folder / "mix.yaml"), "-o", str(folder / "plan")]) == 0
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["export", str(folder / "plan"), "--to", to, "-o", str(folder / "my [packs]")]) == 0
    return out.getvalue()


def served(folder, split="train"):
    return MixedPackedDataloader.from_recipe(folder / "plan", split)


def labelled(sample):
    ids = sample["input_ids"].astype(np.int64)
    return {"input_ids": ids.tolist(), "labels": np.where(sample["loss_mask"], ids, -100).tolist()}


def llama():
    """With an embedding for each token of a byte tokenizer, or trainers would add some."""
    return build(transformers.LlamaConfig(**TEXT | {"vocab_size": 256}))


def check_run(folder, batches, losses, eval_loss, step=STEP):
    """`batches` reached the model in training. The weights must have stood still."""
    from packing import PackTrainer
    from tests.train.trainer_runs import arguments

    packs = served(folder)
    assert len(batches) == len(packs) > STEP
    for batch, pack in zip(batches, packs, strict=True):
        ids, labels = ([token for sample in pack for token in labelled(sample)[key]] for key in ("input_ids", "labels"))
        positions = [place for sample in pack for place in range(len(sample["input_ids"]))]
        (got_ids,), (got_labels,), (got_positions,) = (batch[key] for key in ("input_ids", "labels", "position_ids"))
        assert (got_ids[: len(ids)], got_positions[: len(ids)]) == (ids, positions)
        assert got_labels == labels + [-100] * (len(got_labels) - len(ids))

    args = arguments(folder / "ours", logging_steps=1, learning_rate=0)
    ours = PackTrainer(llama(), args, None, packs, global_batch_size=step)
    ours.train()
    assert losses == pytest.approx([entry["loss"] for entry in ours.state.log_history if "loss" in entry], abs=2e-4)
    with torch.no_grad():  # These trainers take the mean of the packs' means.
        means = [loss_alone(llama(), list(map(labelled, pack))).item() for pack in served(folder, "validation")]
    assert eval_loss == pytest.approx(np.mean(means), abs=2e-4)
