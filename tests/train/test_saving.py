import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from packing import PackTrainer
from tests.train.architectures import causal
from tests.train.trainer_runs import arguments, nine_packs

SMALL_STEPS = {"optim": "adamw_torch", "learning_rate": 1e-4}  # Below half of bfloat16's spacing at most weights.


@pytest.fixture(autouse=True)
def on_a_cpu_with_bfloat16(monkeypatch):
    monkeypatch.setattr("packing.train.trainer.has_bfloat16", lambda device: True)


def coarse(dtype=torch.bfloat16):
    return causal("llama", tie_word_embeddings=True).to(dtype)


def trained(folder, model, resume=None, options=None, **settings):
    trainer = PackTrainer(model, arguments(folder, **SMALL_STEPS | settings), None, nine_packs(), **options or {})
    trainer.train(resume)
    return trainer


def moved(model, dtype=torch.bfloat16):
    return torch.cat([(a - b).flatten() for a, b in zip(model.parameters(), coarse(dtype).parameters(), strict=True)])


@pytest.mark.parametrize(("dtype", "bf16"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, False)])
def test_a_16_bit_model_learns_what_a_float32_one_does(tmp_path, dtype, bf16):
    found = moved(trained(tmp_path, coarse(dtype), bf16=bf16).model, dtype)
    expected = moved(trained(tmp_path, coarse(dtype).float()).model, dtype)
    assert (found - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_forward_pass_stays_in_bfloat16_where_the_device_has_that(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr("packing.train.trainer.has_bfloat16", lambda device: dtype == torch.bfloat16)
    trainer, seen = PackTrainer(coarse(), arguments(tmp_path, max_steps=1), None, nine_packs(), nine_packs()), set()
    trainer.model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    trainer.train(), trainer.evaluate()
    assert seen == {dtype}


def test_pure_bfloat16_has_to_be_asked_for(tmp_path):
    model = trained(tmp_path, coarse(), options={"float32_weights": False}).model
    assert model.dtype == torch.bfloat16
    assert (moved(model) == 0).float().mean() > 0.5


def test_it_saves_as_it_was_loaded_and_resumes_exactly(tmp_path):
    trainer = trained(tmp_path, coarse(), save_strategy="steps", save_steps=4)
    trainer.save_model(tmp_path / "model")
    saved = load_file(tmp_path / "model/model.safetensors")
    assert len(saved) == len(list(trainer.model.parameters()))  # Tied weights are there once.
    assert_close(saved, {name: trainer.model.state_dict()[name].bfloat16() for name in saved}, atol=0, rtol=0)
    for folder in "model", "checkpoint-4":
        assert json.loads((tmp_path / folder / "config.json").read_text())["dtype"] == "bfloat16"
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    assert loaded.dtype == torch.bfloat16
    resumed = trained(tmp_path, coarse(), str(tmp_path / "checkpoint-4"))
    assert_close(resumed.model.state_dict(), trainer.model.state_dict(), atol=0, rtol=0)


def test_frozen_weights_stay_small_and_the_model_still_generates(tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], modules_to_save=["norm", "down_proj"])
    model = trained(tmp_path, peft.get_peft_model(coarse(), config), max_steps=2).model
    assert {(each.requires_grad, each.dtype) for each in model.parameters()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    assert model.generate(input_ids=torch.tensor([[3, 4]]), min_new_tokens=2, max_new_tokens=2).shape == (1, 4)


def test_a_model_from_model_init_is_widened_too(tmp_path):
    assert trained(tmp_path, None, options={"model_init": lambda: coarse()}, max_steps=1).model.dtype == torch.float32


def test_a_second_trainer_of_the_same_model_still_saves_it_as_it_was_loaded(tmp_path):
    model = trained(tmp_path, coarse(), max_steps=1).model
    PackTrainer(model, arguments(tmp_path), None, nine_packs()).save_model(tmp_path / "model")
    assert {each.dtype for each in load_file(tmp_path / "model/model.safetensors").values()} == {torch.bfloat16}
