import peft
import pytest
from torch.testing import assert_close
from trl import SFTConfig, SFTTrainer

from packing import MixedPackedDataloader, PackTrainer, trainer_arguments, use_packed_attention
from tests.collate.tiny_models import llama
from tests.prepare.tokenize.processors import byte_tokenizer
from tests.train.architectures import image_sample
from tests.train.trainer_runs import DESCENT, STEP, arguments, nine_packs


def with_lora():
    return peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))


def losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("packed_attention", [True, False])
def test_sft_trainer_with_lora_has_the_pack_trainers_losses(tmp_path, packed_attention):
    dataset, model = nine_packs(), with_lora()
    ours = PackTrainer(with_lora(), arguments(tmp_path, logging_steps=1), None, dataset, global_batch_size=STEP)
    if packed_attention:
        assert use_packed_attention(model)
    order = trainer_arguments(dataset, global_batch_size=STEP)
    config = SFTConfig(
        str(tmp_path), max_length=None, padding_free=True, bf16=False, logging_steps=1, **DESCENT, **order
    )
    tokenizer = byte_tokenizer(eos_token="!", pad_token="!")
    theirs = SFTTrainer(model, config, train_dataset=dataset.to_hf(), processing_class=tokenizer)
    expected = losses(ours)
    assert len(expected) == 3
    assert losses(theirs) == pytest.approx(expected, rel=1e-5)
    assert_close(theirs.model.state_dict(), ours.model.state_dict())


def test_a_row_holds_a_pack():
    samples = [{"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1]}, {"input_ids": [4, 5]}]
    rows = MixedPackedDataloader([samples], [300], 5, dataset_sampling="sequential").to_hf()
    assert len(rows) == 300
    assert rows[299] == {"input_ids": [1, 2, 3, 4, 5], "labels": [-100, -100, 3, -100, 5], "seq_lengths": [3, 2]}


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
        MixedPackedDataloader([[sample]], [1], 16).to_hf()
