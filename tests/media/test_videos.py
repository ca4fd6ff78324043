"""Reading videos. What a processor makes of them needs torchvision, and is tested in tests/vision."""

import random

import av
import numpy as np
import pytest

from packing.media.kinds import VIDEO, Item
from packing.media.videos import VideoFile, opened
from tests.media.clips import audio, every_frame, numbers_of, picture_of, video
from tests.prepare.support import SMOLLM, chat, prepare


def read(path, indices=None):
    with opened(Item(VIDEO, str(path)), path.read_bytes()) as (stream, packets):
        file = VideoFile(stream, packets)
        clip = file.clip()
        return clip, file.pictures(range(clip.frames) if indices is None else indices)


OPEN_GROUPS = {"x264-params": "open-gop=1:keyint=8:bframes=3:b-adapt=0"}


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"options": OPEN_GROUPS}),
        ("a.mp4", {"codec": "libx265", "options": {"x265-params": "keyint=8:log-level=none:pools=none"}}),
        ("a.mp4", {"muxing": {"movflags": "frag_keyframe+empty_moov"}}),
        ("a.mkv", {}),
        ("a.mkv", {"rate": "30000/1001"}),
        ("a.webm", {"rate": 30}),
        ("a.webm", {"codec": "libvpx"}),
        ("a.avi", {"options": {"bf": "2"}}),
        ("a.ts", {}),
    ],
)
def test_any_choice_of_frames_is_what_decoding_them_all_gives(tmp_path, name, how):
    file = video(tmp_path / name, 41, **how)
    whole, chance = every_frame(file), random.Random(0)
    for indices in (range(41), [40], [7, 7, 8], *(sorted(chance.sample(range(41), n)) for n in (2, 5, 9, 20))):
        clip, pictures = read(file, indices)
        assert np.array_equal(pictures, whole[list(indices)]), indices
    assert clip[:3] == (64, 48, 41)
    assert clip.rate == pytest.approx(29.97 if "/" in str(how.get("rate")) else how.get("rate", 10), abs=1e-3)


def test_frames_that_an_edit_hides_are_not_counted(tmp_path):
    with av.open(str(video(tmp_path / "a.mp4", 20))) as whole, av.open(str(tmp_path / "cut.mp4"), "w") as cut:
        stream = cut.add_stream_from_template(whole.streams.video[0])
        for packet in filter(lambda packet: packet.size, whole.demux()):
            hidden = int(0.3 / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts - hidden, packet.dts - hidden, stream
            cut.mux(packet)
    assert numbers_of(read(tmp_path / "cut.mp4")[1]) == list(range(3, 20))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm"])
def test_frames_at_a_varying_rate_are_chosen_by_time(tmp_path, name):
    times = [*range(0, 1000, 50), *range(1000, 4000, 500)]
    clip, pictures = read(video(tmp_path / name, times=times, options={"bf": "0"}))
    assert 3.5 < clip.frames / clip.rate <= 4.01
    assert numbers_of(pictures) == [np.searchsorted(times, 1000 * n / clip.rate + 0.01) - 1 for n in range(clip.frames)]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_video_is_turned_as_a_player_would(tmp_path, degrees, mirrored):
    clip, pictures = read(video(tmp_path / "a.mp4", 2, turn=(degrees, mirrored)))
    expected = np.rot90(picture_of(0, (64, 48)), degrees // 90)[:, :: -1 if mirrored else 1]
    assert (clip.height, clip.width, 3) == expected.shape
    assert np.abs(pictures[0].astype(int) - expected).mean() < 5


def test_only_what_the_chosen_frames_need_is_decoded(tmp_path):
    class Counting:
        def __init__(self, decoder):
            vars(self).update(name=decoder.name, flush_buffers=decoder.flush_buffers, real=decoder, frames=[])

        def decode(self, packet):
            self.real.skip_frame = self.skip_frame
            self.frames += (frames := self.real.decode(packet))
            return frames

    path = video(tmp_path / "a.mp4", 48, options={"x264-params": "keyint=16:scenecut=0:bframes=3:b-adapt=0"})
    with opened(Item(VIDEO, str(path)), path.read_bytes()) as (stream, packets):
        file = VideoFile(stream, packets)
        file._decoder = counting = Counting(file._decoder)
        assert numbers_of(file.pictures([16, 44])) == [16, 44]
    assert len(counting.frames) <= 1 + 7  # A key frame, and every second one of the 13 from the next.


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm"])
def test_a_video_that_is_cut_short_is_named(tmp_path, name):
    file = video(tmp_path / name, 200, muxing={"movflags": "faststart"} if name == "a.mp4" else None)
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])
    with pytest.raises(ValueError, match=f"the video .*{name} is cut short"):
        read(file, [0])


def test_a_file_that_is_no_video_is_named(tmp_path):
    (tmp_path / "page.mp4").write_text("<html>Not found</html>")
    (tmp_path / "list.mp4").write_text(f"ffconcat version 1.0\nfile {video(tmp_path / 'a.mp4').name}\n")
    for name, message in [("page.mp4", "cannot be read"), ("list.mp4", "cannot be read")]:
        with pytest.raises(ValueError, match=f"the video .*{name} {message}"):
            read(tmp_path / name)
    with pytest.raises(ValueError, match="has no video in it"):
        read(audio(tmp_path / "sound.mp4"))


def test_a_model_that_takes_no_video_says_so_and_the_remedy_works(tmp_path):
    rows = [chat("What happens?", "Nothing.") | {"video": str(video(tmp_path / "a.mp4"))}]
    with pytest.raises(ValueError, match=r"line 1 has a video, which needs a model .* `columns: {videos: null}`"):
        prepare(tmp_path, rows, tokenizer=SMOLLM, on_error="skip")
    assert len(prepare(tmp_path, rows, tokenizer=SMOLLM, columns={"videos": None})) == 1
