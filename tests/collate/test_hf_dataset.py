import json
import pickle
from pathlib import Path

import pytest
from transformers import DataCollatorForSeq2Seq, Trainer

from packing import MixedPackedDataloader
from packing.collate import hf_rows
from packing.core.cache import cache_folder
from tests.collate.tiny_models import llama, loss_alone, random_samples
from tests.prepare.tokenize.processors import byte_tokenizer
from tests.train.architectures import image_sample
from tests.train.trainer_runs import arguments


def rows_of(*samples, epochs=1, max_length=5):
    return MixedPackedDataloader([samples], [epochs], max_length, dataset_sampling="sequential").to_hf()


def test_a_row_holds_a_pack(monkeypatch):
    monkeypatch.setattr(hf_rows, "_TOKENS_AT_A_TIME", 64)
    rows = rows_of({"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1]}, {"input_ids": [4, 5]}, epochs=300)
    assert len(rows) == 300
    assert rows[299] == {
        "input_ids": [1, 2, 3, 4, 5],
        "labels": [-100, -100, 3, -100, 5],
        "seq_lengths": [3, 2],
        "position_ids": [0, 1, 2, 0, 1],
        "attention_mask": None,
    }


@pytest.mark.parametrize(
    ("sample", "told"),
    [
        (image_sample(), "images or other media"),
        ({"input_ids": [1, 2], "loss_weights": [1, 0.5]}, "loss weights"),
        ({"sequences": [{"input_ids": [1, 2]}] * 2}, "several sequences"),
    ],
)
def test_what_trl_would_drop_is_refused(sample, told):
    with pytest.raises(ValueError, match=f"pack 0 has .*{told}"):
        rows_of(sample, max_length=16)


def test_a_recipes_rows_lie_in_the_cache_and_are_written_once_for_the_same_samples(tmp_path, monkeypatch):
    def served(text):
        (tmp_path / "a.jsonl").write_text(json.dumps({"text": text}) + "\n")
        recipe = {"tokenizer": "bytes", "max_length": 8, "sources": [str(tmp_path / "a.jsonl")]}
        return MixedPackedDataloader.from_recipe(recipe)

    dataset = served("abc")
    rows = dataset.to_hf()
    assert rows._fingerprint == dataset.plan.fingerprint
    assert Path(rows.cache_files[0]["filename"]).is_relative_to(cache_folder())
    assert pickle.loads(pickle.dumps(rows))[0] == rows[0]
    assert served("xyz").to_hf()[0]["input_ids"][:3] == list(b"xyz")
    monkeypatch.setattr(MixedPackedDataloader, "__getitem__", None)
    assert dataset.to_hf().cache_files == rows.cache_files


def test_other_samples_of_the_same_lengths_give_other_rows_and_the_same_ones_share_a_file():
    first, other, again = (rows_of({"input_ids": ids}) for ids in ([1, 2], [3, 4], [1, 2]))
    assert [rows.map(dict)[0]["input_ids"] for rows in (first, other, again)] == [[1, 2], [3, 4], [1, 2]]
    assert first.cache_files == again.cache_files != other.cache_files


def test_a_plain_trainer_keeps_the_samples_apart_or_fails(tmp_path):
    samples = random_samples([5, 7, 4])
    rows, alone = rows_of(*samples, max_length=16), loss_alone(llama(), samples).item()

    def loss(rows, collator=None, tokenizer=None, **options):
        trainer = Trainer(llama(), arguments(tmp_path, **options), collator, processing_class=tokenizer)
        return trainer.evaluate(rows)["eval_loss"]

    with pytest.raises(ValueError, match="give PackTrainer the dataset itself"):
        loss(rows)
    assert loss(rows, remove_unused_columns=False) == pytest.approx(alone)
    assert loss(rows.select([0])) == pytest.approx(alone)
    tokenizer = byte_tokenizer(pad_token="!")
    for padding in {"tokenizer": tokenizer}, {"collator": DataCollatorForSeq2Seq(tokenizer)}:
        with pytest.raises((ValueError, TypeError)):
            loss(rows.select([0]), **padding)
