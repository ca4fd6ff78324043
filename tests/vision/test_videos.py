"""Videos with each family's real processor and architecture."""

import shutil

import numpy as np
import pytest
import transformers
from PIL import Image

from packing import MixedPackedDataloader
from packing.prepare import TokenStore
from packing.prepare.tokenize.as_used import as_used
from tests.collate.tiny_models import TEXT, VISION, vision_language
from tests.media.clips import every_frame, picture_of, video
from tests.media.processor_checks import check_model, check_ranks
from tests.prepare.support import chat, picture, prepare, supervised_texts, write_rows
from tests.prepare.tokenize.processors import make_processor, saved_processor
from tests.vision.test_training import config_of

pytest.importorskip("torchvision")

SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
RATE = 10


def asking(*files):
    kinds = ["image" if file.suffix == ".png" else "video" for file in files]
    parts = [{"type": kind, kind: str(file)} for kind, file in zip(kinds, files, strict=True)]
    return chat([*parts, {"type": "text", "text": "What happens?"}], [{"type": "text", "text": "It fades."}])


def processed(processor, row, **sampling):
    """The processor gets every frame, and chooses for itself."""
    parts = row["messages"][0]["content"]
    videos = [every_frame(part["video"]) for part in parts if part["type"] == "video"]
    media = {"images": [[Image.open(part["image"]) for part in parts if part["type"] == "image"]]}
    media = media if media["images"][0] else {}
    if videos:
        about = [
            {"total_num_frames": n, "fps": RATE, "duration": n / RATE, "frames_indices": list(range(n))}
            for n in map(len, videos)
        ]
        media |= {"videos": [videos], "video_metadata": about, **sampling}
    return dict(processor(text=[processor.apply_chat_template(row["messages"])], **media, return_tensors="pt"))


def assert_same(sample, expected):
    assert sample.keys() - {"loss_mask"} == expected.keys() - {"attention_mask", "video_metadata"}
    for key in sample.keys() - {"loss_mask"}:
        assert np.array_equal(sample[key], expected[key][0] if key.endswith("_ids") else expected[key]), key


@pytest.mark.parametrize("fps", [None, 3])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "llava_onevision", "internvl"])
def test_samples_are_the_processors_own_wherever_the_model_has_gone(tmp_path, family, fps):
    wide, tall = video(tmp_path / "wide.mp4", 23, (96, 32)), video(tmp_path / "tall.webm", 23, (48, 80))
    beside = [] if family == "internvl" else [picture(tmp_path / "a.png")]
    rows = [asking(wide), asking(video(tmp_path / "long.mkv", 115)), asking(tall, *beside, wide)]
    model, options = saved_processor(family, tmp_path), {"video": {"fps": fps}} if fps else {}
    store = TokenStore(prepare(tmp_path, rows, tokenizer=model, **options).copy_to(tmp_path / "copy").folder)
    shutil.rmtree(model)
    as_used(store).load().save_pretrained(tmp_path / "saved")
    saved = transformers.AutoProcessor.from_pretrained(tmp_path / "saved")
    for index, row in enumerate(rows):
        sampling = {"do_sample_frames": True, "fps": fps} if fps else {}
        assert_same(store[index], processed(make_processor(family), row, **sampling))
        assert_same(store[index], processed(saved, row))
        assert supervised_texts(store, index) == ["It fades.<|im_end|>"]
    assert (store.column("videos").tolist(), store.images.tolist()) == ([1, 1, 2], [0, 0, len(beside)])


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "llava_onevision"])
def test_a_video_gives_no_more_frames_than_asked_for_nor_than_it_has(tmp_path, family):
    rows = [asking(video(tmp_path / f"{frames}.mp4", frames)) for frames in (4, 100)]
    store = prepare(tmp_path, rows, tokenizer=saved_processor(family, tmp_path), video={"fps": 50, "max_frames": 6})
    assert store.column("video_frames").tolist() == [4, 6]
    assert [len(sample["input_ids"]) for sample in store] == store.lengths.tolist()


def test_a_list_of_frames_is_a_video(tmp_path):
    frames = [picture_of(number, (64, 48)) for number in range(4)]
    names = [f"{number}.png" for number in range(4)]
    for name, frame in zip(names, frames, strict=True):
        Image.fromarray(frame).save(tmp_path / name)
    row = chat([{"type": "video", "video": names}, {"type": "text", "text": "What happens?"}], "It fades.")
    store, processor = (
        prepare(tmp_path, [row], tokenizer=saved_processor("qwen3_vl", tmp_path)),
        make_processor("qwen3_vl"),
    )
    about = [{"total_num_frames": 4, "fps": 2, "frames_indices": [0, 1, 2, 3]}]
    text = [processor.apply_chat_template(row["messages"])]
    expected = processor(
        text=text, videos=[np.stack(frames)], video_metadata=about, do_sample_frames=False, return_tensors="pt"
    )
    assert_same(store[0], expected)
    assert [store.column(name).item() for name in ("videos", "video_frames", "images")] == [1, 4, 0]
    picture(tmp_path / "2.png")
    with pytest.raises(ValueError, match=r"2\.png has changed since the build"):
        store[0]


def test_what_the_processor_refuses_is_refused_by_the_build(tmp_path):
    short, long = video(tmp_path / "short.mp4", 3), video(tmp_path / "long.mp4", 5)
    rows = [asking(short, short), asking(short, long), chat("The <video> tag", "Yes.")]
    store = prepare(tmp_path, rows, tokenizer=saved_processor("llava_onevision", tmp_path), on_error="skip")
    assert [error.line for error in store.skipped_rows()] == [2, 3]


def test_a_pack_holds_no_more_frames_than_its_limit(tmp_path):
    file = write_rows(tmp_path / "a.jsonl", [asking(video(tmp_path / f"{n}.mp4", 2 + 2 * (n % 2))) for n in range(6)])
    recipe = {"tokenizer": str(saved_processor("qwen2_5_vl", tmp_path)), "sources": [str(file)], "max_length": 4096}
    plan = MixedPackedDataloader.from_recipe(recipe | {"limits": {"video_frames": 6}}).plan
    assert np.add.reduceat(plan.costs["video_frames"], plan.offsets[:-1]).tolist() == [6, 6, 6]


def mixed_rows(folder):
    first, second = video(folder / "a.mp4", 31), video(folder / "b.webm", 52, (32, 80))
    return [asking(first), asking(), asking(picture(folder / "a.png", (40, 60)), second), asking(first, first)]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "llava_onevision"])
def test_logits_and_gradients_are_those_of_each_sample_alone(tmp_path, family):
    processor, rows = make_processor(family), mixed_rows(tmp_path)
    alone = [processed(processor, row, do_sample_frames=True, fps=1) for row in rows]
    model = vision_language(config_of(family, processor))
    check_model(model, saved_processor(family, tmp_path), rows, alone, tmp_path, video={"fps": 1})


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("other", [[], ["a.png"]])
def test_a_rank_without_a_video_keeps_in_step(tmp_path, family, other):
    rows = [asking(video(tmp_path / "a.mp4", 31)), asking(*(picture(tmp_path / name) for name in other))]
    model = vision_language(config_of(family, make_processor(family)))
    check_ranks(model, saved_processor(family, tmp_path), rows, tmp_path, video={"fps": 1})


def test_smolvlm2_gets_its_frames_as_images_with_their_times(tmp_path):
    small = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}, "image_seq_len": 4}
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM2, **small)
    first, second = video(tmp_path / "a.mp4", 31), video(tmp_path / "b.webm", 52, (32, 80))
    rows = [asking(first), asking(), asking(picture(tmp_path / "a.png")), asking(second, first)]
    alone = [processed(processor, row, do_sample_frames=True) for row in rows]
    text = TEXT | {"model_type": "llama", "vocab_size": len(processor.tokenizer), "pad_token_id": 2}
    vision = VISION | {"image_size": 32, "patch_size": 8}
    config = transformers.SmolVLMConfig(
        text_config=text, vision_config=vision, image_token_id=processor.image_token_id, pad_token_id=2
    )
    check_model(vision_language(config), SMOLVLM2, rows, alone, tmp_path, processor_args=small)
    both = asking(picture(tmp_path / "a.png"), first)
    with pytest.raises(ValueError, match="images and videos"):
        prepare(tmp_path, [both], tokenizer=SMOLVLM2, processor_args=small)
