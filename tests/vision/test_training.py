"""From a recipe with images to a trained model, with each family's real processor, template and architecture."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

from packing import MixedPackedDataloader, PackTrainer
from tests.collate.tiny_models import TEXT, VISION, vision_language
from tests.prepare.tokenize.processors import make_processor, saved_processor
from tests.train.trainer_runs import arguments, trained_sample_by_sample

pytest.importorskip("torchvision")

TILES = VISION | {"image_size": 32, "patch_size": 8}
QWEN = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32, "num_heads": 2, "patch_size": 4}


def config_of(family, processor):
    token = processor.tokenizer.convert_tokens_to_ids
    text = TEXT | {"vocab_size": len(processor.tokenizer), "head_dim": 16}
    if family == "gemma3":
        text |= {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
        return transformers.Gemma3Config(
            text_config=text, vision_config=TILES, mm_tokens_per_image=4, image_token_index=token("<image_soft_token>")
        )
    if family == "internvl":
        return transformers.InternVLConfig(text_config=text, vision_config=TILES, image_token_id=token("<IMG_CONTEXT>"))
    if family == "llava_onevision":
        grids = processor.image_processor.image_grid_pinpoints
        return transformers.LlavaOnevisionConfig(
            text_config=text,
            vision_config=TILES,
            image_grid_pinpoints=grids,
            image_token_index=token("<image>"),
            video_token_index=token("<video>"),
        )
    kind, vision = {
        "qwen2_5_vl": (transformers.Qwen2_5_VLConfig, {"window_size": 16, "fullatt_block_indexes": []}),
        "qwen3_vl": (transformers.Qwen3VLConfig, {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}),
    }[family]
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100}}
    ids = {f"{name}_token_id": token(f"<|{name}_pad|>") for name in ("image", "video")}
    return kind(text_config=text, vision_config=QWEN | vision, **ids)


def conversations(folder):
    random = np.random.default_rng(0)
    for number, shapes in enumerate([[(40, 64)], [], [(32, 32), (64, 24)], [], [(48, 48)], []]):
        parts = [{"type": "image", "image": str(folder / f"{number}-{place}.png")} for place in range(len(shapes))]
        for part, shape in zip(parts, shapes, strict=True):
            Image.fromarray(random.integers(256, size=(*shape, 3), dtype=np.uint8)).save(part["image"])
        yield [
            {"role": "user", "content": [*parts, {"type": "text", "text": f"What is number {number}?"}]},
            {"role": "assistant", "content": [{"type": "text", "text": "It is " + "very " * number + "noisy."}]},
        ]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "gemma3", "internvl", "llava_onevision"])
def test_training_on_packs_equals_training_on_what_the_processor_gives_for_each_sample(tmp_path, family):
    processor, chats = make_processor(family), list(conversations(tmp_path))
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    recipe = {"tokenizer": str(saved_processor(family, tmp_path)), "sources": [str(tmp_path / "chats.jsonl")]}
    dataset = MixedPackedDataloader.from_recipe(recipe | {"max_length": 512, "max_samples": 3})
    assert 1 < len(dataset) < len(chats)

    def new_model():
        model = vision_language(config_of(family, processor))
        for parameter in model.parameters():
            if parameter.ndim > 1 and not parameter.any():  # Gemma's projection, which would hide the images.
                torch.nn.init.normal_(parameter)
        return model

    def from_processor(index):
        sample = dict(processor.apply_chat_template(chats[index], tokenize=True, return_dict=True, return_tensors="pt"))
        ids, mask = sample.pop("input_ids")[0].tolist(), dataset.datasets[0][index]["loss_mask"]
        return sample | {"input_ids": ids, "labels": np.where(mask, ids, -100).tolist()}

    trainer = PackTrainer(new_model(), arguments(tmp_path), train_dataset=dataset)
    trainer.train()
    assert trainer.model.config.text_config._attn_implementation == "packed_sdpa"
    steps = [[from_processor(index) for _, index in pack] for pack in dataset.plan]
    assert_close(trainer.model.state_dict(), trained_sample_by_sample(steps, model=new_model()), atol=1e-4, rtol=1e-3)
