import peft
import pytest
from torch.testing import assert_close
from trl import SFTConfig, SFTTrainer

from packing import PackTrainer, trainer_arguments, use_packed_attention
from tests.collate.tiny_models import llama
from tests.prepare.tokenize.processors import byte_tokenizer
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
