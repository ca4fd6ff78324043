"""Hybrids, and ropes that rescale, compute on a pack what they do on its samples."""

import copy

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from packing import MixedPackedDataloader, PackCollator, check_isolation, use_packed_attention
from packing.train.layers_by_sample import is_by_sample
from tests.collate.tiny_models import gradients, loss_alone, random_samples
from tests.train.architectures import causal
from tests.train.test_attention import CLOSE, SAMPLES, assert_same_training, switched

LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [5.0] * 8, "rope_theta": 100}


@pytest.mark.parametrize("model_type", ["lfm2", "qwen3_5_text", "granitemoehybrid", "mamba", "recurrent_gemma"])
def test_a_hybrid_has_the_logits_and_gradients_of_the_samples_alone(model_type):
    model, own = switched(causal(model_type))
    PackCollator.for_model(model)
    assert_same_training(model, own, align=4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_run_again_on_their_own_row(reentrant):
    model, own = switched(causal("lfm2"))
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    collator, ids = PackCollator(), torch.arange(3, 40)[None]  # Three rows of one length, with other seams.
    losses = [model(**collator([pack])).loss for pack in (SAMPLES, SAMPLES[::-1])]
    (losses[0] + 2 * losses[1] + model(ids, labels=ids).loss).backward()
    expected = gradients(own, 3 * loss_alone(own, SAMPLES) + own(ids, labels=ids).loss)
    assert_close([each.grad for each in model.parameters()], list(expected), **CLOSE)


def test_positions_alone_mark_the_samples_under_lora_and_in_a_copy():
    model, own = switched(peft.get_peft_model(causal("lfm2"), peft.LoraConfig(target_modules="all-linear")))
    batch = PackCollator()([SAMPLES])
    inputs = {key: batch[key] for key in ("input_ids", "labels", "position_ids", "use_cache")}
    twin = copy.deepcopy(model)
    model.requires_grad_(False).get_parameter("base_model.model.model.layers.0.conv.conv.weight").zero_()
    assert_close(twin(**inputs).loss, loss_alone(own, SAMPLES), **CLOSE)


@pytest.mark.parametrize("model_type", ["lfm2", "qwen3_5_text"])
def test_generate_and_saving_are_as_they_were(model_type, tmp_path):
    model, own = switched(causal(model_type))
    model(**PackCollator()([SAMPLES])).loss.backward()
    options = {"input_ids": torch.arange(3, 40)[None], "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(model.generate(**options), own.generate(**options))
    model.save_pretrained(tmp_path)
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), own.state_dict())


def test_layers_that_gather_their_weights_at_each_call_are_not_repeated():
    model = causal("lfm2")
    model.model.layers[0].conv.in_proj.weight.ds_id = 0  # As ZeRO-3 marks it.
    with pytest.warns(UserWarning, match="keeps its"):
        use_packed_attention(model)
    assert not is_by_sample(model.model.layers[0].conv)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("phi3", {"max_position_embeddings": 256, "original_max_position_embeddings": 32, "rope_parameters": LONGROPE}),
        ("llama", {"max_position_embeddings": 32, "rope_parameters": {"rope_type": "dynamic", "factor": 8.0}}),
    ],
    ids=["longrope", "dynamic"],
)
def test_a_long_sample_leaves_the_frequencies_of_the_others_alone(model_type, settings):
    model, samples = causal(model_type, **copy.deepcopy(settings)), random_samples([9, 60, 20])
    dataset, expected = MixedPackedDataloader([samples], [1], 100), loss_alone(model, samples)
    assert (model(**PackCollator()([samples])).loss - expected).abs() > 1e-3
    with pytest.raises(ValueError, match="over 32 tokens would change all others"):
        check_isolation(model, dataset=dataset)
    assert_close(model(**PackCollator.for_model(model, dataset)([samples])).loss, expected, **CLOSE)
