"""A newcomer who follows the manual ends with a model that has visibly learnt."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from packing import MixedPackedDataloader, PackCollator, PackTrainer
from tests.test_docs import ROOT, beside_the_examples, blocks  # noqa: F401

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def loss_on(model, dataset):
    with torch.no_grad():
        losses = [model(**PackCollator()([[sample]])).loss for sample in dataset[0]]
    return sum(losses) / len(losses)


def test_the_quick_start():
    names = {}
    exec(next(code for code in blocks(ROOT / "README.md", "python") if "PackTrainer(" in code), names)
    assert loss_on(names["model"], names["dataset"]) < 0.5 * math.log(names["model"].config.vocab_size)


def test_the_tutorial_with_a_pretrained_model():
    train, validation = (
        MixedPackedDataloader.from_recipe("examples/tutorial.yaml", split, tokenizer=MODEL, max_length=256)
        for split in ("train", "validation")
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    before = loss_on(model, validation)
    trainer = PackTrainer(model, TrainingArguments("out", learning_rate=2e-4, max_steps=12), train_dataset=train)
    trainer.train()
    trainer.save_model("out/model")

    saved, first = (AutoModelForCausalLM.from_pretrained(name) for name in ("out/model", MODEL))
    assert saved.dtype == first.dtype == torch.bfloat16
    print(f"loss {before:.2f} -> {(after := loss_on(saved, validation)):.2f}")
    assert after < 0.7 * before
    tokenizer, chat = AutoTokenizer.from_pretrained("out/model"), [{"role": "user", "content": "What is 12 + 30?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert saved.generate(**prompt, max_new_tokens=60)[0, -1] == tokenizer.convert_tokens_to_ids("<|im_end|>")
