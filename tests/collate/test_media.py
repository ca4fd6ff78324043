"""Images travel with their samples, on real vision-language models of each common shape."""

import pickle

import pytest
import torch
import transformers
from torch.testing import assert_close

from packing import InputProcessor, PackCollator, check_isolation
from tests.collate.tiny_models import IMAGE_TOKEN, TEXT, VISION, run_alone, vision_language

PLAIN = {"input_ids": [3, 4, 5, 6]}


def pixels(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def with_image(tokens, **media):
    return {"input_ids": [7, *[IMAGE_TOKEN] * tokens, 8, 9, 10], **media}


def tiled(config_class):
    text = {"model_type": "llama", **TEXT}
    config = config_class(text_config=text, vision_config=VISION, image_token_id=IMAGE_TOKEN, pad_token_id=0)
    samples = [
        with_image(n, pixel_values=pixels(1, n, 3, 8, 8), pixel_attention_mask=torch.ones(1, n, 8, 8, dtype=torch.long))
        for n in (2, 3)
    ]
    return vision_language(config), samples


def llava():
    config = transformers.LlavaConfig(text_config=TEXT, vision_config=VISION, image_token_index=IMAGE_TOKEN)
    return vision_language(config), [with_image(4 * n, pixel_values=pixels(n, 3, 8, 8)) for n in (1, 2)]


def llava_next():
    config = transformers.LlavaNextConfig(
        text_config=TEXT, vision_config=VISION, image_token_index=IMAGE_TOKEN, image_grid_pinpoints=[[8, 16], [16, 16]]
    )
    samples = [
        with_image(tokens, pixel_values=pixels(1, tiles, 3, 8, 8), image_sizes=torch.tensor([size]))
        for tokens, tiles, size in ((14, 3, [8, 16]), (24, 5, [16, 16]))
    ]
    return vision_language(config), samples


def qwen():
    config = transformers.Qwen2VLConfig(
        text_config=TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100}},
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2},
        image_token_id=IMAGE_TOKEN,
    )
    samples = []
    for height, width in ((4, 4), (4, 6)):
        grid = torch.tensor([[1, height, width]])
        sample = with_image(height * width // 4, pixel_values=pixels(height * width, 24), image_grid_thw=grid)
        samples.append(sample | {"mm_token_type_ids": [int(token == IMAGE_TOKEN) for token in sample["input_ids"]]})
    return vision_language(config), samples


@pytest.mark.parametrize(
    "family",
    [lambda: tiled(transformers.Idefics3Config), lambda: tiled(transformers.SmolVLMConfig), llava, llava_next, qwen],
    ids=["idefics3", "smolvlm", "llava", "llava-next", "qwen2-vl"],
)
def test_a_row_of_text_and_images_gives_the_logits_of_its_samples_alone(family):
    model, (first, second) = family()
    samples = [PLAIN, first, PLAIN, second]
    collator = PackCollator(align=2, rope_index=getattr(model.model, "get_rope_index", None))
    alone = torch.cat([run_alone(model, sample).logits[0] for sample in samples])
    for batch in (collator([samples[:3], samples[3:]]), InputProcessor()(samples)):
        assert_close(model(**batch).logits[batch["input_ids"] != 0], alone, atol=1e-4, rtol=1e-4)
    assert check_isolation(model, collator, samples=samples) < 1e-4


@pytest.mark.parametrize("collator", [PackCollator(), InputProcessor()])
def test_a_three_axis_model_is_refused_rather_than_given_plain_positions(collator):
    sample = with_image(1, pixel_values=pixels(4, 24), image_grid_thw=[[1, 2, 2]])
    with pytest.raises(ValueError, match=r"sample 1 of pack 0 has 'image_grid_thw'.*rope_index"):
        collator([[PLAIN, sample]])
    assert collator([[PLAIN, sample | {"position_ids": range(5)}]])["image_grid_thw"].tolist() == [[1, 2, 2]]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_three_axis_model_keeps_a_pack_of_text_alone_apart(attention):
    model, _ = qwen()
    model.set_attn_implementation(attention)
    assert check_isolation(model, PackCollator(align=2, rope_index=model.model.get_rope_index)) < 1e-4
    with pytest.raises(ValueError, match=r"does not keep packed samples apart.*rope_index"):
        check_isolation(model, PackCollator())


def test_a_key_that_rope_index_needs_is_named():
    model, (sample, _) = qwen()
    del sample["mm_token_type_ids"]
    with pytest.raises(ValueError, match=r"sample 0 of pack 0.*mm_token_type_ids"):
        PackCollator(rope_index=model.model.get_rope_index)([[sample]])


@pytest.mark.parametrize(
    "collator",
    [PackCollator("megatron"), InputProcessor(framework="megatron"), InputProcessor(None, True, "megatron")],
)
def test_under_megatron_all_images_bring_three_axes_or_none_does(collator):
    sample = with_image(1, pixel_values=pixels(4, 24), image_grid_thw=[[1, 2, 2]])
    assert collator([sample, sample])
    with pytest.raises(ValueError, match=r"sample 1.* has 'image_grid_thw'"):
        collator([sample | {"position_ids": torch.arange(5).expand(3, 1, 5)}, sample])


@pytest.mark.parametrize("count", [[], [[0, 1, 2]]], ids=["three rows", "four rows"])
def test_three_axis_positions_are_joined_sample_by_sample(count):
    axes = [[0, 0, 1], [0, 1, 1], [0, 0, 2]]
    pack = [{"input_ids": [1, 2]}, {"input_ids": [3, 4, 5], "position_ids": torch.tensor(count + axes)[:, None]}]
    joined = [[[0, 1, *row]] for row in ([0, 1, 2], *axes)]
    for collator in PackCollator(), InputProcessor():
        with pytest.raises(ValueError, match=r"sample 0 of pack 0 does not.*Give text three axes too"):
            collator([pack])
        text = pack[0] | {"position_ids": torch.arange(2).expand(3, 1, 2)}
        assert collator([[text, pack[1]]])["position_ids"].tolist() == joined
    assert PackCollator("megatron")([pack])["position_ids"].tolist() == joined[1:]
    assert InputProcessor(framework="megatron")([pack])[0]["position_ids"].tolist() == joined[1:]


def test_tiles_join_into_one_row_and_lone_images_keep_their_channels():
    def joined(*shapes):
        return PackCollator()([[PLAIN | {"pixel_values": pixels(*shape)} for shape in shapes]])["pixel_values"].shape

    assert joined((1, 2, 3, 8, 8), (1, 3, 3, 8, 8)) == (1, 5, 3, 8, 8)
    assert joined((3, 8, 8), (1, 3, 8, 8)) == (2, 3, 8, 8)
    with pytest.raises(ValueError, match=r"'pixel_values' of sample 1 of pack 0 has shape \[1, 3, 4, 4\]"):
        joined((1, 3, 8, 8), (1, 3, 4, 4))


def test_a_processors_own_media_keys_travel_and_empty_ones_do_not():
    pack = [PLAIN | {"spatial_shapes": [[2, 2]], "pixel_values": []}, PLAIN | {"spatial_shapes": [[1, 3]]}]
    batch = PackCollator()([pack])
    assert batch["spatial_shapes"].tolist() == [[2, 2], [1, 3]]
    assert "pixel_values" not in batch


def test_megatron_gets_visual_inputs_one_pack_at_a_time():
    pack = [with_image(2, pixel_values=pixels(1, 2, 3, 8, 8), mm_token_type_ids=[0, 1, 1, 0, 0, 0]), PLAIN]
    arguments = pickle.loads(pickle.dumps(PackCollator("megatron")([pack])))["visual_inputs"].normalized_for_model()
    assert {key: value.shape for key, value in arguments.items()} == {
        "pixel_values": (2, 3, 8, 8),
        "mm_token_type_ids": (1, 10),
    }
    with pytest.raises(ValueError, match=r"'pixel_values'.*one pack at a time"):
        PackCollator("megatron")([pack, [PLAIN]])
