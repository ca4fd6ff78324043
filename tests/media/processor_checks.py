"""What must hold for every family of processor, whether or not it needs torchvision."""

import shutil

import numpy as np
import torch
from PIL import Image
from torch.testing import assert_close

from packing import MixedPackedDataloader, PackCollator, packed_loss
from packing.media.images import Images
from packing.prepare import TokenStore
from packing.pretrained.loading import placeholder_of
from tests.launch import on_ranks
from tests.prepare.support import chat, picture, prepare, supervised_texts, write_rows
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


def check_model(model, tokenizer, rows, alone, folder, **options):
    """One pack of these rows gives the logits and gradients of `alone`, which is what the processor makes of each."""
    source = {"path": str(write_rows(folder / "rows.jsonl", rows)), **options}
    dataset = MixedPackedDataloader.from_recipe({"tokenizer": str(tokenizer), "sources": [source], "max_length": 4096})
    [pack] = dataset.plan
    for parameter in model.parameters():
        if parameter.ndim > 1 and not parameter.any():  # A projection that starts at zero would hide the media.
            torch.nn.init.normal_(parameter)
    logits, total = [], 0
    for (_, index), sample in zip(pack, dataset[0], strict=True):
        inputs = {key: value for key, value in alone[index].items() if key != "video_metadata"}
        assert sample["input_ids"].tolist() == inputs["input_ids"][0].tolist()
        logits.append(model(**inputs).logits[0])
        losses = torch.nn.functional.cross_entropy(logits[-1][:-1], inputs["input_ids"][0, 1:], reduction="none")
        total += losses[torch.from_numpy(sample["loss_mask"][1:].copy())].sum()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected = torch.autograd.grad(total / dataset.datasets[0].supervised.sum(), trained, materialize_grads=True)
    packed = model(**PackCollator.for_model(model, dataset)([dataset[0]]))
    assert_close(packed.logits[0], torch.cat(logits), atol=1e-4, rtol=1e-3)
    assert_close(torch.autograd.grad(packed.loss, trained, materialize_grads=True), expected, atol=1e-4, rtol=1e-3)


def check_ranks(model, tokenizer, rows, folder, **options):
    """Under DDP, two ranks that have one of these rows each get the mean of the rows' gradients, step after step."""
    source = {"path": str(write_rows(folder / "rows.jsonl", rows)), **options}
    recipe = {"tokenizer": str(tokenizer), "sources": [source], "max_length": 4096, "max_samples": 1}
    dataset = MixedPackedDataloader.from_recipe(recipe)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    collator = PackCollator.for_model(model, dataset)
    mean = sum(packed_loss(model, collator([pack])) for pack in dataset) / 2
    expected = torch.autograd.grad(mean, trained, materialize_grads=True)

    def work(rank):
        collator, wrapped = PackCollator.for_model(model, dataset), torch.nn.parallel.DistributedDataParallel(model)
        for step in range(2):
            model.zero_grad()
            packed_loss(wrapped, collator([dataset[(rank + step) % 2]])).backward()
            assert_close([parameter.grad for parameter in trained], expected, atol=1e-4, rtol=1e-3)

    on_ranks(2, work)
