import pytest
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

from packing import MixedPackedDataloader, PackCollator, PackTrainer, trainer_arguments
from tests.collate.tiny_models import llama, loss_alone, random_samples
from tests.train.trainer_runs import arguments, nine_packs, steps_of, train, trained_sample_by_sample

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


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


def test_following_the_plan_gives_the_weights_of_training_sample_by_sample(tmp_path):
    trainer, packs = train(tmp_path, nine_packs()), list(nine_packs())
    assert (len(packs), trainer.state.global_step) == (9, 3)
    assert_close(trainer.model.state_dict(), trained_sample_by_sample(steps_of(packs)))
    expected = loss_alone(trainer.model, packs[1]).item()
    assert trainer.evaluate([packs[1]])["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_epochs_beside_trainer_arguments_are_an_error_or_are_followed(tmp_path):
    in_order = trainer_arguments(nine_packs(), global_batch_size=9)
    with pytest.raises(TypeError, match="num_train_epochs"):
        arguments(tmp_path, num_train_epochs=3, **in_order)
    args = arguments(tmp_path, **in_order | {"num_train_epochs": 3})
    assert Trainer(llama(), args, PackCollator(), nine_packs()).train().global_step == 3


def test_a_step_that_the_ranks_cannot_share_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ValueError, match="give a multiple of 4"):
        trainer_arguments(range(12), global_batch_size=6)
    with pytest.raises(ValueError, match=r"4 ranks cannot share 3 packs.*multiple_of=4"):
        trainer_arguments(range(3))


def test_one_process_with_several_gpus_is_told_to_start_one_for_each(tmp_path):
    args = arguments(tmp_path)
    args._n_gpu = 2
    with pytest.raises(ValueError, match=r"DataParallel.*torchrun"):
        PackTrainer(llama(), args)
