"""`packed_loss` and `token_logprobs` give what the model's own logits do, gradients included."""

import peft
import pytest
import torch
from torch.testing import assert_close

from packing import (
    InputProcessor,
    PackCollator,
    packed_loss,
    sequence_logprobs,
    token_logprobs,
    use_packed_attention,
    weighted_loss,
)
from packing.train import head
from tests.collate.tiny_models import VOCAB, llama, random_samples
from tests.train.architectures import causal, image_sample, llava
from tests.train.trainer_runs import some_pairs

pytestmark = pytest.mark.filterwarnings("error:.*computes the logits of whole packs")
CLOSE = {"atol": 2e-6, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(head, "_ROWS_AT_ONCE", 5)


def with_bias():
    model = causal("phi")
    torch.nn.init.normal_(model.lm_head.bias)
    return model


def frozen_head():
    model = llama()
    model.lm_head.requires_grad_(False)
    return model


def with_lora(**options):
    return peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options))


def checkpointed():
    model = llama().train()
    model.gradient_checkpointing_enable()
    return model


MODELS = {
    "plain": llama,
    "tied": lambda: causal("llama", tie_word_embeddings=True),
    "soft cap": lambda: causal("gemma2", final_logit_softcapping=1.5),
    "scale": lambda: causal("cohere", logit_scale=0.3),
    "divisor": lambda: causal("granite", logits_scaling=7.0),
    "bias": with_bias,
    "frozen head": frozen_head,
    "LoRA on the head": lambda: with_lora(target_modules=["q_proj", "lm_head"]),
    "a copy of the head": lambda: with_lora(target_modules=["q_proj"], modules_to_save=["lm_head"]),
    "checkpointed": checkpointed,
    "images": llava,
}


def batch_for(name="plain"):
    samples = [*random_samples([9, 4, 12]), *[image_sample()] * (name == "images")]
    return PackCollator(loss_weighting="sample")([samples]) | {"use_cache": False}


def logits_of(model, batch):
    return model(**{key: value for key, value in batch.items() if "labels" not in key}).logits


def with_gradients(model, value):
    model.zero_grad()
    (value * torch.linspace(-1, 2, value.numel()).view(value.shape)).sum().backward()
    return value, {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


@pytest.mark.parametrize("name", MODELS)
def test_values_and_gradients_are_those_of_the_models_own_logits(name):
    model, batch = MODELS[name](), batch_for(name)
    expected = with_gradients(model, weighted_loss(logits_of(model, batch), batch, total_weight=7))
    assert_close(with_gradients(model, packed_loss(model, batch, 7)), expected, **CLOSE)
    expected = with_gradients(model, sequence_logprobs(logits_of(model, batch), batch, per_token=True))
    assert_close(with_gradients(model, token_logprobs(model, batch)), expected, atol=1e-4, rtol=1e-4)
    assert logits_of(model, batch).shape[-1] == VOCAB


def test_sequences_that_share_their_prefixes_give_what_they_would_apart():
    model = llama()
    use_packed_attention(model)
    flat, tree = (PackCollator.for_model(model, share_prefixes=share)([some_pairs()]) for share in (False, True))
    assert tree["input_ids"].numel() < flat["input_ids"].numel()
    for function in packed_loss, token_logprobs:
        found, expected = (with_gradients(model, function(model, batch)) for batch in (tree, flat))
        assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_padded_rows_with_shifted_labels():
    model, batch = llama(), InputProcessor(labels_shifted=False)(random_samples([9, 4, 12]))
    assert_close(token_logprobs(model, batch), sequence_logprobs(logits_of(model, batch), batch, per_token=True))


def test_a_mixture_of_experts_has_its_own_loss_and_gradients():
    model, batch = causal("mixtral"), PackCollator()([random_samples([9, 4, 12])])
    assert_close(with_gradients(model, packed_loss(model, batch)), with_gradients(model, model(**batch).loss), **CLOSE)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["tied", "LoRA on the head"])
def test_in_bfloat16_the_sums_are_in_float32(name, autocast):
    exact, model, batch = MODELS[name](), MODELS[name]().to(torch.float32 if autocast else torch.bfloat16), batch_for()
    with torch.autocast("cpu", enabled=autocast):
        loss = packed_loss(model, batch)
    loss, gradients = with_gradients(model, loss)
    expected, exact_gradients = with_gradients(exact, packed_loss(exact, batch))
    assert loss.dtype == torch.float32
    assert_close(loss, expected, atol=0, rtol=0.01)
    assert gradients.keys() == exact_gradients.keys()
    assert all((gradients[key] - each).norm() < 0.1 * each.norm() for key, each in exact_gradients.items())


@pytest.mark.parametrize("name", ["plain", "LoRA on the head"])
def test_a_batch_with_no_target_has_no_loss_and_still_reaches_every_weight(name):
    model, batch = MODELS[name](), PackCollator()([[{"input_ids": [3, 4, 5], "labels": [-100] * 3}]])
    for function in packed_loss, token_logprobs:
        value, gradients = with_gradients(model, function(model, batch))
        assert len(gradients) == sum(each.requires_grad for each in model.parameters())
        assert not any(each.any() for each in (value, *gradients.values()))


@pytest.mark.parametrize("name", ["plain", "LoRA on the head"])
def test_no_logits_are_kept_for_the_backward_pass(name):
    model, batch, shapes = MODELS[name](), batch_for(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: shapes.append(each.shape) or each, lambda each: each):
        packed_loss(model, batch), token_logprobs(model, batch)
    assert shapes and not any(shape[-1:] == (VOCAB,) for shape in shapes)


def test_a_second_backward_pass_gives_the_same_gradients():
    model = llama()
    loss = packed_loss(model, batch_for())
    first, second = (torch.autograd.grad(loss, model.lm_head.weight, retain_graph=True) for _ in range(2))
    assert_close(first, second)


@pytest.mark.parametrize("learnt", [False, True], ids=["a mask", "a learnt scale"])
def test_a_model_that_does_more_to_its_logits_uses_them_and_says_so_once(learnt):
    model, batch = llama(), batch_for()
    model.gain = torch.nn.Parameter(torch.tensor(2.0))
    change = (
        (lambda logits: logits * model.gain) if learnt else (lambda logits: logits - 9 * (torch.arange(VOCAB) > 50))
    )
    model.lm_head.register_forward_hook(lambda module, inputs, output: change(output))
    expected = with_gradients(model, weighted_loss(logits_of(model, batch), batch))
    with pytest.warns(UserWarning, match="computes the logits of whole packs"):
        packed_loss(model, batch)
    assert_close(with_gradients(model, packed_loss(model, batch)), expected)


@pytest.mark.slow
def test_a_compiled_model_is_not_compiled_again_at_each_step():
    graphs, model, batch = [], llama(), batch_for()
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
    assert_close(packed_loss(compiled, batch), packed_loss(model, batch))
    count = len(graphs)
    packed_loss(compiled, batch).backward()
    assert len(graphs) == count > 0
