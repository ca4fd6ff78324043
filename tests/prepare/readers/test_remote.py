import gzip
import pickle
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from packing.core import paths, stamps
from packing.media.images import read_image
from packing.prepare.readers import ReadOptions
from packing.store.megatron import open_pairs
from tests.prepare.readers import servers
from tests.prepare.readers.helpers import (
    all_rows,
    colours,
    find_files,
    jsonl,
    megatron_pair,
    opened,
    png,
    serving,
    write,
)
from tests.prepare.readers.servers import SECRET

RECORDS = [{"text": f"row {number} é"} for number in range(200)]
TEXT = jsonl(RECORDS)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(paths, "_RETRY_SECONDS", (0, 0, 0))


def contents(given, **options):
    return [row.fields for row in all_rows(opened(given, **options), 2000)]


def test_each_container_reads_from_a_bucket_as_from_a_disk(s3, tmp_path):
    write(tmp_path / "a.jsonl", TEXT)
    write(tmp_path / "b.jsonl.gz", gzip.compress(TEXT.encode()))
    write(tmp_path / "deep/c.csv", "text\n" + "\n".join(record["text"] for record in RECORDS))
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "d.parquet", row_group_size=70)
    pyarrow.feather.write_feather(pa.Table.from_pylist(RECORDS), tmp_path / "e.arrow")
    write(tmp_path / ".hidden/f.jsonl", TEXT)
    url = s3.put_folder(tmp_path)
    assert find_files(url) == [str(file).replace(str(tmp_path), url) for file in find_files(tmp_path)]
    assert contents(url) == RECORDS * 5
    assert find_files(f"{url}/**/*.jsonl") == [f"{url}/a.jsonl"]
    assert find_files(f"{url}/deep/") == [f"{url}/deep/c.csv"]
    with pytest.raises(FileNotFoundError, match="No file or folder matches s3://"):
        find_files(f"{url}/*.tsv")


def test_a_listing_of_several_pages_is_read_to_its_end(s3, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "3")
    urls = [s3.put(f"data/{number}.jsonl", TEXT) for number in range(8)]
    assert find_files(f"{s3.url}/data/*.jsonl") == find_files(f"{s3.url}/data") == urls
    assert any("continuation-token" in query for _, _, query, _ in s3.server.requests)


def test_the_key_takes_no_data_and_follows_the_content_not_the_place(s3):
    first, copy = opened(s3.put("a.jsonl", TEXT)).key(), opened(s3.put("copy/a.jsonl", TEXT)).key()
    assert first == copy != opened(s3.put("a.jsonl", TEXT.replace("row", "Row"))).key()
    assert s3.server.downloaded() == 0


def test_a_shard_fetches_its_own_range_only(s3):
    source = opened(s3.put("a.jsonl", TEXT))
    shard = list(source.shards(1000))[2]
    s3.server.requests.clear()
    assert len(list(source.read(shard))) > 10
    assert s3.server.downloaded() == shard.size


def test_a_lost_connection_or_a_short_answer_is_tried_again(s3):
    url = s3.put("a.jsonl", TEXT)
    s3.server.faults += ["cut", "short", 503, None, "short"]
    assert contents(url) == RECORDS
    assert not s3.server.faults


def test_a_lasting_fault_is_an_error_and_not_the_end_of_the_file_nor_a_broken_row(s3):
    rows, image = s3.put("a.jsonl.gz", gzip.compress(TEXT.encode())), s3.put("a.png", png("red"))
    s3.server.faults += ["short"] * 100
    for attempt in (lambda: contents(rows), lambda: read_image(image), lambda: stamps.digest_or_zeros(image)):
        with pytest.raises(ConnectionError, match=r"s3://.* failed 4 times"):
            attempt()


@pytest.mark.parametrize(
    "replacement", [TEXT.replace("row", "Row"), TEXT[:100], None], ids=["same size", "cut", "gone"]
)
def test_an_object_that_changes_in_mid_build_is_named(s3, replacement):
    source = opened(url := s3.put("a.jsonl", TEXT))
    first, *_, last = source.shards(1000)
    list(source.read(first))
    s3.put("a.jsonl", replacement) if replacement else s3.system.rm_file(url)
    with pytest.raises(ValueError, match=r"a\.jsonl changed while it was being read"):
        list(source.read(last))


def test_images_are_found_beside_the_rows_or_in_a_zip(s3, tmp_path):
    rows = s3.put("set/metadata.csv", "image,caption\nred.png,Red\n")
    s3.put("set/Images/red.png", png("red"))
    assert colours(all_rows(opened(rows))[0]) == [(255, 0, 0)]
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("padding", bytes(1 << 20))
        archive.writestr("red.png", png("blue"))
    root = s3.put("a.zip", (tmp_path / "a.zip").read_bytes())
    assert colours(all_rows(opened(rows, image_root=root))[0]) == [(0, 0, 255)]
    assert s3.server.downloaded() < 1 << 18


def test_an_image_is_fetched_again_only_when_its_version_changes(s3, tmp_path):
    urls = [s3.put("a.png", png("red")), f"{s3.url}/missing.png"]
    first = stamps.file_digests(urls, tmp_path / "memo").tolist()
    s3.server.requests.clear()
    assert stamps.file_digests(urls, tmp_path / "memo").tolist() == first
    assert s3.server.downloaded() == 0
    s3.put("a.png", png("blue"))
    assert first[0] != stamps.file_digests(urls, tmp_path / "memo").tolist()[0] != first[1] == stamps.NO_DIGEST


def test_megatron_tokens_are_fetched_sample_by_sample(s3, tmp_path):
    megatron_pair(tmp_path / "a", [[1, 2], [9] * 50_000, [3, 4, 5]])
    source = opened(s3.put_folder(tmp_path) + "/a")
    assert [run.lengths.tolist() for run in all_rows(source)] == [[2, 50_000, 3]]
    tokens = open_pairs(*serving(source))
    assert [tokens.ids(2).tolist(), tokens.ids(1, 7, 9).tolist()] == [[3, 4, 5], [9, 9]]
    assert s3.server.downloaded() < 1000
    s3.put("a.bin", bytes(2 * 50_005))
    with pytest.raises(ValueError, match="has changed since"):
        open_pairs(*serving(source))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_web_server_is_read_with_or_without_ranges(web, tmp_path, ranges):
    web.ranges = ranges
    for name in ("0.jsonl", "1.jsonl"):
        write(tmp_path / "site" / name, TEXT)
    web.faults += [503, "cut", "short"]
    assert contents(f"{web.endpoint}/{{0..1}}.jsonl") == RECORDS * 2
    assert opened(f"{web.endpoint}/0.jsonl").key() != opened(f"{web.endpoint}/1.jsonl").key()  # Its tags are times.
    with pytest.raises(FileNotFoundError, match=r"2\.jsonl"):
        opened(f"{web.endpoint}/{{0..2}}.jsonl")


def test_other_file_systems_work_too(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("inner/a.jsonl", TEXT)
    assert contents(f"zip://inner/*.jsonl::{tmp_path}/all.zip") == RECORDS
    assert contents(f"file://{write(tmp_path / 'a.jsonl', TEXT)}") == RECORDS
    with pytest.raises(ValueError, match="not a URL that fsspec knows"):
        opened("nothing://a.jsonl")


@pytest.mark.parametrize(
    "url",
    [
        f"s3://dummy:{SECRET}@bucket/a.jsonl",
        f"s3://dummy:a/{SECRET}@bucket/a.jsonl",
        f"http://{SECRET}@127.0.0.1/a.jsonl",
        f"http://127.0.0.1/a.jsonl?X-Amz-Expires=9&X-Amz-Signature={SECRET}",
        f"http://127.0.0.1/a.jsonl?sv=1&sig={SECRET}",
        f"http://127.0.0.1/a.jsonl?jwt={SECRET}",
    ],
)
def test_a_url_with_credentials_is_refused_without_repeating_them(s3, url):
    for attempt in (lambda: opened(url), lambda: ReadOptions(image_root=url)):
        with pytest.raises(ValueError, match=r"a\.jsonl was given with credentials") as caught:
            attempt()
        assert SECRET not in str(caught.value)


def test_a_refused_link_in_a_row_is_named_without_its_password(tmp_path):
    file = write(tmp_path / "a.jsonl", jsonl([{"image": "http://me:pw@127.0.0.1/a.png", "caption": "A"}]))
    (error,) = all_rows(opened(file))
    assert "'http://127.0.0.1/a.png'" in error.reason


def test_a_port_or_a_revision_is_no_credential():
    for url in ("http://127.0.0.1:8000/a@2x.png", "hf://datasets/a/b@main/c.json", "abfs://box@account/a.json"):
        assert paths.absolute(url) == paths.redacted(url) == url


def test_a_source_carries_no_credentials_to_its_workers(s3):
    source = opened(s3.put("a.jsonl", TEXT))
    assert SECRET.encode() not in pickle.dumps([list(source.shards()), source.key(), source])


@pytest.mark.parametrize("pattern", ["*/*.jsonl", "**/*.jsonl", "p*/?.jsonl", "**", ""])
def test_a_folder_that_cannot_be_listed_is_not_taken_for_an_empty_one(s3, pattern):
    urls = [s3.put(f"part{number}/a.jsonl", TEXT) for number in range(3)]
    assert find_files(f"{s3.url}/{pattern}") == urls
    s3.server.unlisted["part1"] = 403
    with pytest.raises(PermissionError, match="part1 is refused"):
        find_files(f"{s3.url}/{pattern}")


def test_a_listing_that_keeps_failing_stops_the_search(monkeypatch):
    memory = fsspec.filesystem("memory")
    memory.pipe({f"/failing/{name}/a.jsonl": b"{}" for name in "xy"})
    real = type(memory).ls

    def ls(self, path, **options):
        if path.endswith("y"):
            raise OSError(16, "Slow down")
        return real(self, path, **options)

    monkeypatch.setattr(type(memory), "ls", ls)
    with pytest.raises(ConnectionError, match="failing/y failed 4 times"):
        find_files("memory://failing/*/*.jsonl")


def test_an_image_that_is_refused_is_no_broken_row(s3):
    image = s3.put("a.png", png("red"))
    s3.server.faults += [403] * 100
    for attempt in (read_image, stamps.digest_or_zeros):
        with pytest.raises(PermissionError, match="check your credentials"):
            attempt(image)


def test_a_web_server_that_compresses_is_asked_for_the_plain_file():
    from werkzeug.wrappers import Request, Response

    @Request.application
    def app(request):
        packs = "gzip" in request.accept_encodings
        body = gzip.compress(TEXT.encode()) if packs else TEXT.encode()
        response = Response(body, headers={"ETag": '"1"', **({"Content-Encoding": "gzip"} if packs else {})})
        return response.make_conditional(request, accept_ranges=True, complete_length=len(body))

    with servers.serving(app) as server:
        assert contents(f"{server.endpoint}/a.jsonl") == RECORDS
