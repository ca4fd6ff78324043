import base64
import functools
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from packing import PackCollator, pack_samples
from packing.media import images
from packing.media.images import Images
from packing.prepare import SourceOptions, current_key, prepare_source
from packing.pretrained.loading import load_processor
from tests.prepare.support import (
    GPT2,
    SMOLVLM,
    about,
    chat,
    picture,
    prepare,
    recent_loaders,
    supervised_texts,
    write_rows,
)

SMALL_TILES = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}, "image_seq_len": 4}


@functools.cache
def processor(small=False):
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(SMOLVLM, **(SMALL_TILES if small else {}))


def processed(files, small=False):
    parts = [{"type": "image"}] * len(files) + [{"type": "text", "text": "\nWhat is it?"}]
    text = processor(small).apply_chat_template(chat(parts, [{"type": "text", "text": "A cat."}])["messages"])
    return processor(small)(text=[text], images=[[Image.open(file) for file in files]], return_tensors="np")


def turned(path, size):
    exif = Image.Exif()
    exif[0x0112] = 6
    return picture(path, size, exif=exif)


def test_a_placeholder_becomes_the_fixed_number_of_tokens_and_none_has_loss(tmp_path):
    store = prepare(tmp_path, [about(picture(tmp_path / "a.png")), chat("a", "b")], image_size=4, loss="all")
    sample = store[0]
    assert "<im_start>" + "<im_patch>" * 169 + "<im_end>\nWhat" in store.decode(sample["input_ids"])
    assert (store.images.tolist(), store.image_tokens.tolist()) == ([1, 0], [169, 0])
    assert sample["loss_mask"].tolist() == [token not in store.image_token_ids for token in sample["input_ids"]]
    assert sample["pixel_values"].shape == (1, 3, 4, 4)
    assert [list(each) for each in store.__getitems__([0, 1])] == [list(sample), ["input_ids", "loss_mask"]]


def test_fixed_pixels_are_normalised_as_clips_are(tmp_path):
    Image.new("RGB", (5, 3), (255, 0, 51)).save(tmp_path / "a.png")
    pixels = prepare(tmp_path, [about("a.png")])[0]["pixel_values"]
    assert pixels.shape == (1, 3, 728, 728)
    assert pixels[0, :, 9, 9] == pytest.approx([1.930336, -1.752097, -0.754996], abs=1e-5)


def test_pixels_are_decoded_in_the_loaders_workers(tmp_path):
    store = prepare(tmp_path, [about(picture(tmp_path / "a.png"))], image_size=4)
    [sample] = torch.utils.data.DataLoader(store, batch_size=None, num_workers=1)
    assert (sample["pixel_values"].numpy() == store[0]["pixel_values"]).all()


def test_a_flickr8k_folder_gives_the_samples_of_pack_samples(tmp_path):
    file = picture(tmp_path / "train" / "a.jpg")
    (tmp_path / "train" / "metadata.csv").write_text("file_name,caption_0\na.jpg,Hi\n")
    options = SourceOptions(layout="pack_samples", loss="after_prompt", image_tokens=2)
    store = prepare_source(tmp_path / "train" / "metadata.csv", options)
    batch = pack_samples([store[0]], seqlen_divisible_by=1)
    assert store.lengths.tolist() == [len(store[0])] == [len(batch["tokens"])]
    assert store.decode(batch["labels"][batch["loss_masks"] > 0]) == "Hi<|im_end|>\n"
    assert batch["image_paths"] == [(str(file), 0)]


@pytest.mark.parametrize(
    ("mode", "colour", "name", "expected"),
    [
        ("L", 100, "a.png", (100, 100, 100)),
        ("I;16", 100 * 257, "a.png", (100, 100, 100)),
        ("1", 1, "a.bmp", (255, 255, 255)),
        ("P", (10, 20, 30), "a.gif", (10, 20, 30)),
        ("RGBA", (0, 0, 0, 0), "a.png", (255, 255, 255)),
        ("LA", (0, 128), "a.png", (127, 127, 127)),
        ("CMYK", (255, 0, 0, 0), "a.jpg", (0, 255, 255)),
    ],
)
def test_every_colour_mode_decodes_to_what_a_viewer_shows(tmp_path, mode, colour, name, expected):
    Image.new(mode, (4, 4), colour).save(tmp_path / name)
    assert images.decode_image(str(tmp_path / name)).getpixel((1, 1)) == pytest.approx(expected, abs=1)


def test_a_palettes_transparent_colour_is_white(tmp_path):
    Image.new("P", (4, 4), (10, 20, 30)).save(tmp_path / "a.png", transparency=0)
    assert images.decode_image(str(tmp_path / "a.png")).getpixel((1, 1)) == (255, 255, 255)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tiff"])
def test_the_planned_shape_is_that_of_the_upright_picture(tmp_path, name):
    data = turned(tmp_path / name, (8, 2)).read_bytes()
    assert images.image_shape(data, data) == images.decode_image(data).size == (2, 8)


def test_building_decodes_no_pixels(tmp_path, monkeypatch):
    files = [picture(tmp_path / "a.png"), turned(tmp_path / "a.jpg", (8, 2)), picture(tmp_path / "a.webp")]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("an image was decoded"))
    assert len(prepare(tmp_path, [about(*files)]).tokens(0)[0]) > 3 * 169


def test_images_held_in_rows_are_served_from_the_store(tmp_path):
    file = picture(tmp_path / "a.png")
    row = about("data:image/png;base64," + base64.b64encode(file.read_bytes()).decode())
    expected = prepare(tmp_path, [about(file)], image_size=4)[0]["pixel_values"]
    file.unlink()
    assert (prepare(tmp_path, [row], image_size=4)[0]["pixel_values"] == expected).all()
    with pytest.raises(ValueError, match="needs image files"):
        prepare(tmp_path, [row], layout="pack_samples")


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.gif", "a.bmp"])
def test_an_image_that_is_cut_short_is_an_error_at_build_time(tmp_path, monkeypatch, name):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    file = picture(tmp_path / name, (64, 64))
    file.write_bytes(file.read_bytes()[:-500])
    with pytest.raises(ValueError, match=f"line 1: the image .*{name}"):
        prepare(tmp_path, [about(name)])


def test_other_faults_of_images_are_errors_at_build_time(tmp_path, monkeypatch):
    (tmp_path / "text.jpg").write_text("<html>")
    Image.new("F", (4, 4), 0.5).save(tmp_path / "floats.tiff")
    good = about(picture(tmp_path / "a.png"))
    for row, options, message in [
        (about("gone.jpg"), {}, "gone.jpg is missing"),
        (about("text.jpg"), {}, "text.jpg is broken"),
        (about("floats.tiff"), {}, "range is unknown"),
        (chat("<im_patch>", "b"), {}, "it has no image, but"),
        (good | {"images": ["a.png", "a.png"]}, {}, "placeholder"),
        (about("a.png", answer="<im_patch>"), {}, "holds <im_patch> 170 time"),
        (good, {"tokenizer": GPT2, "chat_template": "chatml", "on_error": "skip"}, "lacks the image tokens"),
        (good, {"image_tokens": "processor"}, "no image processor"),
    ]:
        with pytest.raises(ValueError, match=message):
            prepare(tmp_path, [row], **options)
    monkeypatch.setattr(images, "MAX_PIXELS", 47)
    with pytest.raises(ValueError, match="limit of 47 pixels"):
        prepare(tmp_path, [good])


def test_an_image_that_goes_missing_later_is_an_error_and_not_a_black_picture(tmp_path):
    store = prepare(tmp_path, [about(picture(tmp_path / "a.png"))])
    (tmp_path / "a.png").unlink()
    with pytest.raises(ValueError, match=r"line 1: the image .*a\.png is missing"):
        store[0]


def test_a_changed_or_mended_image_gives_another_store(tmp_path):
    picture(tmp_path / "a.png")
    file, options = (
        write_rows(tmp_path / "rows.jsonl", [about("a.png"), about("b.png")]),
        SourceOptions(on_error="skip"),
    )
    first = prepare_source(file, options)
    assert first.skipped == 1
    picture(tmp_path / "b.png")
    assert current_key(file, options, store=first)["images"] != first.key["images"]
    second = prepare_source(file, options)
    picture(tmp_path / "a.png", seed=1)
    third = prepare_source(file, options)
    assert (len(first), len(second), len(third)) == (1, 2, 2)
    assert len({first.fingerprint, second.fingerprint, third.fingerprint}) == 3
    assert prepare_source(file, options).folder == third.folder
    assert prepare_source(file, options, cache_dir=tmp_path / "other").fingerprint == third.fingerprint


def test_relative_images_move_with_the_data_and_absolute_ones_stay(tmp_path):
    fixed = picture(tmp_path / "old" / "fixed.png")
    picture(tmp_path / "old" / "pictures" / "a.png")
    options = SourceOptions(layout="pack_samples")
    old = prepare_source(
        write_rows(tmp_path / "old" / "text" / "a.jsonl", [about("../pictures/a.png", fixed)]), options
    )
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    new = prepare_source(tmp_path / "new" / "text" / "a.jsonl", options)
    assert new.folder == old.folder
    assert new[0]["image_paths"] == [(f"{tmp_path}/new/text/../pictures/a.png", 0), (str(fixed), 0)]


@recent_loaders
def test_planned_ids_are_the_processors_own(tmp_path):
    files = [picture(tmp_path / f"{n}.png", size) for n, size in enumerate([(64, 64), (500, 375), (1000, 200)])]
    store = prepare(tmp_path, [about(file) for file in files], tokenizer=SMOLVLM)
    assert store.image_tokens.tolist() == [17 * 64, 13 * 64, 5 * 64]
    for index, file in enumerate(files):
        assert store.tokens(index)[0].tolist() == processed([file])["input_ids"][0].tolist()
        assert supervised_texts(store, index) == [" A cat.<end_of_utterance>"]


@recent_loaders
def test_a_mistyped_processor_argument_is_named():
    with pytest.raises(ValueError, match="Did you mean 'do_image_splitting'"):
        load_processor(SMOLVLM, False, {"do_image_spliting": False})


@pytest.mark.parametrize("settings", [{}, {"do_resize": False}, {"size": {"longest_edge": 80}}])
@recent_loaders
def test_shapes_that_share_an_expansion_really_do(monkeypatch, settings):
    for name, value in settings.items():
        monkeypatch.setattr(processor(small=True).image_processor, name, value)
    planner = Images(processor(small=True))
    edges = [(1, 1), (1, 150), (150, 1), *((160, height + step) for height in (40, 80, 120) for step in range(-2, 3))]
    for shape in [*edges, *np.random.default_rng(0).integers(1, 150, (20, 2)).tolist()]:
        planned = processor(small=True).tokenizer(planner.expansion(tuple(shape)))["input_ids"]
        assert planned == planner.ids("<image>", [shape]), shape


@recent_loaders
def test_the_packed_loss_equals_the_samples_own(tmp_path):
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration

    wide, tall = picture(tmp_path / "wide.png", (90, 20)), turned(tmp_path / "tall.jpg", (70, 40))
    rows = [about(wide), chat("No picture?", "None."), about(tall, wide, answer="Two of them.")]
    store = prepare(tmp_path, rows, tokenizer=SMOLVLM, processor_args=SMALL_TILES)
    samples = store.__getitems__([0, 1, 2])
    assert (samples[0]["pixel_values"] == processed([wide], small=True)["pixel_values"]).all()
    assert [len(sample["input_ids"]) for sample in samples] == store.lengths.tolist()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"model_type": "llama", "vocab_size": store.vocab_size, "pad_token_id": 2, "initializer_range": 0.5, **sizes}
    vision = {"image_size": 32, "patch_size": 8, **sizes}
    config = Idefics3Config(
        text_config=text, vision_config=vision, image_token_id=store.image_token_ids[0], pad_token_id=2
    )
    torch.manual_seed(0)
    model = Idefics3ForConditionalGeneration(config).eval()
    alone = 0.0
    with torch.no_grad():
        for sample, targets in zip(samples, store.supervised, strict=True):
            ids, mask = (torch.from_numpy(sample[key])[None] for key in ("input_ids", "loss_mask"))
            media = {key: torch.from_numpy(value) for key, value in sample.items() if key.startswith("pixel")}
            alone += model(input_ids=ids, labels=ids.masked_fill(~mask, -100), **media).loss.item() * targets
        packed = model(**PackCollator()([samples])).loss.item()
    assert packed == pytest.approx(alone / store.supervised.sum(), rel=1e-5)

    picture(wide, (20, 20))
    with pytest.raises(ValueError, match=r"wide\.png has changed since the build"):
        store[0]


def test_another_architectures_processor_gives_its_own_ids_and_media(tmp_path):
    from tokenizers.processors import TemplateProcessing
    from transformers import AutoTokenizer, CLIPImageProcessorPil, LlavaProcessor

    squares = CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    own = LlavaProcessor(squares, AutoTokenizer.from_pretrained(SMOLVLM), patch_size=4)
    own.tokenizer.bos_token = "<repo_name>"
    start = [("B", own.tokenizer.bos_token_id)]
    own.tokenizer.backend_tokenizer.post_processor = TemplateProcessing("B $A", special_tokens=start)
    own.save_pretrained(tmp_path / "llava")
    store = prepare(
        tmp_path, [about(picture(tmp_path / "a.png"))], tokenizer=tmp_path / "llava", chat_template="chatml"
    )
    # The template has no start token, so the processor's `apply_chat_template` would add it.
    assert store.decode(store[0]["input_ids"]).startswith("<repo_name><|im_start|>user\n" + "<image>" * 4 + "\nWhat")
    assert supervised_texts(store) == ["A cat.<|im_end|>\n<end_of_utterance>"]  # Only the last token stops it.
    assert store[0]["pixel_values"].shape == (1, 3, 8, 8)
