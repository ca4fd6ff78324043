"""The Flickr8k example beside Bridge's own provider, the steps that take images, and real tokenizers."""

import csv
import shutil

import numpy as np
import pytest
import torch
from megatron.bridge.data.base import DatasetBuildContext
from megatron.bridge.models.qwen_vl.modelling_qwen3_vl import model as qwen3_vl
from megatron.bridge.models.stepfun import step37_flickr8k_step
from megatron.bridge.models.stepfun.data.flickr8k.provider import Step37Flickr8kSFTDataProvider
from megatron.bridge.training import vlm_step
from megatron.bridge.training.config import TokenizerConfig
from megatron.bridge.training.tokenizers.tokenizer import build_tokenizer
from megatron.bridge.training.utils.packed_seq_utils import get_packed_seq_params
from megatron.core.models.gpt import GPTModel
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from packing.recipe import Recipe
from packing.store.views import store_of
from tests.bridge import harness
from tests.bridge.harness import CudaAsCpu, built, provider_of
from tests.launch import on_ranks

SPECIAL = ["<|im_start|>", "<|im_end|>", "<im_start>", "<im_patch>", "<im_end>", "<patch_start>", "<patch_end>"]
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_tokenizer(folder, special=SPECIAL):
    vocabulary = {token: number for number, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(special)
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=TEMPLATE).save_pretrained(
        folder
    )
    return folder


def runs_tokenizer(folder):
    return build_tokenizer(TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(folder)))


@pytest.fixture(scope="module")
def example(tmp_path_factory, request):
    """The example recipe as it is, with a made-up dataset and tokenizer where it looks for them."""
    folder = tmp_path_factory.mktemp("flickr8k")
    save_tokenizer(folder / "step37-tokenizer")
    train = folder / "flickr8k" / "train"
    train.mkdir(parents=True)
    rows = [[f"{i}.jpg", f'A dog, "{i}", runs{" and jumps" * (i * 7 % 11)} .', "Another caption ."] for i in range(40)]
    rows[3][1], rows[5][0], rows[7][1], rows[9][1], rows[11][1] = "", "", "  Spaces around . ", "long " * 500, " "
    for i in range(40):
        Image.fromarray(np.full((8 + i, 12, 3), 6 * i, np.uint8)).save(train / f"{i}.jpg")
    with (train / "metadata.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["file_name", "caption_0", "caption_1"], *rows])
    return shutil.copy(request.config.rootpath / "examples" / "flickr8k.yaml", folder), folder


@pytest.mark.parametrize("fixed_pack_idx", [None, 2])
def test_the_flickr8k_example_gives_every_tensor_of_bridges_provider(example, fixed_pack_idx):
    recipe, folder = example
    bridges = Step37Flickr8kSFTDataProvider(
        tokenizer_path=str(folder / "step37-tokenizer"),
        cache_dir=str(folder / "flickr8k"),
        sample_count=None,
        fixed_pack_idx=fixed_pack_idx,
    )
    theirs = bridges.build_datasets(DatasetBuildContext(4, 0, 0))[0]
    provider = provider_of(recipe=recipe, step="step37", fixed_pack_idx=fixed_pack_idx)
    ours, valid, test = built(provider, tokenizer=runs_tokenizer(folder / "step37-tokenizer"))
    assert (valid, test, store_of(ours.packs.datasets[0]).skipped) == (None, None, 3)
    assert len(ours) > 4 and (fixed_pack_idx or len(ours) == len(theirs))
    for index in range(len(ours)):
        got, wanted = ours.collate_fn([ours[index]]), theirs.collate_fn([theirs[index]])
        assert got.pop("image_paths") == wanted.pop("image_paths")
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    for name in "img_start_token_id", "patch_start_token_id", "image_size", "patch_image_size", "encoder_patch_size":
        assert getattr(provider, name) == getattr(bridges, name) > 0


class SeesImages(GPTModel):
    """A language model that notes the images that a step hands it, where a real one would encode them."""

    def forward(self, *, pixel_values=None, images=None, cu_seqlens=None, **arguments):
        self.images = pixel_values if images is None else images[0].images
        return super().forward(**arguments)


@pytest.mark.parametrize(
    ("step", "fields"),
    [("vlm", {}), ("vlm", {"align": 4, "dataloader_type": "cyclic"}), ("step37", {"pad_to_max_length": True})],
)
def test_the_steps_for_images_train_and_get_one_image_for_each_sample(example, step, fields):
    keys = {"layout": "pack_samples" if step == "step37" else "input_ids", "image_tokens": 4, "image_size": 28}
    recipe = Recipe.load(example[0], **keys)
    provider = provider_of(recipe=recipe, step=step, seq_length=448, image_size=28, num_workers=1, **fields)

    def work(rank):
        groups = harness.start_megatron()
        cfg = harness.training_config(provider, seq_length=448)
        batch = next(harness.iterators_of(cfg, groups)[0])
        model = harness.gpt_model(groups, kind=SeesImages)
        forward_step = (vlm_step if step == "vlm" else step37_flickr8k_step).forward_step
        with CudaAsCpu():
            losses, loss_function = forward_step(harness.state_of(cfg), iter([batch]), model)
            loss, targets, _ = loss_function(losses)
            loss.backward()
        starts = int((batch["tokens"] == 256 + SPECIAL.index("<im_start>")).sum())
        return tuple(model.images.shape), starts, batch["tokens"].shape[-1], (loss / targets).item()

    ((shape, starts, width, loss),) = on_ranks(1, work)
    assert shape == (starts, 3, 28, 28) and starts > 1
    assert width == 448 or step == "vlm"
    assert loss == pytest.approx(np.log(harness.VOCAB), abs=0.3)


@pytest.mark.parametrize("align", [1, 4])
def test_bridges_qwen3_vl_takes_packs_that_are_padded_to_full_width(tmp_path, align):
    provider = provider_of(recipe=harness.recipe_in(tmp_path), step="vlm", align=align, pad_to_max_length=True)
    train = built(provider)[0]
    batches = [train.collate_fn([pack]) for pack in train]
    assert any(batch["padding_mask"][0, -align:].all() for batch in batches)
    for batch in batches:
        offsets, real = get_packed_seq_params(batch), ~batch["padding_mask"]
        positions, _ = qwen3_vl.get_rope_index(2, 300, 301, 302, batch["tokens"], packed_seq_params=offsets)
        assert positions[0][real].tolist() == batch["position_ids"][real].tolist()
        assert offsets.max_seqlen_q == batch.get("cu_seqlens_q_padded", batch["cu_seqlens_q"]).diff().max()
        if align > 1 and not real.all() and hasattr(qwen3_vl, "_get_packed_seq_padding_mask"):
            padding = qwen3_vl._get_packed_seq_padding_mask(offsets, total_tokens=harness.WIDTH, device="cpu")
            assert padding.flatten().tolist() == batch["padding_mask"][0].tolist()


def test_images_and_layouts_that_do_not_suit_the_step_are_refused(example):
    with pytest.raises(ValueError, match="`layout: pack_samples`, and step='vlm' needs"):
        built(provider_of(recipe=example[0], step="vlm"))
    with pytest.raises(ValueError, match='has images, which step="gpt" would not show'):
        built(provider_of(recipe=Recipe.load(example[0], layout="input_ids")))
    with pytest.raises(ValueError, match="img_start_token_id is 7, but <im_start> is 258"):
        built(provider_of(recipe=example[0], step="step37", img_start_token_id=7))


def test_the_runs_tokenizer_may_add_tokens_but_not_give_ids_other_meanings(example, tmp_path):
    provider = provider_of(recipe=example[0], step="step37")
    assert built(provider, tokenizer=runs_tokenizer(save_tokenizer(tmp_path / "more", [*SPECIAL, "<pad>"])))[0]
    with pytest.raises(ValueError, match="gives its ids to other tokens"):
        built(provider, tokenizer=runs_tokenizer(save_tokenizer(tmp_path / "other", SPECIAL[::-1])))
