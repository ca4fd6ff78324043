"""PackCollator.for_model gives a collator on which the model is exact, or says why there is none."""

import dataclasses
import pickle

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from packing import (
    MixedPackedDataloader,
    PackCollator,
    check_isolation,
    sequence_logprobs,
    unpack,
    use_packed_attention,
)
from packing.samples import Pack
from tests.collate.tiny_models import TEXT, gpt2, llama, loss_alone, random_samples
from tests.train.architectures import causal, gemma3, image_sample, llava, qwen2_vl, qwen_omni, recent_masks, typed

TEXTS = random_samples([9, 14, 5, 12, 7, 8])
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def packs_of(*sources, max_length=40, **options):
    return MixedPackedDataloader(list(sources), [1] * len(sources), max_length, **options)


def test_options_are_kept_and_the_plans_alignment_is_taken():
    dataset = packs_of([each | {"reward": 1.0} for each in TEXTS], align=4)
    collator = PackCollator.for_model(llama(), dataset, width=40, loss_weighting="sample", keep=["reward"])
    assert (collator.align, collator.seq_idx, collator.rope_index) == (4, False, None)
    assert {"loss_weights", "reward"} <= collator([dataset[0]]).keys()


@pytest.mark.parametrize("make", [llama, gpt2, llava])
def test_the_models_own_loss_then_applies_loss_weights(make):
    model, dataset = make(), packs_of(TEXTS)
    for _ in range(2):
        batch = PackCollator.for_model(model, dataset, loss_weighting="sample")([dataset[0]])
        assert_close(model(**batch).loss, loss_alone(make(), dataset[0], per_sample=True), **CLOSE)


@pytest.mark.parametrize("model_type", ["granitemoehybrid", "lfm2", "qwen3_5_text"])
def test_a_hybrid_as_it_comes_is_refused(model_type):
    with pytest.raises(
        ValueError, match=r"does not keep packed samples apart.*use_packed_attention.*causal-conv1d.*max_samples=1"
    ):
        PackCollator.for_model(causal(model_type), packs_of(TEXTS))


@pytest.mark.parametrize("model_type", ["bloom", "mpt", "recurrent_gemma", "qwen3_5_text"])
def test_a_model_that_leaks_is_refused_and_the_remedy_works(model_type):
    model = causal(model_type)
    with pytest.raises(ValueError, match=r"does not keep packed samples apart.*max_samples=1"):
        PackCollator.for_model(model)
    dataset = packs_of(TEXTS, max_samples=1)
    collator = PackCollator.for_model(model, dataset)
    assert_close(model(**collator([dataset[0]])).loss, loss_alone(model, dataset[0]), **CLOSE)
    with pytest.raises(ValueError, match="one pack of one sample at a time"):
        collator([dataset[0], dataset[1]])


@recent_masks
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gemma_3_with_images_is_refused_until_its_attention_is_packed(dtype):
    model, dataset = gemma3().to(dtype), packs_of(TEXTS, [image_sample()])
    for check in lambda: check_isolation(model), lambda: PackCollator.for_model(model, dataset):
        with pytest.raises(ValueError, match=r"an image and then text.*use_packed_attention"):
            check()
    with pytest.raises(ValueError, match="the text sees its own future"):
        check_isolation(model, tolerance=10)
    assert check_isolation(model, dataset=packs_of(TEXTS)) < 0.1
    use_packed_attention(model)
    assert check_isolation(model, PackCollator.for_model(model, dataset), dataset=dataset) < 0.1


@pytest.mark.parametrize(("make", "key"), [(gemma3, "token_type_ids"), (qwen2_vl, "mm_token_type_ids")])
def test_samples_get_the_token_types_and_positions_that_the_model_needs(make, key):
    model, image = make(), image_sample(grid=make is qwen2_vl)
    use_packed_attention(model)
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    saved = pickle.dumps(PackCollator.for_model(wrapped, packs_of(TEXTS, [image])))
    assert model.lm_head.weight.detach().numpy().tobytes() not in saved
    assert model.get_input_embeddings().weight.detach().numpy().tobytes() not in saved
    for pack in [TEXTS[0], image, TEXTS[1]], TEXTS[:2], [{"sequences": [image, TEXTS[0]]}]:
        samples = [typed(each, key) for sample in pack for each in sample.get("sequences", [sample])]
        assert_close(wrapped(**pickle.loads(saved)([pack])).loss, loss_alone(make(), samples), **CLOSE)


def test_a_loss_that_does_not_shift_is_refused_even_on_single_samples():
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16, "init_std": 0.5}
    model = transformers.BartForCausalLM(transformers.BartConfig(vocab_size=64, **sizes))
    with pytest.raises(ValueError, match="shift the labels a second time, or not at all"):
        PackCollator.for_model(model, packs_of(TEXTS, max_samples=1))


def test_images_are_found_by_the_plans_count_however_rare():
    samples = [*TEXTS * 200, image_sample()]
    dataset = packs_of(samples, limits={"images": ([[0] * 1200 + [1]], None)})
    with pytest.raises(ValueError, match="images, which LlamaForCausalLM would ignore"):
        PackCollator.for_model(llama(), dataset)


def test_a_stand_in_image_reaches_the_encoder_and_changes_no_loss():
    model, dataset = llava(), packs_of(TEXTS, [image_sample(text=20)])
    collator = PackCollator.for_model(model, dataset, stand_in=True, source_ids=True, loss_weighting="sample")
    pack = next(pack for pack in dataset if not any("pixel_values" in sample for sample in pack))
    batch = collator([pack])
    assert (batch["source_ids"] == -1).sum() == 13  # The text after the image is cut short.
    assert batch["loss_weights"].sum() == pytest.approx(len(pack))
    loss = model(**batch).loss
    assert_close(loss, loss_alone(model, pack, per_sample=True), **CLOSE)
    loss.backward()
    assert not model.model.multi_modal_projector.linear_1.weight.grad.any()
    assert len(collator([[image_sample() | {"source_id": 1}]])["pixel_values"]) == 1


def test_on_several_ranks_an_image_without_a_stand_in_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match=r"fall out of step.*stand_in="):
        PackCollator.for_model(llava())([[image_sample()]])
    assert "pixel_values" in PackCollator.for_model(llava(), stand_in=image_sample())([TEXTS])
    assert "pixel_values" not in PackCollator.for_model(llava(), stand_in=False)([TEXTS])


@recent_masks
def test_llama_4_is_refused_for_rows_in_which_it_scales_by_place():
    model = causal("llama4_text", floor_scale=41)
    collator = PackCollator.for_model(model, packs_of(TEXTS))
    assert_close(model(**collator([TEXTS[:4]])).loss, loss_alone(model, TEXTS[:4]), **CLOSE)
    assert (model(**PackCollator()([TEXTS])).loss - loss_alone(model, TEXTS)).abs() > 1e-4
    with pytest.raises(ValueError, match="rows of up to 40"):
        collator([TEXTS])
    with pytest.raises(ValueError, match="max_length=40 or less"):
        PackCollator.for_model(model, packs_of(TEXTS, max_length=41))


def test_mistakes_are_named():
    config = transformers.LlamaConfig(**TEXT)
    for mistake, told in [
        (lambda: check_isolation(transformers.LlamaModel(config)), "LlamaModel has no language-model head"),
        (lambda: PackCollator.for_model("gpt2"), "give a transformers model"),
        (lambda: PackCollator.for_model(llama(), [{"text": "a"}]), "samples have 'input_ids'"),
        (lambda: PackCollator.for_model(llama(), []), "dataset is empty"),
        (lambda: PackCollator.for_model(llava(), stand_in=TEXTS[0]), "stand_in is"),
        (lambda: check_isolation(llama(), dataset=[TEXTS], samples=TEXTS), "leave one out"),
    ]:
        with pytest.raises(ValueError, match=told):
            mistake()


@pytest.mark.parametrize("options", [{}, {"width": 40}])
def test_values_come_back_from_a_model_that_takes_one_sample_at_a_time(options):
    model = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=64, hidden_size=16, n_layer=1, n_head=2))
    collator = PackCollator.for_model(model, packs_of(TEXTS, max_samples=1), **options)
    batch = collator([TEXTS[:1]])
    outputs, targets = model(**batch), (batch["labels"] != -100).sum()
    assert collator.single_samples and [len(each) for each in unpack(outputs.logits, batch)] == [9]
    assert_close(-sequence_logprobs(outputs.logits, batch).sum() / targets, outputs.loss)
    assert_close(-sequence_logprobs(outputs.logits, batch, per_token=True).sum() / targets, outputs.loss)


def test_a_stand_in_joins_pairs_whose_sequences_have_their_own_numbers():
    collator = PackCollator.for_model(llava(), stand_in=image_sample(), keep=["reward", "advantages"])
    pair = [sample | {"reward": 0.5, "advantages": [1.0] * len(sample["input_ids"])} for sample in TEXTS[:2]]
    batch = collator([[{"sequences": pair}]])
    assert batch["reward"].tolist() == [0.5] * 3 and batch["advantages"].sum() == 9 + 14


@pytest.mark.parametrize("single_samples", [False, True])
def test_qwens_omni_model_gets_the_positions_that_it_gives_a_processors_output(single_samples):
    model, sample = qwen_omni(), image_sample(grid=True)
    dataset = packs_of(TEXTS, [sample])
    batch = PackCollator.for_model(model, dataset, single_samples=single_samples)([[sample]])
    own = {key: torch.tensor([value]) if isinstance(value, list) else value for key, value in sample.items()}
    assert_close(model(**batch).logits, model(**own, attention_mask=torch.ones(1, 8, dtype=torch.long)).logits, **CLOSE)


@pytest.mark.parametrize(
    "adapter",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5]),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["activated LoRA", "prefix"],
)
def test_an_adapter_that_acts_once_on_a_row_takes_one_sample_at_a_time(adapter):
    model = peft.get_peft_model(llama(), adapter)
    with pytest.raises(ValueError, match="max_samples=1"):
        PackCollator.for_model(model, packs_of(TEXTS))
    assert PackCollator.for_model(model, packs_of(TEXTS, max_samples=1)).single_samples


def test_a_tree_that_does_not_fit_flat_is_refused_also_where_samples_are_completed():
    pack = Pack([{"input_ids": [3, 4, 5, last]} for last in (6, 7)], [0, 0])
    pack.max_length = 5
    with pytest.raises(ValueError, match="plan without share_prefixes"):
        dataclasses.replace(PackCollator.for_model(causal("llama")), one_axis=True)([pack])
