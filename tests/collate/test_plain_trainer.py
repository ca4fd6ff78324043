"""A collator inside a plain Trainer, which would train wrongly on some of its batches."""

import pickle

import pytest
from transformers import Trainer, TrainingArguments

from packing import InputProcessor, PackCollator, weighted_loss
from tests.collate.tiny_models import llama

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")
TEXT = {"input_ids": [1, 2, 3, 4]}
WEIGHTED = TEXT | {"loss_weights": [0.0, 0.2, 0.2, 1.0]}
PAIR = {"sequences": [TEXT, {"input_ids": [1, 2, 5]}]}


def trainer_of(folder, collator, sample, kind=Trainer, **options):
    arguments = TrainingArguments(str(folder), use_cpu=True, max_steps=1, save_strategy="no", **options)
    return kind(llama(), arguments, collator, [[sample, sample]] * 2)


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        return weighted_loss(model(**inputs).logits, inputs)


@pytest.mark.parametrize("collator", [PackCollator(), InputProcessor()], ids=type)
@pytest.mark.parametrize(("sample", "told"), [(WEIGHTED, "which Trainer would ignore"), (PAIR, "the rejected too")])
def test_trainers_own_loss_gets_neither_weights_nor_pairs(tmp_path, collator, sample, told):
    with pytest.raises(ValueError, match=told):
        trainer_of(tmp_path, collator, sample).train()
    assert trainer_of(tmp_path, collator, sample, OwnLoss).train().global_step == 1
    assert trainer_of(tmp_path, collator, TEXT).train().global_step == 1
    assert "input_ids" in collator([[sample]])


def test_a_forked_worker_refuses_too(tmp_path):
    with pytest.raises(ValueError, match="which Trainer would ignore"):
        trainer_of(tmp_path, PackCollator(), WEIGHTED, dataloader_num_workers=1).train()


@pytest.mark.parametrize(
    "collate", [PackCollator(), InputProcessor(), lambda _: pickle.dumps(PackCollator())], ids=type
)
def test_data_parallel_gets_no_packed_row(tmp_path, collate):
    trainer = trainer_of(tmp_path, collate, TEXT)
    trainer.args._n_gpu = 2
    with pytest.raises(ValueError, match=r"DataParallel.*torchrun"):
        trainer.train()
