import gzip
import json
import tarfile
import zipfile

import pytest
import webdataset

from packing.core import paths
from packing.core.stamps import NO_DIGEST, digest_or_zeros
from packing.media.images import read_image
from packing.prepare.formats.hashing import row_hashes
from packing.prepare.readers import read_rows
from packing.prepare.readers.finding import FoundFiles
from tests.prepare.readers.helpers import all_rows, answer, colours, find_files, jsonl, opened, png, tar, write


def samples(count, first=0):
    numbers = range(first, first + count)
    return [{"__key__": f"set/{n:04}", "png": png((n, 0, 0)), "txt": f"Shade {n} é"} for n in numbers]


def shard(file, entries):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as stream, webdataset.TarWriter(stream) as writer:
        for entry in entries:
            writer.write(entry)
    return file


def shades(rows):
    return [(answer(row), colours(row)[0][0]) for row in rows]


def expected(count):
    return [(f"Shade {n} é", n) for n in range(count)]


@pytest.mark.parametrize("shard_bytes", [1, 5000, 1 << 20])
def test_shards_in_a_brace_range_are_read_with_their_images_in_place(tmp_path, shard_bytes):
    for number in range(2):
        shard(tmp_path / f"part-{number:03}.tar", samples(20, 20 * number))
    rows = all_rows(opened(tmp_path / "part-{000..001}.tar"), shard_bytes)
    assert shades(rows) == expected(40)
    assert [row.line for row in rows] == [*range(1, 21)] * 2
    assert all(row.fields["images"][0].startswith(f"{row.file}#") for row in rows)
    with pytest.raises(FileNotFoundError, match=r"part-002\.tar"):
        opened(tmp_path / "part-{000..002}.tar")


def test_a_shard_in_a_bucket_is_read_in_place_too(tmp_path, s3):
    url = s3.put("a.tar", shard(tmp_path / "a.tar", samples(6)).read_bytes())
    rows = all_rows(opened(url), 3000)
    s3.server.requests.clear()
    assert shades(rows) == expected(6)
    assert s3.server.downloaded() == sum(len(entry["png"]) for entry in samples(6))


def test_a_shard_that_is_fetched_is_transferred_once(tmp_path, s3):
    url = s3.put("a.tar", content := shard(tmp_path / "a.tar", samples(6)).read_bytes())
    for _ in range(2):
        with paths.fetched([url], tmp_path / "copies"):
            rows = all_rows(opened(url), 3000)
            assert shades(rows) == expected(6)
            assert digest_or_zeros(rows[0].fields["images"][0]) != NO_DIGEST
    assert s3.server.downloaded() == len(content)
    s3.put("a.tar", shard(tmp_path / "a.tar", samples(6, first=1)).read_bytes())
    with paths.fetched([url], tmp_path / "copies"):
        assert answer(all_rows(opened(url))[0]) == "Shade 1 é"


def test_a_compressed_shard_hands_over_its_images(tmp_path):
    file = write(tmp_path / "a.tar.gz", gzip.compress(shard(tmp_path / "a.tar", samples(9)).read_bytes()))
    rows = all_rows(opened(file), 3000)
    assert shades(rows) == expected(9)
    assert isinstance(rows[0].fields["images"][0], bytes)


def test_json_gives_the_columns_and_the_order_of_the_images(tmp_path):
    turns = [{"from": "human", "value": "<image><image>Which?"}, {"from": "gpt", "value": "Blue"}]
    chat = {"conversations": turns, "images": ["b.png", "a.png"]}
    entries = [
        {"__key__": "0", "a.png": png("red"), "b.png": png("blue"), "json": chat},
        {"__key__": "1", "png": png("red"), "json": {"caption": "Red", "image": "elsewhere/1.png"}},
        {"__key__": "2", "png": png("red"), "txt": "Text", "json": {"caption": "Other", "width": 4}},
    ]
    rows = all_rows(opened(shard(tmp_path / "a.tar", entries)))
    assert [answer(row) for row in rows] == ["Blue", "Red", "Text"]
    assert [colours(row) for row in rows] == [[(0, 0, 255), (255, 0, 0)], [(255, 0, 0)], [(255, 0, 0)]]
    assert rows[2].fields["meta"] == {"width": 4}


def test_text_alone_is_a_document_unless_the_others_have_images(tmp_path):
    alone = {"__key__": "z", "txt": "Words"}
    assert all_rows(opened(shard(tmp_path / "a.tar", [alone])))[0].fields == {"text": "Words"}
    assert "the text has no image" in all_rows(opened(shard(tmp_path / "b.tar", [*samples(2), alone])))[2].reason


def test_a_caption_with_two_images_needs_a_choice(tmp_path):
    file = shard(tmp_path / "a.tar", [samples(1)[0] | {"mask.png": png("white")}])
    with pytest.raises(ValueError, match=r"mask\.png"):
        all_rows(opened(file))
    assert shades(all_rows(opened(file, columns={"images": "png"}, ignore=["mask.png"]))) == expected(1)


def test_an_energon_folder_gives_its_training_shards(tmp_path):
    files = [shard(tmp_path / f"shards/{number}.tar", samples(1)) for number in range(4)]
    write(tmp_path / "shards/0.tar.idx", bytes(16))
    assert find_files(tmp_path) == files
    parts = "split_parts: {train: ['shards/{0..2}.tar'], val: [shards/3.tar], test: []}"
    write(tmp_path / ".nv-meta/split.yaml", f"exclude: [shards/1.tar]\n{parts}")
    with pytest.warns(UserWarning, match="only the train split is read, not val"):
        assert find_files(tmp_path) == [files[0], files[2]]


def test_a_tar_that_is_cut_anywhere_is_an_error(tmp_path):
    whole = shard(tmp_path / "a.tar", samples(3)).read_bytes()
    end = len(whole.rstrip(b"\0"))
    for size in [*range(512, end, 512), 700, end - 2]:
        with pytest.raises(ValueError, match="cut short"):
            all_rows(opened(write(tmp_path / "cut.tar", whole[:size])))
    with pytest.raises(ValueError, match="no proper end"):
        all_rows(opened(write(tmp_path / "joined.tar", whole * 2)))


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ([("0.txt", b"a"), ("1.txt", b"b"), ("0.png", b"c")], "sample 0 do not follow each other"),
        ([("train.jsonl", b"{}")], "unpack it"),
    ],
)
def test_a_tar_of_another_kind_is_refused(tmp_path, members, reason):
    with pytest.raises(ValueError, match=reason):
        all_rows(opened(tar(tmp_path / "a.tar", members)))


def test_the_key_follows_the_name_by_which_a_store_finds_the_images(tmp_path):
    content = shard(tmp_path / "a.tar", samples(1)).read_bytes()
    first, moved, renamed = (opened(write(tmp_path / name, content)).key() for name in ("a.tar", "x/a.tar", "b.tar"))
    assert first == moved != renamed


@pytest.mark.parametrize("endings", [["txt"], ["json"], ["txt", "json"]])
def test_unpacked_pairs_read_like_the_tar(tmp_path, endings):
    for entry in samples(5):
        parts = entry | {"json": json.dumps({"caption": entry["txt"]}), "txt": entry["txt"] + "\r\n"}
        for ending in ["png", *endings]:
            write(tmp_path / f"{entry['__key__']}.{ending}", parts[ending])
    assert shades(all_rows(opened(tmp_path))) == shades(read_rows(tmp_path / "set/*")) == expected(5)


def test_a_sample_keeps_its_hash_when_it_is_packed_anew_or_unpacked(tmp_path):
    before, after = shard(tmp_path / "a.tar", samples(3)), shard(tmp_path / "b.tar", samples(2, first=1))
    with tarfile.open(after) as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    first, *others = (row_hashes(read_rows(each)).tolist() for each in (before, after, tmp_path / "unpacked"))
    assert others == [first[1:], first[1:]]


def test_a_json_file_of_rows_is_no_pair_with_a_figure_of_its_name(tmp_path):
    write(tmp_path / "a.json", jsonl([{"text": "a"}, {"text": "b"}]))
    write(tmp_path / "a.png", png("red"))
    assert [row.fields for row in all_rows(opened(tmp_path))] == [{"text": "a"}, {"text": "b"}]


def test_a_caption_or_an_image_without_the_other_is_named(tmp_path):
    for name, content in {"a.png": png("red"), "a.txt": "Red", "b.txt": "Blue", "c.png": png("red")}.items():
        write(tmp_path / name, content)
    (texts,), (images,) = FoundFiles(tmp_path).refusals, opened(tmp_path).warnings
    assert "b.txt have no image" in texts
    assert images.endswith("c.png.")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_is_an_image_root(tmp_path, method):
    with zipfile.ZipFile(tmp_path / "all.zip", "w", method) as archive:
        archive.writestr("train/red.png", png("red"))
    file = write(tmp_path / "a.csv", "image,caption\n./red.png,Red\nblue.png,Blue\n")
    for root in ("all.zip", "all.zip/train"):
        red, blue = all_rows(opened(file, image_root=tmp_path / root))
        assert colours(red) == [(255, 0, 0)]
    assert digest_or_zeros(red.fields["images"][0]) == digest_or_zeros(str(write(tmp_path / "red.png", png("red"))))
    assert digest_or_zeros(blue.fields["images"][0]) == NO_DIGEST
    with pytest.raises(ValueError, match=r"all\.zip/train/blue\.png is missing"):
        read_image(blue.fields["images"][0])
    write(tmp_path / "all.zip", (tmp_path / "all.zip").read_bytes()[:-30])
    with pytest.raises(ValueError, match=r"all\.zip is cut short"):
        all_rows(opened(file, image_root=tmp_path / "all.zip"))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({"question": b"Why?", "answer": b"So."}, {"prompt": "Why?", "completion": "So."}),
        ({"prompt": b"Why?", "response.gz": gzip.compress(b"So.")}, {"prompt": "Why?", "completion": "So."}),
        ({"md": "# Café".encode()}, {"text": "# Café"}),
        ({"txt.gz": gzip.compress(b"Words")}, {"text": "Words"}),
        ({"json.gz": gzip.compress(b'{"text": "Words"}')}, {"text": "Words"}),
    ],
)
def test_a_member_is_its_text_whatever_its_ending(tmp_path, members, expected, packed):
    file = tar(tmp_path / "a.tar", [(f"0.{ending}", content) for ending, content in members.items()])
    (row,) = all_rows(opened(write(file, gzip.compress(file.read_bytes())) if packed else file))
    assert row.fields == expected


def quoting(record):
    return {"text": f"See {record['npy']}"}


def test_a_member_that_is_not_text_never_becomes_text(tmp_path):
    file = tar(tmp_path / "a.tar", [("0.npy", b"\x93NUMPY\0\1"), ("0.png", png("red")), ("0.question", b"Why?")])
    for column in ("npy", "images.0"):
        (broken,) = all_rows(opened(file, columns={"completion": column}))
        assert "is not text>" in broken.reason
    with pytest.raises(ValueError, match=r"0\.npy is not text"):
        all_rows(opened(file, convert=quoting))


@pytest.mark.parametrize("packed", [False, True])
def test_a_folder_from_img2dataset_reads_as_it_is(tmp_path, packed):
    facts = {"url": "https://example.org/a.png", "status": "success", "error_message": None, "width": 4, "exif": "{}"}
    for number in range(2):
        entries = [each | {"json": facts | {"caption": each["txt"]}} for each in samples(2, 2 * number)]
        file = shard(tmp_path / f"{number:05}.tar", [each | {"__key__": each["__key__"][4:]} for each in entries])
        if not packed:
            with tarfile.open(file) as archive:
                archive.extractall(file.with_suffix(""), filter="data")
            file.unlink()
        write(tmp_path / f"{number:05}.parquet", b"PAR1" * 9000)
        write(tmp_path / f"{number:05}_stats.json", '{"count": 2}')
    rows, found = all_rows(opened(tmp_path)), FoundFiles(tmp_path)
    assert shades(rows) == expected(4)
    assert not (found.refusals or found.warnings or any(row.refusals for row in rows))
