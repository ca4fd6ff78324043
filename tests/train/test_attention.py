"""use_packed_attention changes what a pack costs and nothing that a model computes."""

import copy
import json
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from packing import PackCollator, use_packed_attention
from packing.train import varlen
from tests.collate.tiny_models import gpt2, gradients, llama, loss_alone, random_samples, run_alone
from tests.train.architectures import causal, gemma3, image_sample, recent_masks, typed

SAMPLES = random_samples([7, 13, 2, 4, 11])
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def switched(model):
    """The model with packed attention, and a copy without."""
    own = copy.deepcopy(model)
    assert use_packed_attention(model)
    return model, own


def assert_same_training(model, own, samples=SAMPLES, **options):
    batch = PackCollator(**options)([samples])
    packed, expected = model(**batch), loss_alone(own, samples)
    alone = torch.cat([run_alone(own, sample).logits[0] for sample in samples])
    assert_close(packed.logits[batch["input_ids"] != 0], alone, **CLOSE)
    packed.loss.backward()
    expected.backward()
    assert_close([each.grad for each in model.parameters()], [each.grad for each in own.parameters()], **CLOSE)


@pytest.mark.parametrize(
    ("model_type", "attention"),
    [
        ("llama", "sdpa"),
        ("llama", "eager"),
        ("mistral", "sdpa"),
        ("gemma2", "eager"),
        ("gpt_oss", "eager"),
        pytest.param("llama4_text", "sdpa", marks=recent_masks),
    ],
    ids=["grouped queries", "eager", "window", "soft cap", "sinks", "chunks"],
)
@pytest.mark.parametrize("options", [{}, {"align": 4, "width": 64, "max_samples": 8}], ids=["tight", "padded"])
def test_logits_and_gradients_are_those_of_the_samples_alone(model_type, attention, options):
    assert_same_training(*switched(causal(model_type, attention)), **options)


def test_an_images_tokens_see_each_other_and_text_after_it_does_not_see_its_future():
    samples = [typed(each, "token_type_ids") for each in (image_sample(), *SAMPLES[:2], image_sample(1, text=9))]
    assert_same_training(*switched(gemma3()), samples)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sizes = [each.untyped_storage().nbytes() for each in tree_leaves(result) if torch.is_tensor(each)]
        self.size = max([self.size, *sizes])
        return result


@pytest.mark.parametrize("make", [llama, lambda: causal("gpt_oss"), gemma3], ids=["llama", "gpt-oss", "gemma3"])
def test_no_tensor_grows_with_the_square_of_the_pack(make):
    def largest(model, samples):
        batch = PackCollator.for_model(model)([random_samples([64] * samples)])
        with LargestTensor() as watcher:
            model(**batch).loss.backward()
        return watcher.size

    model, _ = switched(make())
    assert largest(model, 32) <= 2.01 * largest(model, 16) < 2048**2


def test_one_long_sample_needs_no_mask_either():
    model, _ = switched(llama())
    with LargestTensor() as watcher:
        model(**PackCollator()([random_samples([2000, 48])]))
    assert watcher.size < 2000**2


def test_positions_alone_mark_the_samples_too():
    model, own = switched(causal("mistral"))
    batch = PackCollator()([SAMPLES])
    loss = model(**{key: batch[key] for key in ("input_ids", "labels", "position_ids", "use_cache")}).loss
    assert_close(loss, loss_alone(own, SAMPLES), **CLOSE)


@pytest.mark.parametrize("make", [lambda: causal("mistral"), lambda: gpt2("eager")], ids=["mistral", "gpt2"])
def test_padded_batches_and_generate_are_as_they_were(make):
    model, own = switched(make())
    ids = torch.randint(3, 50, (2, 9), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[0] * 3 + [1] * 6, [1] * 9])
    for rows in slice(0, 2), slice(0, 1), slice(1, 2):
        inputs = {"input_ids": ids[rows], "attention_mask": mask[rows]}
        assert torch.equal(model(**inputs).logits, own(**inputs).logits)
        for cache in "dynamic", "static":
            options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0, "cache_implementation": cache}
            assert torch.equal(model.generate(**inputs, **options), own.generate(**inputs, **options))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("make", [lambda: causal("mistral"), gpt2], ids=["mistral", "gpt2"])
def test_gradient_checkpointing(make, reentrant):
    model, own = switched(make())
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    assert_same_training(model, own)


def test_lora_trains_and_the_saved_model_knows_nothing_of_it(tmp_path):
    model, own = switched(peft.get_peft_model(llama(), peft.LoraConfig(init_lora_weights=False)))
    assert_same_training(model, own)
    model.merge_and_unload().save_pretrained(tmp_path)
    assert "packed" not in json.dumps(json.loads((tmp_path / "config.json").read_text()))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config._attn_implementation == "sdpa"
    assert_close(loss_alone(loaded, SAMPLES), loss_alone(own, SAMPLES), **CLOSE)


@pytest.mark.slow
def test_a_compiled_model():
    model, own = switched(causal("mistral"))
    loss = torch.compile(model, backend="eager")(**PackCollator()([SAMPLES])).loss
    assert_close(gradients(model, loss), gradients(own, loss_alone(own, SAMPLES)), **CLOSE)


def test_a_model_that_computes_with_its_mask_gets_a_real_one():
    model, own = switched(causal("mistral"))
    for layer in model.model.layers:
        layer.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"attention_mask": kwargs["attention_mask"] & True}),
            with_kwargs=True,
        )
    assert_same_training(model, own)


def test_a_model_that_cannot_switch_is_left_as_it_was():
    model = causal("bloom").train()
    before = model.config._attn_implementation
    with pytest.warns(UserWarning, match=f"keeps its {before} attention.*AttentionInterface"):
        assert not use_packed_attention(model)
    assert (model.config._attn_implementation, model.training) == (before, True)


def test_attention_that_would_compute_something_else_is_declined(monkeypatch):
    monkeypatch.setattr("packing.train.masks.MaskRule.causal", [True] * 9)
    monkeypatch.setattr("packing.train.masks.MaskRule.block", lambda *_: None)
    model = causal("mistral")
    with pytest.warns(UserWarning, match="logits would differ"):
        assert not use_packed_attention(model)
    assert model.config._attn_implementation == "sdpa"


def test_flash_attention_stays():
    model = llama()
    model.config._attn_implementation = "flash_attention_2"
    assert use_packed_attention(model)
    assert model.config._attn_implementation == "flash_attention_2"


@pytest.fixture
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(varlen, "DEVICES", ("cpu",))
    varlen._works.cache_clear()
    yield
    varlen._works.cache_clear()


def test_where_torchs_kernel_does_not_run_each_sample_gets_sdpa(on_the_cpu):
    assert_same_training(*switched(causal("llama")))
    assert varlen._works.cache_info().currsize == 1


@pytest.fixture
def flash(on_the_cpu):
    """torch's real varlen_attn, over CPU stand-ins for the two flash kernels that it calls."""
    pytest.importorskip("torch", minversion="2.12")
    kernel = SimpleNamespace(lengths=[], gradient_error=0)

    def attend(query, key, value, starts, longest, is_causal, scale, window_size_left, window_size_right, **_):
        assert starts.dtype == torch.int32 and starts.diff().max() <= longest
        assert window_size_right == 0 and is_causal == (window_size_left < 0)
        tokens = torch.arange(len(query))
        sample, behind = torch.bucketize(tokens, starts, right=True), tokens[:, None] - tokens
        mask = (sample[:, None] == sample) & (behind >= 0) & (is_causal | (behind <= window_size_left))
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
        weights = (torch.einsum("qhd,khd->hqk", query, key) * scale).masked_fill(~mask, -torch.inf).softmax(dim=2)
        return weights, key, value

    def forward(query, key, value, starts, _keys, longest, _longest_key, _dropout, is_causal, _debug, **options):
        kernel.lengths.append(len(query))
        weights, _, value = attend(query, key, value, starts, longest, is_causal, **options)
        return torch.einsum("hqk,khd->qhd", weights, value), *(torch.empty(0) for _ in range(4))

    def backward(outer, query, key, value, _out, _lse, starts, _keys, longest, _a, _b, is_causal, _c, _d, **options):
        weights, keys, values = attend(query, key, value, starts, longest, is_causal, **options)
        scores = torch.einsum("qhd,khd->hqk", outer, values)
        scores = weights * (scores - (weights * scores).sum(dim=2, keepdim=True)) * options["scale"]
        shared = (torch.einsum("hqk,qhd->khd", *pair) for pair in ((scores, query), (weights, outer)))
        of_query = torch.einsum("hqk,khd->qhd", scores, keys) + kernel.gradient_error
        return of_query, *(each.unflatten(1, (key.shape[1], -1)).sum(dim=2) for each in shared)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield kernel


@pytest.mark.parametrize(
    ("model_type", "layers"), [("llama", 2), ("mistral", 2), pytest.param("llama4_text", 1, marks=recent_masks)]
)
def test_torchs_kernel_is_given_windows_and_grouped_queries_and_is_spared_chunks(flash, model_type, layers):
    assert_same_training(*switched(causal(model_type)))
    assert flash.lengths.count(37) == layers


def test_a_kernel_with_a_wrong_gradient_is_left_unused(flash):
    flash.gradient_error = 0.2
    assert_same_training(*switched(causal("llama")))
    assert flash.lengths and 37 not in flash.lengths


def test_the_kernel_can_be_tried_inside_a_checkpointed_layer_and_in_inference_mode(flash):
    model, own = switched(causal("llama"))
    varlen._works.cache_clear()
    with torch.inference_mode():
        model(**PackCollator()([SAMPLES]))
    assert flash.lengths.count(37) == 2
    varlen._works.cache_clear()
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_training(model, own)
    assert flash.lengths.count(37) == 6


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_torchs_kernel_on_a_gpu(model_type):
    model = causal(model_type).to("cuda", torch.float16)
    assert use_packed_attention(model)
    assert varlen._works(model.device, torch.float16, ((2, 16),) * 3)
    PackCollator.for_model(model)
