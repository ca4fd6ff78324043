import json
from importlib.util import find_spec

import pytest

from packing.media.images import Images
from tests.media.processor_checks import check_samples, check_shapes
from tests.prepare.support import SMOLVLM, about, chat, picture, prepare, recent_loaders
from tests.prepare.tokenize.processors import WITHOUT_TORCHVISION, byte_tokenizer, make_processor


@pytest.mark.parametrize("family", WITHOUT_TORCHVISION)
def test_samples_are_the_processors_own_wherever_the_model_has_gone(tmp_path, family):
    check_samples(family, tmp_path)


@pytest.mark.parametrize("family", WITHOUT_TORCHVISION)
def test_shapes_are_planned_from_the_processors_count(family):
    check_shapes(family)


def test_a_count_that_is_wrong_is_not_used(monkeypatch):
    real = make_processor("llava_next")
    true_count = real._get_num_multimodal_tokens
    monkeypatch.setattr(  # It passes the first trial, and then takes every image for a square.
        real,
        "_get_num_multimodal_tokens",
        lambda image_sizes: true_count([(50, 50)] if image_sizes[0][0] < 40 else image_sizes),
    )
    planner = Images(real)
    for shape in [(90, 30), (50, 50), (30, 90), (70, 31)]:
        assert real.tokenizer(planner.expansion(shape))["input_ids"] == planner.ids("<image>", [shape])


@recent_loaders
def test_gemmas_crops_are_planned_though_its_count_leaves_them_out():
    real = make_processor("gemma3")
    real.images_kwargs = real.images_kwargs | {"do_pan_and_scan": True}
    planner = Images(real)
    assert [planner.expansion(shape).count("<start_of_image>") for shape in [(300, 300), (900, 300)]] == [1, 4]


@recent_loaders
def test_a_caption_gets_no_line_feed_that_the_processors_template_lacks(tmp_path):
    rows = [{"image": str(picture(tmp_path / "a.png")), "caption": "A cat."}]
    store = prepare(tmp_path, rows, tokenizer=SMOLVLM, processor_args={"do_image_splitting": False})
    assert "<image><fake_token_around_image>Describe" in store.decode(store.tokens(0)[0])
    assert (store.folder / "processor.zip").exists()
    fixed = prepare(tmp_path, rows)
    assert "<im_end>\nDescribe" in fixed.decode(fixed.tokens(0)[0])


@pytest.mark.skipif(find_spec("torchvision") is not None, reason="torchvision is installed")
def test_a_processor_that_needs_torchvision_says_so_and_leaves_text_alone(tmp_path):
    folder = tmp_path / "qwen"
    byte_tokenizer(["<|im_start|>", "<|im_end|>"], eos_token="<|im_end|>").save_pretrained(folder)
    config = {"processor_class": "Qwen2_5_VLProcessor", "image_processor_type": "Qwen2VLImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    assert len(prepare(tmp_path, [chat("a", "b")], tokenizer=folder, chat_template="chatml")) == 1
    with pytest.raises(ValueError, match=r"line 1 has an image.*needs torchvision: install"):
        prepare(tmp_path, [about(picture(tmp_path / "a.png"))], tokenizer=folder, chat_template="chatml")
