"""A saved folder is asked as it was trained, by those who do not have packplan."""

import json

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor, AutoTokenizer, GenerationConfig

from packing import MixedPackedDataloader, PackTrainer
from packing.cli import main
from tests.collate.tiny_models import vision_language
from tests.prepare.support import SMOLVLM, chat, picture, recent_loaders
from tests.train.architectures import causal
from tests.train.trainer_runs import arguments, nine_packs

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
ORIGINAL = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}<|endoftext|>{% endfor %}"


@pytest.fixture
def recipe(tmp_path):
    """Its tokenizer has a template of its own, which the recipe replaces."""
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": CHAT}))
    keys = {"tokenizer": "bytes", "max_length": 64, "sources": [{"path": str(tmp_path / "chats.jsonl"), "epochs": 60}]}
    tokenizer = MixedPackedDataloader.from_recipe(keys).processing_class
    tokenizer.chat_template, tokenizer.eos_token = ORIGINAL, "<|endoftext|>"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    return keys | {"tokenizer": str(tmp_path / "tokenizer"), "chat_template": "chatml"}


def rendered(folder, turns=CHAT, **options):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(turns, return_dict=False, **options)


@pytest.mark.parametrize("given", [False, True], ids=["by default", "given the model's tokenizer"])
def test_every_saved_folder_renders_the_training_ids_and_stops(tmp_path, recipe, given):
    (tmp_path / "mix.yaml").write_text(json.dumps(recipe))
    assert main(["build", str(tmp_path / "mix.yaml"), "-o", str(tmp_path / "plan")]) == 0
    original = AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    (tmp_path / "tokenizer").rename(tmp_path / "gone")
    dataset = MixedPackedDataloader.from_recipe(tmp_path / "plan")
    args = arguments(tmp_path, optim="adamw_torch", learning_rate=0.02, save_strategy="epoch")
    trainer = PackTrainer(causal("llama", vocab_size=512), args, None, dataset, None, original if given else None)
    trainer.train()
    trainer.save_model(tmp_path / "model")
    ids = dataset[0][0]["input_ids"].tolist()
    for folder in tmp_path / "model", *tmp_path.glob("checkpoint-*"):
        assert rendered(folder)[: len(ids)] == ids
        prompt = torch.tensor([rendered(folder, CHAT[:1], add_generation_prompt=True)])
        answer = AutoModelForCausalLM.from_pretrained(folder).generate(prompt, max_new_tokens=9)[0, prompt.shape[1] :]
        assert original.decode(answer) == "Yo<|im_end|>"
    assert original.chat_template == ORIGINAL


def test_an_adapters_folder_has_the_stop_token_too(tmp_path, recipe):
    model = peft.get_peft_model(causal("llama", vocab_size=512), peft.LoraConfig(target_modules=["q_proj"]))
    dataset = MixedPackedDataloader.from_recipe(recipe)
    PackTrainer(model, arguments(tmp_path), None, dataset).save_model(tmp_path / "adapter")
    stop = dataset.processing_class.convert_tokens_to_ids("<|im_end|>")
    assert stop in GenerationConfig.from_pretrained(tmp_path / "adapter").eos_token_id


def test_where_sources_disagree_the_user_chooses_before_training(tmp_path, recipe):
    (source,) = recipe.pop("sources")
    sources = [source | {"name": "a", "chat_template": recipe.pop("chat_template")}, source | {"name": "b"}]
    dataset, model = MixedPackedDataloader.from_recipe(recipe | {"sources": sources}), causal("llama", vocab_size=512)
    with pytest.raises(ValueError, match=r"'a' and 'b' use different chat templates.*processing_class_of\('b'\)"):
        PackTrainer(model, arguments(tmp_path), None, dataset)
    for name, store in zip("ab", dataset.datasets, strict=True):
        chosen, ids = dataset.processing_class_of(name), store[0]["input_ids"].tolist()
        PackTrainer(model, arguments(tmp_path), None, dataset, processing_class=chosen).save_model(tmp_path / name)
        assert rendered(tmp_path / name)[: len(ids)] == ids


@recent_loaders
def test_a_processor_is_saved_with_the_settings_that_were_used(tmp_path):
    question = [{"type": "image", "image": str(picture(tmp_path / "a.png", (90, 40)))}, {"type": "text", "text": "?"}]
    row = chat(question, [{"type": "text", "text": "A cat."}])
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    keys = {"tokenizer": SMOLVLM, "max_length": 256, "processor_args": {"do_image_splitting": False}}
    dataset = MixedPackedDataloader.from_recipe(keys | {"sources": [str(tmp_path / "a.jsonl")]})
    config = AutoConfig.from_pretrained(SMOLVLM)
    config.text_config.update({"num_hidden_layers": 1, "hidden_size": 18, "intermediate_size": 8})
    config.vision_config.update({"num_hidden_layers": 1, "hidden_size": 12, "intermediate_size": 8})
    given, model = AutoProcessor.from_pretrained(SMOLVLM), vision_language(config)
    trainer = PackTrainer(model, arguments(tmp_path), None, dataset, None, given, check_isolation=False)
    trainer.train()
    trainer.save_model(tmp_path / "model")
    saved = AutoProcessor.from_pretrained(tmp_path / "model")
    assert saved.apply_chat_template(row["messages"], tokenize=True)[0] == dataset[0][0]["input_ids"].tolist()


def test_datasets_of_ones_own_have_none():
    assert nine_packs().processing_class is None
