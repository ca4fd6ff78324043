"""Data that a model cannot read is refused before the first step: another tokenizer's ids, or too many positions."""

import copy
import json
import re
import shutil

import peft
import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from packing import MixedPackedDataloader, PackCollator, PackTrainer
from packing.cli import main
from tests.collate.tiny_models import gpt2, llama, random_samples
from tests.train.architectures import causal, llava
from tests.train.trainer_runs import arguments

WORDS = ["<end>", "one", "two", "three", "four", "five"]
load = transformers.AutoModelForCausalLM.from_pretrained


def word_tokenizer(words=WORDS, added=()):
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<end>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.add_tokens(list(added))
    return tokenizer


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def recipe(tmp_path):
    def of(tokenizer, rows=({"text": "one two three <a> four five"}, {"text": "five four two"}), **keys):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return {"tokenizer": tokenizer, "max_length": 64, "sources": [str(tmp_path / "rows.jsonl")]} | keys

    return of


@pytest.fixture
def data(recipe):
    return lambda *args, **keys: MixedPackedDataloader.from_recipe(recipe(*args, **keys))


@pytest.fixture
def pretrained(tmp_path):
    return saved(tmp_path / "model", causal("llama", vocab_size=300), word_tokenizer())


@pytest.fixture
def refused(tmp_path):
    def check(model, dataset, told):
        for start in [
            lambda: PackCollator.for_model(model, dataset),
            lambda: PackTrainer(model, arguments(tmp_path), train_dataset=dataset, check_isolation=False),
            lambda: PackTrainer(model, arguments(tmp_path), None, packs_of([4, 5]), {"held": dataset}),
            lambda: PackTrainer(model, arguments(tmp_path), train_dataset=packs_of([4, 5])).evaluate(dataset),
        ]:
            with pytest.raises(ValueError, match=told):
                start()

    return check


@pytest.fixture
def trains(tmp_path):
    def check(model, dataset):
        PackCollator.for_model(model, dataset)
        return PackTrainer(model, arguments(tmp_path), train_dataset=dataset).train().training_loss > 0

    return check


def packs_of(lengths, max_length=64, **options):
    return MixedPackedDataloader([random_samples(lengths)], [1], max_length, **options)


@pytest.mark.parametrize(
    "wrap",
    [copy.deepcopy, lambda model: peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))],
    ids=["a copy", "LoRA"],
)
def test_bytes_for_a_pretrained_model_is_refused_and_the_remedy_works(data, pretrained, refused, trains, wrap):
    refused(wrap(load(pretrained)), data("bytes"), f"'bytes'.*'{pretrained}'.*`tokenizer: {pretrained}`")
    assert trains(wrap(load(pretrained)), data(pretrained))


def test_a_built_folder_knows_its_vocabulary_without_the_tokenizer(tmp_path, recipe, pretrained, refused, trains):
    def built(name, tokenizer):
        (tmp_path / "mix.yaml").write_text(json.dumps(recipe(saved(tmp_path / name, tokenizer))))
        assert not main(["build", str(tmp_path / "mix.yaml"), "-o", str(tmp_path / f"{name}-plan")])
        shutil.rmtree(tmp_path / name)
        return MixedPackedDataloader.from_recipe(tmp_path / f"{name}-plan")

    other = word_tokenizer(["<end>", *WORDS[:0:-1]])
    refused(load(pretrained), built("other", other), f"other'.*'{pretrained}'.*'one' is 1 to the model, and 5 in")
    assert trains(load(pretrained), built("same", word_tokenizer()))
    assert trains(load(pretrained), built("extended", word_tokenizer(added=["<a>"])))
    assert trains(load(saved(tmp_path / "changed", load(pretrained), other)), built("wanted", other))


def test_added_tokens_need_embeddings_and_must_not_clash(tmp_path, data, refused, trains):
    model = load(saved(tmp_path / "base", causal("llama", vocab_size=6), word_tokenizer()))
    dataset = data(saved(tmp_path / "more", word_tokenizer(added=["<a>", "<b>"])))
    with pytest.raises(ValueError, match=r"more'.*token id 6.*base' has only 6 .*resize_token_embeddings\(7\)"):
        PackTrainer(model, arguments(tmp_path), train_dataset=dataset)
    model.resize_token_embeddings(7)
    assert trains(model, dataset)
    assert trains(load(saved(tmp_path / "chat", llama(), word_tokenizer(added=["<c>"]))), dataset)
    swapped = load(saved(tmp_path / "swapped", llama(), word_tokenizer(added=["<b>", "<a>"])))
    refused(swapped, dataset, "'<b>' is 6 to the model, and 7 in the data")


def test_a_new_model_trains_on_bytes_and_goes_on_from_its_checkpoint(tmp_path, data, pretrained, refused, trains):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(pretrained))
    assert trains(model, data("bytes"))
    assert trains(load(saved(tmp_path / "checkpoint", model)), data("bytes"))
    refused(llama(), data("bytes"), "'bytes', has the token id 256, and LlamaForCausalLM has only 64 embeddings")


def test_bytes_for_a_large_vocabulary_is_refused_even_without_its_tokenizer(tmp_path, data, refused, trains):
    model = load(saved(tmp_path / "bare", causal("llama", vocab_size=2000)))
    refused(model, data("bytes"), r"'bytes'.*bare'.*2,000 embeddings.*resize_token_embeddings\(512\)")
    model.resize_token_embeddings(512)
    assert trains(model, data("bytes"))


def test_the_collator_refuses_what_only_a_batch_can_show():
    collator = PackCollator.for_model(rotary(), align=32)
    assert collator([{"input_ids": [63] * 16}] * 2)["input_ids"].shape == (1, 64)
    with pytest.raises(ValueError, match="token id 64, and the model has only 64 embeddings"):
        collator([{"input_ids": [1, 64]}])
    with pytest.raises(ValueError, match=r"17 tokens.*only 16 positions"):
        collator([{"input_ids": [1] * 17}])


def rotary(**rope):
    return causal("llama", max_position_embeddings=16, rope_parameters={"rope_theta": 100.0} | rope)


def short_llava():
    model = llava()
    model.config.text_config.max_position_embeddings = 16
    return model


@pytest.mark.parametrize("make", [lambda: gpt2(positions=16), rotary, short_llava])
def test_a_sample_may_not_outrun_the_positions_but_a_pack_may(make, refused, trains):
    lengths = [16] * 30 + [17, 20]
    refused(make(), packs_of(lengths), "20 tokens.*only 16 positions.*max_length=16.*oversize_policy='drop'")
    refused(make(), packs_of(lengths, 16), "20 tokens")
    assert trains(make(), packs_of([16, 16, 17], 16, oversize_policy="drop"))
    assert trains(make(), packs_of([16] * 4))


def test_the_remedies_for_a_recipes_documents_work(tmp_path, data, trains):
    folder, rows = saved(tmp_path / "short", rotary(), word_tokenizer()), [{"text": "one two " * 15}]
    with pytest.raises(ValueError, match="max_length=16") as error:
        PackCollator.for_model(load(folder), data(folder, rows))
    split = data(folder, rows, max_length=16)
    assert split.plan.totals.tokens == 31
    assert trains(load(folder), split)
    needed = int(re.search(r"max_position_embeddings=(\d+)", str(error.value))[1])
    assert trains(load(folder, max_position_embeddings=needed), data(folder, rows))


@pytest.mark.parametrize(
    ("rope", "limit"),
    [
        ({"rope_type": "linear", "factor": 2.0}, 32),
        ({"rope_type": "dynamic", "factor": 2.0}, 32),
        ({"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 8}, 24),
        (
            {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8}
            | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
            16,
        ),
    ],
)
def test_rope_scaling_counts(rope, limit):
    with pytest.raises(ValueError, match=f"only {limit} positions"):
        PackCollator.for_model(rotary(**rope), packs_of([limit + 1]))
    assert PackCollator.for_model(rotary(**rope), packs_of([5, 5, 5])).positions.limit == limit


def test_a_model_without_a_limit_takes_any_length():
    dataset = packs_of([5, 3000], 4096, max_samples=1, dataset_sampling="sequential")
    assert PackCollator.for_model(causal("bloom"), dataset)([dataset[1]])["input_ids"].shape == (1, 3000)


def test_the_sequences_of_a_pair_count_one_by_one(data):
    def pairs(length):
        return MixedPackedDataloader([[{"sequences": random_samples([16, length])}]], [1], 64)

    PackCollator.for_model(rotary(), pairs(16))
    with pytest.raises(ValueError, match="17 tokens"):
        PackCollator.for_model(rotary(), pairs(17))
    stored = data("bytes", [{"prompt": "one", "chosen": "two", "rejected": "three"}], max_length=128, task="preference")
    longest = max(len(sequence["input_ids"]) for sequence in stored[0][0]["sequences"])
    PackCollator.for_model(causal("llama", vocab_size=300, max_position_embeddings=longest), stored)
    with pytest.raises(ValueError, match=f"{longest} tokens"):
        PackCollator.for_model(causal("llama", vocab_size=300, max_position_embeddings=longest - 1), stored)
