"""What must hold for every family of processor, whether or not it needs torchvision."""

import shutil

import numpy as np
from PIL import Image

from packing.media.images import Images
from packing.prepare import TokenStore
from packing.pretrained.loading import placeholder_of
from tests.prepare.support import chat, picture, prepare, supervised_texts
from tests.prepare.tokenize.processors import make_processor, saved_processor


def check_samples(family, folder):
    """Ids and media are the processor's own, for one image and for several, also once the model's folder has gone."""
    model, processor = saved_processor(family, folder), make_processor(family)
    wide, tall = picture(folder / "wide.png", (90, 30)), picture(folder / "tall.png", (40, 70))
    groups = [[wide], [tall, wide], [tall]]
    rows = [{"question": "What?", "answer": "A cat.", "images": list(map(str, files))} for files in groups]
    built = prepare(folder, rows, tokenizer=model).copy_to(folder / "copy")
    shutil.rmtree(model)
    store = TokenStore(built.folder)
    for index, files in enumerate(groups):
        parts = [*({"type": "image"} for _ in files), {"type": "text", "text": "What?"}]
        text = processor.apply_chat_template(chat(parts, [{"type": "text", "text": "A cat."}])["messages"])
        expected = dict(processor(text=[text], images=[[Image.open(file) for file in files]], return_tensors="np"))
        del expected["attention_mask"]
        sample = store[index]
        assert sample.keys() == {*expected, "loss_mask"}
        for key, values in expected.items():
            assert np.array_equal(sample[key], values[0] if key.endswith("_ids") else values), key
        filled = getattr(processor.tokenizer, "image_token_id", None) or processor.image_token_id
        assert store.image_tokens[index] == (expected["input_ids"] == filled).sum() > 0
        assert supervised_texts(store, index)[0].strip().startswith("A cat.<")


def check_shapes(family):
    """Every shape gets the processor's ids, though it is run on few of them."""
    real = make_processor(family)
    planner, runs = Images(real), []
    run = planner.ids
    planner.ids = lambda *arguments, **settings: runs.append(1) or run(*arguments, **settings)
    shapes = [tuple(shape) for shape in np.random.default_rng(0).integers(8, 150, (150, 2)).tolist()]
    expansions = [planner.expansion(shape) for shape in shapes]
    assert len(set(expansions)) <= len(runs) <= len(set(expansions)) + 12 < len(shapes) / 2
    for shape, expansion in zip(shapes, expansions, strict=True):
        assert real.tokenizer(expansion)["input_ids"] == planner.ids(placeholder_of(real), [shape]), shape
