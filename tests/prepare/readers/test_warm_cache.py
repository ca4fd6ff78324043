"""Changes that leave the content of a source's files as it was, and yet change its samples."""

import warnings

import pytest

from packing.prepare import SourceOptions, prepare_source
from tests.prepare.readers.helpers import write
from tests.prepare.support import picture, write_rows


def built(path, cache, **options):
    store = prepare_source(path, SourceOptions(image_tokens=2, **options), cache_dir=cache, num_workers=1)
    return store.key, [store.decode(store.tokens(index)[0]) for index in range(len(store))]


@pytest.mark.parametrize("files", [1, 34])
def test_images_that_are_unpacked_after_a_build_are_found(tmp_path, files):
    warnings.filterwarnings("ignore", ".*skipped")
    for number in range(files):
        write_rows(tmp_path / "data" / f"{number}.jsonl", [{"image": "1.png", "caption": "A cat."}, {"text": "T"}])
    rows = str(tmp_path / "data" / "*.jsonl")
    assert len(built(rows, tmp_path / "warm", on_error="skip")[1]) == files
    for seed, place in enumerate(["Images/1.png", "1.png"]):
        picture(tmp_path / "data" / place, seed=seed)
        warm = built(rows, tmp_path / "warm", on_error="skip")
        assert warm == built(rows, tmp_path / f"cold{seed}", on_error="skip")
        assert len(warm[1]) == 2 * files


def test_a_json_file_that_is_renamed_goes_to_its_new_image(tmp_path):
    for name in "ab":
        picture(tmp_path / "data" / f"{name}.png")
        write(tmp_path / "data" / f"{name}.txt", name)
    facts = tmp_path / "data" / "a.json"
    write(facts, '{"prompt": "What?"}')
    assert ["What?" in text for text in built(facts.parent, tmp_path / "warm")[1]] == [True, False]
    facts.rename(facts.with_stem("b"))
    assert ["What?" in text for text in built(facts.parent, tmp_path / "warm")[1]] == [False, True]
