import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

from packing import MixedPackedDataloader
from packing.collate import PackCollator, WeightedLossTrainer, trainer_arguments
from tests.collate.tiny_models import gradients, llama, loss_alone, random_samples
from tests.train.trainer_runs import LEARNING_RATE, STEP, nine_packs, train

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


def trained_sample_by_sample(packs, per_sample):
    model = llama()
    for start in range(0, len(packs), STEP):
        samples = [sample for pack in packs[start : start + STEP] for sample in pack]
        steps = gradients(model, loss_alone(model, samples, per_sample))
        for parameter, gradient in zip(model.parameters(), steps, strict=True):
            parameter.data -= LEARNING_RATE * gradient
    return model.state_dict()


def test_a_trainer_with_default_arguments_trains_and_the_loss_falls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples = random_samples([9, 5, 12, 7])
    model = llama()
    before = loss_alone(model, samples).item()
    Trainer(model, train_dataset=MixedPackedDataloader([samples], [30], 24), data_collator=PackCollator()).train()
    assert loss_alone(model.cpu(), samples).item() < before - 0.05


def test_a_default_trainer_strips_nothing_from_a_pack(tmp_path):
    samples = [{"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1]}, {"input_ids": [4, 5]}]
    dataset = MixedPackedDataloader([samples], [1], 8, dataset_sampling="sequential")
    (batch,) = Trainer(llama(), TrainingArguments(str(tmp_path)), PackCollator(), dataset).get_train_dataloader()
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1]]
    assert batch["labels"].tolist() == [[-100, -100, 3, -100, 5]]


@pytest.mark.parametrize(
    ("trainer_class", "weighting"),
    [(Trainer, "token"), (WeightedLossTrainer, "token"), (WeightedLossTrainer, "sample")],
)
def test_following_the_plan_gives_the_weights_of_training_sample_by_sample(tmp_path, trainer_class, weighting):
    trainer, packs = train(tmp_path, trainer_class, weighting), list(nine_packs())
    assert (len(packs), trainer.state.global_step) == (9, 3)
    assert_close(trainer.model.state_dict(), trained_sample_by_sample(packs, weighting == "sample"))
    expected = loss_alone(trainer.model, packs[1], weighting == "sample").item()
    assert trainer.evaluate([packs[1]])["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_two_ranks_weigh_the_samples_of_a_whole_step_and_report_the_remainder(tmp_path):
    def start(rank):
        place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        command = [sys.executable, "-m", "tests.train.trainer_runs", str(tmp_path)]
        with (tmp_path / f"{rank}.log").open("w") as log:
            return subprocess.Popen(command, env=os.environ | place, cwd=Path(__file__).parents[2], stderr=log)

    ranks = [start(0), start(1)]
    try:
        codes = [rank.wait(timeout=300) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    log = (tmp_path / "0.log").read_text()
    assert codes == [0, 0], log
    assert "the last 1 of 9 packs are left out" in log
    assert_close(torch.load(tmp_path / "0.pt"), trained_sample_by_sample(list(nine_packs())[:8], per_sample=True))


def test_a_step_that_the_ranks_cannot_share_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ValueError, match="give a multiple of 4"):
        trainer_arguments(range(12), global_batch_size=6)
    with pytest.raises(ValueError, match="3 packs for 4 ranks"):
        trainer_arguments(range(3))


def test_one_process_with_several_gpus_is_told_to_start_one_for_each(tmp_path, monkeypatch):
    arguments = TrainingArguments(str(tmp_path), use_cpu=True)
    arguments._n_gpu = 2
    with pytest.raises(ValueError, match=r"DataParallel.*torchrun"):
        WeightedLossTrainer(llama(), arguments)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    with pytest.warns(UserWarning, match=r"DataParallel.*torchrun"):
        PackCollator()
    monkeypatch.setenv("LOCAL_RANK", "0")
    with warnings.catch_warnings(action="error"):
        PackCollator()
