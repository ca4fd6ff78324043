"""For each trainer: the columns in which it reads a pack, and the settings under which it leaves the packs alone."""

import glob
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import yaml

from packing.collate.hf_rows import Row
from packing.collate.placement import round_up
from packing.plan import PlanOptions
from packing.samples import IGNORE_INDEX

PARQUET_FILE = "packs.parquet"
Columns = dict[str, object]


class Exported(NamedTuple):
    folder: Path
    splits: Mapping[str, int]  # The packs of each.
    width: int  # The positions that the widest pack of any split needs.
    align: int

    @property
    def evaluates(self) -> bool:
        return "validation" in self.splits

    def parquet(self, split: str) -> str:
        """Its readers take any path for a pattern."""
        return glob.escape(str(self.folder / split / PARQUET_FILE))


class Format(NamedTuple):
    reader: str
    storage: Literal["parquet", "saved"]  # The second is what `save_to_disk` writes.
    columns: Callable[[Row, PlanOptions], Columns]
    settings: Callable[[Exported], str]


def _trl_columns(row: Row, options: PlanOptions) -> Columns:
    return row._asdict()


def _trl_settings(run: Exported) -> str:
    files = {split: run.parquet(split) for split in run.splits}
    evaluation = ', eval_dataset=packs["validation"]' * run.evaluates
    return f"""\
# Then: SFTTrainer(model, SFTConfig("out", **packing), train_dataset=packs["train"]{evaluation})
from datasets import load_dataset

packs = load_dataset("parquet", data_files={files!r})
packing = dict(
    dataset_kwargs={{"skip_prepare_dataset": True}},
    max_length=None,
    packing=False,
    padding_free=True,
    train_sampling_strategy="sequential",
    num_train_epochs=1,
    per_device_train_batch_size=1,
    per_device_eval_batch_size=1,
)
"""


def _llama_factory_columns(row: Row, options: PlanOptions) -> Columns:
    """The mask numbers the samples from 1. Rows come padded, as its collator pads all to eights but the positions."""
    padding = round_up(max(len(row.input_ids), options.max_length), 8) - len(row.input_ids)
    numbers = np.arange(1, len(row.seq_lengths) + 1, dtype=np.int32).repeat(row.seq_lengths)
    return {
        "input_ids": np.pad(row.input_ids, (0, padding)),
        "labels": np.pad(row.labels, (0, padding), constant_values=IGNORE_INDEX),
        "attention_mask": np.pad(numbers, (0, padding)),
        "position_ids": np.pad(row.position_ids, (0, padding)),
        # From these it makes the positions of a model with three axes. 2**32 is its mark for no media.
        "packing_params": {
            "sequence_boundaries": np.cumsum([0, *row.seq_lengths, padding]),
            "right_padding_length": padding,
            **{f"{kind}_subseq_ids": [2**32] for kind in ("image", "video", "audio")},
        },
    }


def _llama_factory_settings(run: Exported) -> str:
    # It asks for the names of datasets, and reads none.
    names = dict.fromkeys(["dataset", *["eval_dataset"] * run.evaluates], "packplan")
    settings = {
        "stage": "sft",
        "tokenized_path": str(run.folder),
        **names,
        "neat_packing": True,
        "disable_shuffling": True,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
    }
    return yaml.safe_dump(settings, sort_keys=False)


def _axolotl_columns(row: Row, options: PlanOptions) -> Columns:
    """With positions and no mask, transformers keeps the samples apart."""
    return {"input_ids": row.input_ids, "labels": row.labels, "position_ids": row.position_ids}


def _axolotl_settings(run: Exported) -> str:
    keys = {"train": "datasets", "validation": "test_datasets"}
    data = {keys[split]: [{"path": str(run.folder / split)}] for split in run.splits if split in keys}
    settings = {
        **data,
        "skip_prepare_dataset": True,
        "sequence_len": run.width,
        "sample_packing": False,
        "batch_flattening": False,
        "curriculum_sampling": True,
        "shuffle_merged_datasets": False,
        "val_set_size": 0,
        "dataloader_drop_last": False,
        "num_epochs": 1,
        "micro_batch_size": 1,
        "eval_batch_size": 1,
    }
    return yaml.safe_dump(settings, sort_keys=False)


def _bridge_columns(row: Row, options: PlanOptions) -> Columns:
    """Bridge feeds all but a sample's last token, and wants that many to be a multiple of `align`."""
    lengths, ends = row.seq_lengths, row.seq_lengths.cumsum()
    padding = -(lengths - 1) % options.align
    repeats = np.ones(len(row.input_ids), np.int64)
    repeats[ends - 1] += padding  # The last token is most often the end token, which it knows as padding.
    has_target = np.append(row.labels[1:] != IGNORE_INDEX, False)
    return {
        "input_ids": row.input_ids.repeat(repeats),
        "loss_mask": has_target.repeat(repeats).astype(np.int8),
        "seq_start_id": (np.cumsum(lengths + padding) - lengths - padding).astype(np.int32),
    }


def _bridge_settings(run: Exported) -> str:
    validation = run.parquet("validation") if run.evaluates else None
    packs, held_out = run.splits["train"], run.splits.get("validation", 0)
    return f"""\
# After your own settings, the global batch size among them:
from megatron.bridge.data.builders import GPTSFTDatasetConfig
from megatron.bridge.data.packing import PackedSequenceSpecs

cfg.dataset = GPTSFTDatasetConfig(
    seq_length={run.width},
    dataset_root={str(run.folder)!r},
    enable_offline_packing=True,
    offline_packing_specs=PackedSequenceSpecs(
        packed_sequence_size={run.width},
        packed_train_data_path={run.parquet("train")!r},
        packed_val_data_path={validation!r},
        pad_seq_to_mult={run.align},
    ),
    dataloader_type="single",  # The others shuffle.
    dataset_kwargs={{"pad_to_max_length": True}},
    do_validation={run.evaluates},
    do_test=False,
)
cfg.model.seq_length = {run.width}
cfg.model.calculate_per_token_loss = True
cfg.ddp.average_in_collective = False
cfg.train.micro_batch_size = 1
cfg.train.train_iters, left_over = divmod({packs}, cfg.train.global_batch_size)
assert not left_over, "Bridge would drop the last packs; plan with multiple_of set to the global batch size."
cfg.validation.eval_interval = None  # That loader reads the held-out packs only once, which is after the last step.
cfg.validation.eval_iters = {held_out} // (cfg.validation.eval_global_batch_size or cfg.train.global_batch_size)
"""


FORMATS = {
    "trl": Format("TRL", "parquet", _trl_columns, _trl_settings),
    "llama-factory": Format("LLaMA-Factory", "saved", _llama_factory_columns, _llama_factory_settings),
    "axolotl": Format("Axolotl", "saved", _axolotl_columns, _axolotl_settings),
    "bridge": Format("Megatron-Bridge", "parquet", _bridge_columns, _bridge_settings),
}
