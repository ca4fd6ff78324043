"""Rows with video and audio. No file is opened here, so none need be a real clip."""

import base64

import datasets
import pyarrow as pa
import pytest

from tests.prepare.readers.helpers import all_rows, fields, opened, png, tar, write

DATA = b"RIFF and so on"
CODED = base64.b64encode(DATA).decode()


def asking(content):
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "A."}]}


def outline(row):
    """The first turn, with a marker for each part that is not text."""
    return "".join(part.get("text", f"<{part['type']}>") for part in row["messages"][0]["content"])


@pytest.mark.parametrize(("kind", "name"), [("video", "a.mp4"), ("audio", "a.wav")])
@pytest.mark.parametrize(
    "spelled",
    [
        lambda kind, name: asking(f"<{kind}>\nWho?") | {kind: name},
        lambda kind, name: asking("Who?") | {f"{kind}s": [name]},
        lambda kind, name: asking("Who?") | {f"{kind}_path": name},
        lambda kind, name: asking("Who?") | {"file_name": name},
        lambda kind, name: {"question": "Who?", "answer": "A.", kind: {"path": name, "bytes": None}},
        lambda kind, name: asking([{"type": kind}, "\nWho?"]) | {kind: name},
        lambda kind, name: asking([{"type": kind, kind: name}, "\nWho?"]),
        lambda kind, name: asking([{"type": kind, "path": name}, "\nWho?"]),
        lambda kind, name: asking([{"type": kind, f"{kind}_url": name}, "\nWho?"]),
        lambda kind, name: asking([{"type": f"{kind}_url", f"{kind}_url": {"url": name}}, "\nWho?"]),
        lambda kind, name: asking([{kind: name}, "\nWho?"]),
        lambda kind, name: asking([{"fileData": {"mimeType": f"{kind}/x", "fileUri": name}}, "\nWho?"]),
    ],
)
def test_every_spelling_gives_the_same_row(recognise, tmp_path, kind, name, spelled):
    row = recognise(spelled(kind, name))
    assert (outline(row), row[f"{kind}s"]) == (f"<{kind}>\nWho?", [str(tmp_path / name)])
    assert row.keys() == {"messages", f"{kind}s"}


def test_openais_audio_is_held_in_the_row(recognise):
    part = {"type": "input_audio", "input_audio": {"data": CODED, "format": "wav"}}
    assert recognise(asking([part]))["audios"] == [DATA]


def test_kinds_share_a_row_each_in_its_places(recognise):
    media = {"images": ["a.png"], "videos": ["a.mp4", "b.mp4"], "audio": "a.wav"}
    assert outline(recognise(asking("<video><audio>Or<video><image>") | media)) == "<video><audio>Or<video><image>"
    assert outline(recognise(asking("Who?") | media)) == "<image>\n<video>\n<video>\n<audio>\nWho?"
    assert outline(recognise(asking("<video>Who?") | media, columns={"video": None, "audio": None})).count("\n") == 1
    with pytest.raises(ValueError, match=r"1 video placeholder\(s\) but 2 video"):
        recognise(asking("<video>Who?") | media)


def test_a_list_of_images_is_one_video(recognise, tmp_path):
    frames = ["0.jpg", "1.jpg"]
    expected = [tuple(str(tmp_path / name) for name in frames)]
    for record in ({"video": frames}, {"videos": [frames]}, asking([{"type": "video", "video": frames}])):
        assert recognise(asking("Who?") | record)["videos"] == expected
    (row,) = all_rows(opened([asking("Who?") | {"video": [png("red"), png("blue")]}]))
    assert row.fields["videos"] == [(png("red"), png("blue"))]


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"audio": "a.wav", "text": "A."}, "<audio>\nTranscribe this audio."),
        ({"audio": "a.mp3", "sentence": "A.", "path": "a.mp3"}, "<audio>\nTranscribe this audio."),
        ({"file_name": "a.flac", "transcription": "A."}, "<audio>\nTranscribe this audio."),
        ({"audio_filepath": "a.wav", "text": "A.", "offset": 0, "duration": 2}, "<audio>\nTranscribe this audio."),
        ({"audio": "a.wav", "caption": "A."}, "<audio>\nDescribe this audio in one sentence."),
        ({"file_name": "a.mp4", "text": "A."}, "<video>\nDescribe this video in one sentence."),
        ({"video": "a.mp4", "transcript": "A."}, "<video>\nTranscribe this video."),
    ],
)
def test_a_clip_with_its_text_gets_a_prompt_that_fits(recognise, record, prompt):
    row = recognise(record)
    assert (outline(row), row["messages"][1]["content"]) == (prompt, "A.")


@pytest.mark.parametrize(
    ("record", "key"),
    [
        (asking([{"type": "video", "video": "a.mp4", "video_start": 3}]), "video_start"),
        (asking([{"fileData": {"fileUri": "a.mp4"}, "videoMetadata": {"endOffset": "9s"}}]), "endOffset"),
        ({"audio_filepath": "a.wav", "text": "A.", "offset": 1.5}, "offset"),
        ({"video": "a.mp4", "caption": "A.", "start_time": 0, "end_time": "0:09"}, "end_time"),
    ],
)
def test_a_stretch_of_a_file_is_not_taken_for_all_of_it(recognise, record, key):
    with pytest.raises(ValueError, match=rf"stretch.*`ignore: \[{key}\]`"):
        recognise(record)
    assert recognise(record, ignore=key)["messages"]


def test_clips_are_read_from_a_tar_or_from_beside_their_text(tmp_path):
    members = [("0.flac", DATA), ("0.txt", b"A."), ("1.json", b'{"caption": "B.", "start": 4}'), ("1.mp4", DATA)]
    for name, content in members[:2]:
        write(tmp_path / "unpacked" / name, content)
    heard, seen = fields(tar(tmp_path / "a.tar", members))
    (unpacked,) = all_rows(opened(tmp_path / "unpacked"))
    assert outline(heard) == outline(unpacked.fields) == "<audio>\nTranscribe this audio."
    assert heard["audios"][0].endswith(":0.flac")
    assert seen["videos"][0].endswith(":1.mp4")


@pytest.mark.parametrize(("kind", "feature"), [("audio", datasets.Audio), ("video", datasets.Video)])
def test_hugging_faces_features_are_read_without_decoding(tmp_path, kind, feature):
    features = datasets.Features({kind: feature(), "text": datasets.Value("string")})
    columns = {kind: [{"bytes": DATA, "path": "a"}, {"bytes": None, "path": "/clips/b"}], "text": ["A.", "B."]}
    rows = datasets.Dataset(pa.Table.from_pydict(columns, features.arrow_schema))
    assert [row.fields[f"{kind}s"] for row in all_rows(opened(rows))] == [[DATA], ["/clips/b"]]
