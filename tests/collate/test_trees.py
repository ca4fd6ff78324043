"""A tree gives what the same sequences give side by side, in fewer positions."""

import copy
import pickle
import random

import peft
import pytest
import torch
from torch.testing import assert_close

from packing import PackCollator, sequence_logprobs, unpack, use_packed_attention
from packing.samples import Pack
from tests.collate.tiny_models import gpt2, gradients, llama
from tests.train.architectures import causal, gemma3, image_sample, llava, qwen2_vl, recent_masks

CLOSE = {"atol": 5e-5, "rtol": 1e-4}
PAIR = {"sequences": [{"input_ids": [3, 4, 5, 6, 7]}, {"input_ids": [3, 4, 5, 8]}]}


def random_forest(seed):
    """Each sequence goes on from any point of an earlier one, which makes copies, prefixes and new roots too."""
    draw, sequences = random.Random(seed), [[]]
    for _ in range(draw.randint(3, 9)):
        stem = draw.choice(sequences)
        stem = stem[: draw.choice([len(stem), draw.randint(0, len(stem))])]
        sequences.append(stem + draw.choices(range(3, 50), k=draw.choice([0, 1, 2, 7])) or [3, 4])
    sequences.append([*sequences[-1][:-1], 50, 51])
    sequences.append([*sequences[-1], 52])

    def sample(ids):
        mask = [draw.random() < 0.7 for _ in ids]
        return {"input_ids": ids, "loss_mask": mask, "advantages": [draw.gauss(0, 1) for _ in ids]}

    samples = list(map(sample, sequences[1:]))
    return [*samples[:-2], {"sequences": samples[-2:]}]


def assert_same_as_flat(model, own, pack):
    tree = PackCollator.for_model(model, [pack], share_prefixes=True)([pack])
    flat = PackCollator.for_model(own, [pack])([pack])
    results = []
    for each, batch in (model, tree), (own, flat):
        logits = each(**{key: value for key, value in batch.items() if key != "labels"}).logits
        logprobs = sequence_logprobs(logits, batch, per_token=True)
        loss = (logprobs * batch.get("advantages", 1)).sum() / 10
        weights = [parameter for parameter in each.parameters() if parameter.requires_grad]
        values = [unpack(value, batch) for value in (logits, logprobs, batch["input_ids"], batch["labels"])]
        results.append([values, sequence_logprobs(logits, batch), torch.autograd.grad(loss, weights)])
    assert_close(*results, **CLOSE)
    assert tree["input_ids"].numel() < flat["input_ids"].numel()
    return tree


def twins(model):
    own = copy.deepcopy(model)
    if model.config.model_type in ("lfm2", "qwen3_5_text"):
        use_packed_attention(own)
    return model, own


@pytest.fixture(scope="module")
def collator():
    return PackCollator.for_model(llama(), share_prefixes=True)


@pytest.mark.parametrize("seed", range(50))
def test_each_prefix_stands_once_and_every_sequence_comes_back(collator, seed):
    pack = random_forest(seed)
    batch, flat = collator([pack]), PackCollator()([pack])
    sequences = [tuple(ids.tolist()) for ids in unpack(flat["input_ids"], flat)]
    assert batch["input_ids"].shape[1] == len({ids[:n] for ids in sequences for n in range(1, len(ids) + 1)})
    for key in "input_ids", "position_ids", "labels", "advantages":
        assert_close(unpack(batch[key], batch), unpack(flat[key], flat))
    assert_close(batch["sample_index"], flat["sample_index"])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: causal("llama"), id="grouped queries"),
        pytest.param(lambda: gpt2("eager"), id="learnt positions"),
        pytest.param(lambda: causal("mistral"), id="window"),
        pytest.param(lambda: causal("gemma2", "eager"), id="soft cap"),
        pytest.param(lambda: causal("gpt_oss", "eager"), id="sinks"),
        pytest.param(lambda: causal("llama4_text"), id="chunks", marks=recent_masks),
        pytest.param(lambda: causal("lfm2"), id="convolution"),
        pytest.param(lambda: causal("qwen3_5_text"), id="recurrence"),
    ],
)
def test_logits_and_gradients_on_random_trees_are_those_without_sharing(make, seed):
    assert_same_as_flat(*twins(make()), random_forest(seed))


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_models_own_loss_with_weights_lora_and_checkpointing(reentrant):
    model, own = twins(peft.get_peft_model(causal("lfm2"), peft.LoraConfig(target_modules="all-linear")))
    for each, shares in (model, True), (own, False):
        collator = PackCollator.for_model(each, share_prefixes=shares, loss_weighting="sample")
        each.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        each(**pickle.loads(pickle.dumps(collator([random_forest(1)])))).loss.backward()
    assert_close(*([p.grad for p in each.parameters() if p.requires_grad] for each in (model, own)), **CLOSE)


@pytest.mark.parametrize("make", [llava, qwen2_vl])
def test_an_image_in_a_shared_prompt_is_encoded_once_and_another_image_is_not_shared(make):
    one, other = (image_sample(seed, grid=make is qwen2_vl, text=6) | {"labels": None} for seed in (0, 1))
    rejected = one | {"input_ids": [*one["input_ids"][:7], 9, 9], "pixel_values": one["pixel_values"].clone()}
    pack = [{"input_ids": [7, 8, 9]}, {"sequences": [one, rejected]}, one | {"pixel_values": other["pixel_values"]}]
    batch = assert_same_as_flat(*twins(make()), pack)
    assert len(batch["pixel_values"]) == 2 * len(one["pixel_values"])
    assert batch["input_ids"].shape[1] == 3 + 10 + 2 + 10


def test_a_batch_with_nothing_in_common_is_flat():
    pack = [{"input_ids": [3, 4]}, {"input_ids": [4, 3]}]
    assert PackCollator.for_model(llama(), share_prefixes=True)([pack]).keys() == PackCollator()([pack]).keys()


def test_a_tree_never_reaches_attention_that_does_not_understand_it():
    model, reference = twins(llama())
    batch = PackCollator.for_model(model, share_prefixes=True)([[PAIR]])
    with pytest.raises(ValueError, match="use_packed_attention"):
        reference(**batch)
    use_packed_attention(reference)
    assert_close(gradients(reference, reference(**batch).loss), gradients(model, model(**batch).loss))
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="use_packed_attention"):
        model(**batch)


def test_a_model_that_keeps_the_tree_from_its_attention_fails():
    model, batch = causal("stablelm"), PackCollator.for_model(llama(), share_prefixes=True)([[PAIR]])
    assert use_packed_attention(model)
    with pytest.raises(ValueError, match="keeps the tree from its attention"):
        model(**batch)


@pytest.mark.parametrize("framework", ["transformers", "megatron"])
def test_a_pack_that_was_planned_as_a_tree_is_laid_out_flat_only_where_that_fits(framework):
    pack = Pack([PAIR], [0])
    pack.max_length = 9
    assert PackCollator(framework)([pack])["labels"].shape == (1, 9)
    pack.max_length = 8
    with pytest.raises(ValueError, match="without sharing it takes 9 positions"):
        PackCollator(framework)([pack])


@pytest.mark.filterwarnings("ignore:.*keeps its")
def test_what_cannot_take_a_tree_is_refused():
    rope = {"max_position_embeddings": 32, "rope_parameters": {"rope_type": "dynamic", "factor": 8.0}}
    model, long = causal("llama", **rope), [{"input_ids": [3] * 40}, {"input_ids": [3, 4]}]
    for mistake, told in [
        (lambda: PackCollator.for_model(causal("gpt_neox_japanese"), share_prefixes=True), "cannot train on shared"),
        (lambda: PackCollator.for_model(gemma3(), [[image_sample()]], share_prefixes=True), "tokens see each other"),
        (lambda: PackCollator.for_model(llama(), share_prefixes=True, width=64), "without padding"),
        (lambda: model(**PackCollator.for_model(model, share_prefixes=True)([long])), "over 32 tokens"),
    ]:
        with pytest.raises(ValueError, match=told):
            mistake()
