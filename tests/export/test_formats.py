import numpy as np
import pyarrow.parquet
import pytest
from trl import SFTConfig, SFTTrainer

from packing.cli.arguments import TRAINERS
from packing.export.formats import FORMATS
from tests.export.runs import STEP, check_run, exported, llama, served
from tests.prepare.tokenize.processors import byte_tokenizer
from tests.train.trainer_runs import DESCENT


def test_the_command_offers_every_format():
    assert tuple(FORMATS) == TRAINERS


def test_trl_trains_on_the_plan_under_the_printed_settings(tmp_path):
    exec(exported(tmp_path, "trl"), given := {})
    options = DESCENT | {"learning_rate": 0, "eval_strategy": "epoch", "logging_steps": 1, "bf16": False}
    config = SFTConfig(str(tmp_path / "out"), gradient_accumulation_steps=STEP, **options, **given["packing"])
    batches = []

    class Recording(SFTTrainer):
        def training_step(self, model, inputs, *more):
            batches.append({key: inputs[key].tolist() for key in ("input_ids", "labels", "position_ids")})
            return super().training_step(model, inputs, *more)

    tokenizer = byte_tokenizer(eos_token="!", pad_token="!")
    trainer = Recording(llama(), config, None, given["packs"]["train"], given["packs"]["validation"], tokenizer)
    trainer.train()
    logs = trainer.state.log_history
    losses, evaluations = ([entry[key] for entry in logs if key in entry] for key in ("loss", "eval_loss"))
    check_run(tmp_path, batches, losses, evaluations[-1])


@pytest.mark.parametrize("align", [1, 4])
def test_bridges_rows_have_each_samples_targets_a_place_early_and_its_inputs_aligned(tmp_path, align):
    exported(tmp_path, "bridge", align=align)
    rows = pyarrow.parquet.ParquetFile(tmp_path / "my [packs]/train/packs.parquet").read().to_pylist()
    for row, pack in zip(rows, served(tmp_path), strict=True):
        parts = (np.split(np.array(row[key]), row["seq_start_id"][1:]) for key in ("input_ids", "loss_mask"))
        assert len(row["input_ids"]) - len(pack) <= 44
        for ids, mask, sample in zip(*parts, pack, strict=True):
            length = len(sample["input_ids"])
            assert (len(ids) - 1) % align == 0 and len(ids) - length < align
            assert ids[:length].tolist() == sample["input_ids"].tolist()
            assert (np.flatnonzero(mask) + 1).tolist() == np.flatnonzero(sample["loss_mask"]).tolist()
