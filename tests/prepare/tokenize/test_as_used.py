"""A folder that is saved from a store, and loaded without packplan, gives the ids that were trained on."""

import shutil

import pytest
import transformers
from PIL import Image

from packing.prepare import TokenStore
from packing.prepare.tokenize.as_used import as_used
from packing.pretrained.facts import CHATML
from tests.prepare.support import GPT2, SMOLLM, SMOLVLM, chat, picture, prepare, recent_loaders
from tests.prepare.tokenize.processors import saved_processor

CHAT = chat("¿Qué?", "日本語", "And?", "That.")
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {}}}]


def reloaded(store, folder, loader=transformers.AutoTokenizer):
    as_used(store).load().save_pretrained(folder / "saved")
    transformers.LlamaConfig().save_pretrained(folder / "saved")  # A model's type can choose the tokenizer's class.
    return loader.from_pretrained(folder / "saved")


@pytest.mark.parametrize(
    ("options", "stops"),
    [
        ({}, ["<|im_end|>", "<|endoftext|>"]),
        ({"tokenizer": SMOLLM, "chat_template": "chatml"}, ["<|im_end|>"]),
        ({"tokenizer": SMOLLM, "chat_template": "chatml", "stop_tokens": [0]}, ["<|im_end|>", "<|endoftext|>"]),
        ({"tokenizer": GPT2, "chat_template": "chatml"}, ["<|endoftext|>"]),
    ],
)
def test_a_training_chat_gets_its_ids_and_generation_stops_where_its_answers_end(tmp_path, options, stops):
    store = prepare(tmp_path, [CHAT | {"tools": TOOLS}], **options)
    tokenizer = reloaded(store, tmp_path)
    ids = store[0]["input_ids"].tolist()
    assert tokenizer.apply_chat_template(CHAT["messages"], tools=TOOLS)["input_ids"] == ids
    prompt = tokenizer.apply_chat_template(CHAT["messages"][:3], tools=TOOLS, add_generation_prompt=True)["input_ids"]
    assert tokenizer.decode(ids[len(prompt) :]).startswith("That.")
    assert tokenizer.convert_ids_to_tokens(as_used(store).stop_token_ids) == stops


def test_template_arguments_become_defaults(tmp_path):
    template = "\n {{ mood.name }} {{ loud }} {{ eos_token }}" + CHATML
    arguments = {"mood": {"name": 'it\'s "é"\n%}'}, "loud": False, "eos_token": "<|pad|>"}
    store = prepare(tmp_path, [CHAT], chat_template=template, template_args=arguments)
    tokenizer = reloaded(store, tmp_path)
    assert tokenizer.apply_chat_template(CHAT["messages"])["input_ids"] == store[0]["input_ids"].tolist()
    assert " True " in tokenizer.apply_chat_template(CHAT["messages"], loud=True, tokenize=False)


def test_only_what_shaped_a_sources_samples_is_compared(tmp_path):
    documents = as_used(prepare(tmp_path, [{"text": "a"}], tokenizer=SMOLLM))
    own, chatml = (as_used(prepare(tmp_path, [CHAT], tokenizer=SMOLLM, chat_template=t)) for t in (None, "chatml"))
    assert (documents.chat_template, documents.processor, documents.stop_token_ids) == (None, None, [2])
    assert documents.vocabulary == own.vocabulary
    assert own.chat_template != chatml.chat_template == {"default": documents.load(chatml).chat_template}
    assert as_used(prepare(tmp_path, [{"input_ids": [1, 2]}])) is None


@recent_loaders
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (SMOLVLM, {"processor_args": {"do_image_splitting": False}}),
        (SMOLVLM, {"processor_args": {"do_image_splitting": False}, "chat_template": "chatml"}),
        ("gemma3", {}),
    ],
)
def test_a_processor_keeps_its_settings_wherever_the_model_has_gone(tmp_path, model, options):
    name = model if model == SMOLVLM else saved_processor(model, tmp_path)
    file = picture(tmp_path / "a.png", (90, 40))
    question = [{"type": "image", "image": str(file)}, {"type": "text", "text": "What?"}]
    row = chat(question, [{"type": "text", "text": "A cat."}])
    store = TokenStore(prepare(tmp_path, [row], tokenizer=name, **options).copy_to(tmp_path / "copy").folder)
    if model != SMOLVLM:
        shutil.rmtree(name)
    processor = reloaded(store, tmp_path, transformers.AutoProcessor)
    question[0]["image"] = Image.open(file)
    made = processor.apply_chat_template(row["messages"], tokenize=True, return_dict=True, return_tensors="np")
    assert made["input_ids"][0].tolist() == store[0]["input_ids"].tolist()
    assert (made["pixel_values"] == store[0]["pixel_values"]).all()
