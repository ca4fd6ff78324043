"""A pack gives a real model what its samples give it one by one."""

from contextlib import nullcontext

import accelerate
import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close

from packing import InputProcessor, PackCollator, check_isolation, use_packed_attention, weighted_loss
from packing.train.isolation import check_model
from tests.collate.tiny_models import TEXT, build, gpt2, gradients, llama, loss_alone, random_samples, run_alone
from tests.launch import on_ranks
from tests.train.architectures import causal

SAMPLES = random_samples([7, 12, 2, 5])
PACKS = [SAMPLES[:2], SAMPLES[2:]]
CLOSE = {"atol": 1e-5, "rtol": 1e-4}


@pytest.fixture(
    scope="module",
    params=[(family, attention) for family in (llama, gpt2) for attention in ("sdpa", "eager")],
    ids=lambda param: f"{param[0].__name__}-{param[1]}",
)
def model(request):
    family, attention = request.param
    return family(attention)


def logits_alone(model):
    return torch.cat([run_alone(model, sample).logits[0] for sample in SAMPLES])


@pytest.mark.parametrize("options", [{}, {"align": 4, "width": 24}, {"block_mask": True, "seq_idx": True}], ids=str)
def test_logits_loss_and_gradients_equal_those_of_the_samples_alone(model, options):
    batch = PackCollator(**options)(PACKS)
    packed, expected = model(**batch), loss_alone(model, SAMPLES)
    assert_close(packed.logits[batch["input_ids"] != 0], logits_alone(model), **CLOSE)
    assert_close(packed.loss, expected, **CLOSE)
    assert_close(gradients(model, packed.loss), gradients(model, expected), **CLOSE)


@pytest.mark.parametrize(
    "damage",
    [{"position_ids": None}, {"use_cache": True}, {"attention_mask": torch.ones(1, 26)}],
    ids=lambda damage: next(iter(damage)),
)
def test_without_the_boundaries_the_samples_see_each_other(model, damage):
    def damaged(packs):
        return PackCollator()(packs) | damage

    assert (model(**damaged(PACKS)).logits[0] - logits_alone(model)).abs().max() > 0.1


def test_long_padding_stays_inside_a_learned_position_table():
    model = gpt2(positions=512)
    assert_close(model(**PackCollator(width=600)([SAMPLES])).loss, loss_alone(model, SAMPLES), **CLOSE)


def test_weighted_loss_is_the_mean_of_the_samples_own_losses(model):
    batch = PackCollator(loss_weighting="sample", align=2)(PACKS)
    loss, expected = weighted_loss(model(**batch).logits, batch), loss_alone(model, SAMPLES, per_sample=True)
    assert_close(loss, expected, **CLOSE)
    assert_close(gradients(model, loss), gradients(model, expected), **CLOSE)


def test_weighted_loss_of_a_batch_without_targets_is_zero():
    batch = PackCollator(loss_weighting="sample")([[{"input_ids": [1, 2], "loss_mask": [0, 0]}]])
    assert weighted_loss(torch.ones(1, 2, 4), batch) == 0


def shifted(sample):
    return {"input_ids": sample["input_ids"], "labels": [*sample["labels"][1:], -100]}


def masked(sample):
    return {"input_ids": sample["input_ids"], "loss_mask": [label != -100 for label in sample["labels"]]}


@pytest.mark.parametrize("layout", [{}, {"padding_side": "left"}, {"padding_free": True}], ids=str)
@pytest.mark.parametrize(("form", "labels_shifted"), [(shifted, True), (dict, False), (masked, True), (masked, False)])
def test_input_processor_shifts_once_whichever_way_labels_arrive(model, layout, form, labels_shifted):
    batch = InputProcessor(labels_shifted=labels_shifted, **layout)([form(sample) for sample in SAMPLES])
    outputs, expected = model(**batch), loss_alone(model, SAMPLES)
    assert_close(outputs.loss, expected, **CLOSE)
    assert_close(weighted_loss(outputs.logits, batch), expected, **CLOSE)


def test_the_check_passes_a_model_that_isolates_and_leaves_it_as_it_was(model):
    model.train()
    model.get_input_embeddings().eval()
    try:
        for collator in (None, PackCollator(align=4, width=64), InputProcessor()):
            assert check_isolation(model, collator) < 1e-5
        assert model.training
        assert not model.get_input_embeddings().training
        assert all(parameter.grad is None for parameter in model.parameters())
    finally:
        model.eval()


def test_the_check_passes_a_frozen_half_precision_model():
    with torch.no_grad():
        assert check_isolation(llama().bfloat16().requires_grad_(False)) < 0.05


def test_the_check_refuses_an_architecture_that_ignores_boundaries():
    model = build(transformers.MambaConfig(vocab_size=64, hidden_size=16, num_hidden_layers=1), "eager")
    with pytest.raises(ValueError, match="MambaForCausalLM does not keep packed samples apart"):
        check_isolation(model)


def test_the_check_finds_a_leak_too_small_for_the_tolerance():
    with pytest.raises(ValueError, match="change with the tokens of the sample before"):
        check_isolation(llama(), lambda packs: PackCollator()(packs) | {"use_cache": True}, tolerance=10)


@pytest.mark.parametrize("model_type", ["bloom", "recurrent_gemma", "mixtral"])
def test_in_bfloat16_and_without_a_backward_pass_exactly_the_models_that_leak_are_refused(model_type):
    model = causal(model_type, initializer_range=0.02).bfloat16()
    told = pytest.raises(ValueError, match="keep packed samples apart")
    with nullcontext() if model_type == "mixtral" else told, torch.inference_mode():
        check_model(model, PackCollator(), None, gradients=False)


def test_a_recurrence_is_tried_as_it_trains():
    model = causal("lfm2")
    use_packed_attention(model)
    model.model.layers[0].conv.register_forward_hook(lambda conv, _, out: out.cumsum(1) if conv.training else out)
    with pytest.raises(ValueError, match="keep packed samples apart"):
        check_isolation(model)


def test_a_recurrence_whose_backward_pass_alone_leaks_is_refused():
    model = causal("lfm2")
    use_packed_attention(model)
    model.model.layers[0].conv.register_forward_hook(lambda _, __, out: out + (out - out.detach()).cumsum(1))
    with pytest.raises(ValueError, match="gradients flow"):
        check_isolation(model)


def test_logits_that_a_launcher_computed_in_bfloat16_get_its_tolerance():
    model = llama("eager")
    forward = torch.autocast("cpu", torch.bfloat16)(model.forward)

    def cast_unseen(**batch):
        outputs = forward(**batch)
        noise = 1 + 0.01 * ("cu_seq_lens_q" in batch)  # A row rounds otherwise than a lone sample.
        return type(outputs)(logits=(outputs.logits * noise).float())

    model.forward = cast_unseen
    assert 1e-3 < check_model(model, PackCollator(), None, own_loss=False) < 0.1


def test_a_model_with_offloaded_weights_is_checked_and_its_mask_stays_a_rule(monkeypatch):
    model = accelerate.cpu_offload(causal("mistral"), "cpu")
    for layer in model.model.layers:
        accelerate.hooks.add_hook_to_module(layer, accelerate.hooks.AlignDevicesHook("cpu"), append=True)
    assert model.get_input_embeddings().weight.is_meta
    monkeypatch.delattr("packing.train.masks.LazyMask._dense")
    assert use_packed_attention(model)
    assert check_isolation(model) < 1e-5


def test_a_reward_model_is_checked_on_each_tokens_score():
    kind = transformers.AutoModelForSequenceClassification
    model = build(transformers.LlamaConfig(**TEXT, num_labels=1), kind=kind)
    assert use_packed_attention(model) and PackCollator.for_model(model)
    with pytest.raises(ValueError, match="keep packed samples apart"):
        PackCollator.for_model(build(transformers.BloomConfig(vocab_size=64, hidden_size=16, n_head=2), None, kind))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_finds_a_loss_that_shifts_twice(dtype):
    model = llama().to(dtype)
    own = model.loss_function
    model.loss_function = lambda *args, shift_labels=None, **kwargs: own(*args, **kwargs)
    check_isolation(model)
    with pytest.raises(ValueError, match="shift the labels a second time"):
        check_isolation(model, InputProcessor())


def test_under_fsdp_in_bfloat16_a_leak_is_refused_and_a_hybrid_trains_on_trees_of_unequal_ranks():
    def sharded(model_type, layers):
        model = causal(model_type, initializer_range=0.02)
        options = {"mesh": init_device_mesh("cpu", (2,)), "mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
        for module in *getattr(model.base_model, layers), model:
            fully_shard(module, **options)
        return model

    def work(rank):
        with pytest.raises(ValueError, match="keep packed samples apart"):
            check_isolation(sharded("bloom", "h"))
        model, pack = sharded("lfm2", "layers"), [*SAMPLES[: 1 + 3 * rank], SAMPLES[0]]
        loss = model(**PackCollator.for_model(model, share_prefixes=True)([pack])).loss
        loss.backward()
        assert_close(loss, loss_alone(causal("lfm2", initializer_range=0.02), pack), atol=0.01, rtol=0)

    on_ranks(2, work)
