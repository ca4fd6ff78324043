"""Videos: when their frames are shown, which of them a model gets, and decoding no more than those need."""

import io
import re
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from packing.core.imports import require
from packing.media.files import Fault, faults_of
from packing.media.images import decode_image, image_shape
from packing.media.kinds import IMAGE, VIDEO, Item, Kind
from packing.media.medium import Medium, Read, run
from packing.pretrained.loading import choose_frames
from packing.pretrained.tokenizers import Span

# Named, since a playlist would have the library open whatever it lists.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,flv,asf,gif,ogg,wav,w64,aiff,flac,mp3,aac"
_LIST_RATE = 2.0  # Frames a second in a list of images, as Qwen takes it.
_CAN_SKIP = ("h264", "hevc")  # Their decoders can be told, frame by frame, to pass over one that no other refers to.
_MISSING_SECONDS = 0.5  # A file may end so much earlier than it says.

Pixels = NDArray[np.uint8]


@contextmanager
def opened(item: Item, data: bytes) -> Iterator[tuple[Any, list[Any]]]:
    """The stream of this item's kind and its packets, which are read but not decoded."""
    av = require("av", "Reading video and audio")
    options = {"format_whitelist": _CONTAINERS}
    with faults_of(item), av.open(io.BytesIO(data), container_options=options, metadata_errors="ignore") as container:
        covers = av.stream.Disposition.attached_pic
        streams = [each for each in getattr(container.streams, item.kind.name) if covers not in each.disposition]
        if not streams:
            raise Fault(f"has no {item.kind.name} in it")
        stream, packets = streams[0], [packet for packet in container.demux() if packet.size]
        if _is_cut_short(container, packets):
            raise Fault("is cut short; copy it again")
        if not (own := [packet for packet in packets if packet.stream_index == stream.index]):
            raise Fault("is empty")
        stream.codec_context.thread_count = 1  # Each worker is one core's worth.
        yield stream, own


def _is_cut_short(container: Any, packets: list[Any]) -> bool:
    # An MP3 without a table of its frames, and bare AAC, only guess their duration from their first bytes.
    is_guessed = container.format.name == "aac" or (container.format.name == "mp3" and not container.start_time)
    if is_guessed or not (container.duration and packets):
        return False
    last = (each for each in packets[-64:] if each.pts is not None)
    end = max((float((each.pts + (each.duration or 0)) * each.time_base) for each in last), default=np.inf)
    return end < container.duration / 1e6 - _MISSING_SECONDS


class Clip(NamedTuple):
    """A video as if its frames came at a steady rate, and those of them that are chosen."""

    width: int
    height: int
    frames: int
    rate: float
    chosen: tuple[int, ...] = ()


_TRIAL = Clip(64, 64, 4, _LIST_RATE, (0, 1, 2, 3))


class VideoFile:
    def __init__(self, stream: Any, packets: list[Any]) -> None:
        self._stream, self._packets, self._decoder = stream, packets, stream.codec_context
        # AVI, for one, stores no times at which frames are shown. They can then only be counted as they come out.
        times = [packet.pts for packet in packets]
        self._is_timed = None not in times and len(set(times)) == len(times) and stream.container.format.name != "avi"
        shown = [number for number, packet in enumerate(packets) if self._is_shown(packet)]
        self._shown = sorted(shown, key=times.__getitem__) if self._is_timed else shown
        self._keys = [number for number, packet in enumerate(packets) if packet.is_keyframe] or [0]

    def clip(self) -> Clip:
        """Decodes the first frame, which alone says how the picture is turned."""
        height, width, _ = self.pictures([0]).shape[1:]
        return Clip(width, height, len(self._shown), self._timing[0])

    def pictures(self, indices: Sequence[int]) -> Pixels:
        """Upright RGB frames of the `clip`, as [frames, height, width, 3]."""
        wanted = self._timing[1][list(indices)].tolist()
        found, size = {}, {"width": self._stream.width, "height": self._stream.height}
        for number, frame in self._decoded(set(wanted)) if self._is_timed else self._counted(set(wanted)):
            found[number] = _upright(frame, frame.to_ndarray(format="rgb24", threads=1, **size))
        if missing := set(wanted) - found.keys():
            raise Fault(f"does not decode at frame {min(missing):,}")
        return np.stack([found[number] for number in wanted])

    @cached_property
    def _timing(self) -> tuple[float, NDArray[np.intp]]:
        """The rate, and for each tick of it the frame that is on the screen then."""
        stream, count = self._stream, len(self._shown)
        declared = [float(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate]
        if not self._is_timed or count == 1:
            return (declared or [_LIST_RATE])[0], np.arange(count)
        times = np.array([self._packets[number].pts for number in self._shown]) * float(stream.time_base)
        times -= times[0]
        for rate in declared:
            if np.abs(times * rate - np.arange(count)).max() < 0.5:
                return rate, np.arange(count)
        last = self._packets[self._shown[-1]].duration
        rate = count / (times[-1] + (float(last * stream.time_base) if last else times[-1] - times[-2]))
        return rate, times.searchsorted(np.arange(count) / rate + 1e-6, "right") - 1

    def _decoded(self, wanted: set[int]) -> Iterator[tuple[int, Any]]:
        """These frames, each decoded from the key frame before it."""
        by_time = {self._packets[self._shown[number]].pts: number for number in wanted}
        runs: dict[int, int] = {}  # From a key frame's packet, the last packet that is needed.
        for last in sorted(self._shown[number] for number in wanted):
            key = max(bisect_right(self._keys, last) - 1, 0)
            # A frame that is shown before its key frame refers to the group before that too.
            first = self._keys[max(key - (self._packets[last].pts < self._packets[self._keys[key]].pts), 0)]
            runs[first] = last
        for first, last in runs.items():
            for packet in [*self._packets[first : last + 1], None]:
                if packet and self._decoder.name in _CAN_SKIP:
                    self._decoder.skip_frame = "DEFAULT" if packet.pts in by_time else "NONREF"
                for frame in self._decoder.decode(packet):
                    if frame.pts in by_time and not frame.is_corrupt:
                        yield by_time[frame.pts], frame
            self._decoder.flush_buffers()

    def _counted(self, wanted: set[int]) -> Iterator[tuple[int, Any]]:
        frames = (frame for packet in [*self._packets, None] for frame in self._decoder.decode(packet))
        yield from ((number, frame) for number, frame in zip(range(max(wanted) + 1), frames) if number in wanted)  # noqa: B905
        self._decoder.flush_buffers()

    def _is_shown(self, packet: Any) -> bool:
        """An edit can hide frames, and VP8 has some that only others refer to."""
        return not packet.is_discard and (self._decoder.name != "vp8" or bool(memoryview(packet)[0] & 0x10))


def _upright(frame: Any, pixels: Pixels) -> Pixels:
    """As the display matrix turns and mirrors it."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


class Frames(NamedTuple):
    clip: Clip
    pixels: Any  # A tensor of the chosen frames, as [frames, 3, height, width].


class Videos(Medium[Clip, Frames]):
    """Runs the processor on tensors that have a shape and no data, which takes no time whatever their size."""

    kind, is_quick = VIDEO, True

    def __init__(self, processor: Any, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(processor, options)
        self._sampler = choose_frames(processor, self._options)
        self._placeholders: dict[tuple[int, int, int], int] = {}

    def header(self, files: Sequence[Item], read: Read) -> Clip:
        if files[0].frame is None:
            with opened(files[0], read(files[0])) as (stream, packets):
                return self._with_choice(VideoFile(stream, packets).clip())
        clip = self._listed(files, read)
        for index in clip.chosen[1:]:
            image_shape(files[index].file, read(files[index]))
        return clip

    def expansion(self, clip: Clip, several: bool = False) -> str:
        """One that is nothing but placeholders tells no times, and so holds for all frames of that shape."""
        if (shape := (clip.width, clip.height, len(clip.chosen))) in self._placeholders:
            return self.placeholder * self._placeholders[shape]
        text = self._text(self.ids(self.placeholder, [clip]))
        if not text.replace(self.placeholder, ""):
            self._placeholders[shape] = text.count(self.placeholder)
        return text

    def costs(self, clip: Clip) -> dict[str, float]:
        return {"video_frames": len(clip.chosen)}

    def check_beside(self, kinds: Collection[Kind]) -> None:
        if IMAGE in kinds and self._are_images:
            raise ValueError("this model takes frames as images, so a chat cannot have both images and videos")

    def places(self, text: str) -> list[Span]:
        return [found.span() for found in self._replaced.finditer(text)]

    def blank(self, clip: Clip) -> Frames:
        import torch

        shape = len(clip.chosen), 3, clip.height, clip.width
        return Frames(clip, torch.empty(shape, dtype=torch.uint8, device="meta"))

    def load(self, files: Sequence[Item], read: Read) -> Frames:
        import torch

        if files[0].frame is None:
            with opened(files[0], read(files[0])) as (stream, packets):
                video = VideoFile(stream, packets)
                clip = self._with_choice(video.clip())
                pixels = video.pictures(clip.chosen)
        else:
            clip = self._listed(files, read)
            pictures = (decode_image(files[index].file, read(files[index])) for index in clip.chosen)
            pixels = np.stack([np.asarray(picture.resize((clip.width, clip.height))) for picture in pictures])
        return Frames(clip, torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous())

    def arguments(self, loaded: Sequence[Frames]) -> dict[str, Any]:
        settings = {"video_metadata": [_metadata(each.clip) for each in loaded], "do_sample_frames": False}
        if self._sampler.fps:  # Qwen's Omni models take the time between frames from this alone.
            settings["fps"] = self._sampler.fps
        settings["input_data_format"] = "channels_first"
        return {"videos": [[each.pixels for each in loaded]], "videos_kwargs": settings}

    def _with_choice(self, clip: Clip) -> Clip:
        sampler, chosen = self._sampler, range(clip.frames)
        if sampler.do_sample_frames:  # No more are asked for than the video has, which some processors refuse.
            fps, count = sampler.fps and min(sampler.fps, clip.rate), sampler.num_frames
            try:
                chosen = sampler.sample_frames(_metadata(clip), fps=fps, num_frames=count and min(count, clip.frames))
            except (ValueError, ZeroDivisionError) as error:
                raise Fault(f"has {clip.frames:,} frame(s), of which the processor cannot choose ({error})") from None
        return clip._replace(chosen=self._few_enough(chosen))

    def _listed(self, files: Sequence[Item], read: Read) -> Clip:
        """Such frames have been chosen already. The first gives the size of all."""
        shape, rate = image_shape(files[0].file, read(files[0])), self._options.get("fps") or _LIST_RATE
        return Clip(*shape, len(files), rate, self._few_enough(range(len(files))))

    def _few_enough(self, chosen: Sequence[int]) -> tuple[int, ...]:
        count = min(len(chosen), self._options.get("max_frames") or len(chosen))
        return tuple(int(chosen[number * len(chosen) // count]) for number in range(count))

    @cached_property
    def _are_images(self) -> bool:
        """InternVL and SmolVLM have one input for both."""
        arguments = self.arguments([self.blank(_TRIAL)])
        return VIDEO.model_input not in run(self._processor, self.placeholder, arguments, "a video")

    @cached_property
    def _replaced(self) -> re.Pattern[str]:
        """Qwen3-VL also replaces the two tokens around its placeholder, as it writes them around each frame."""
        start, end = (getattr(self._processor, f"vision_{side}_token", "") for side in ("start", "end"))
        wrapped = start + self.placeholder + end
        is_swallowed = start and self.ids(wrapped, [_TRIAL]) == self.ids(self.placeholder, [_TRIAL])
        return re.compile("|".join(map(re.escape, [wrapped] * bool(is_swallowed) + [self.placeholder])))


def _metadata(clip: Clip) -> Any:
    return require("transformers.video_utils", "A video").VideoMetadata(
        clip.frames, clip.rate, clip.width, clip.height, clip.frames / clip.rate, frames_indices=list(clip.chosen)
    )
