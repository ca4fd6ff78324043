"""Audio: how many samples a file decodes to, found without decoding it, and those samples at the processor's rate."""

import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from packing.core.imports import require
from packing.media.files import Fault, faults_of
from packing.media.kinds import AUDIO, Item
from packing.media.medium import Medium, Read
from packing.media.videos import opened

# In these, packets of one duration decode to one number of samples, but for those at either end.
_STEADY_CODECS = ("pcm_", "flac", "alac", "mp3", "aac", "opus", "libopus")
_AT_EACH_END = 8
_USUAL_WINDOW_SECONDS = 30

Samples = NDArray[np.float32]


def count_samples(item: Item, data: bytes, rate: int) -> int:
    """How many `decode_audio` gives.

    The duration in a header will not do: decoders drop what encoders add at both ends, and only sometimes all of it.
    So the ends are decoded, and the packets between them are counted.
    """
    with opened(item, data) as (stream, packets):
        decoder, middle = stream.codec_context, packets[_AT_EACH_END:-_AT_EACH_END]
        frames = [frame for packet in packets[:_AT_EACH_END] for frame in decoder.decode(packet)]
        rest, count = packets[_AT_EACH_END:], 0
        if frames and decoder.name.startswith(_STEADY_CODECS) and _each_gives(frames[-1], middle, stream):
            rest, count = packets[-_AT_EACH_END:], frames[-1].samples * len(middle)
        count += sum(frame.samples for frame in frames)
        count += sum(frame.samples for packet in [*rest, None] for frame in decoder.decode(packet))
        if not count:
            raise Fault("is empty")
        return _resampled(count, decoder.sample_rate, rate)


def _each_gives(frame: Any, packets: list[Any], stream: Any) -> bool:
    """Whether each packet lasts as long as this frame. Matroska rounds to milliseconds."""
    ticks = frame.samples / frame.sample_rate / stream.time_base
    durations = {None if packet.is_discard else packet.duration for packet in packets}
    return bool(packets) and all(duration and abs(duration - ticks) < 1 for duration in durations)


def decode_audio(item: Item, data: bytes, rate: int) -> Samples:
    """The mean of the channels, at this rate."""
    av = require("av", "Reading audio")
    with opened(item, data) as (stream, packets):
        decoder, as_floats = stream.codec_context, av.AudioResampler(format="fltp")
        frames = (frame for packet in [*packets, None] for frame in decoder.decode(packet))
        pieces = [each.to_ndarray().mean(axis=0) for frame in frames for each in as_floats.resample(frame)]
        samples = np.concatenate(pieces)
        if decoder.sample_rate == rate:
            return samples
        # Silence follows, as the resampler holds back the last few samples.
        frame = av.AudioFrame.from_ndarray(np.pad(samples, (0, 1024))[None], format="fltp", layout="mono")
        frame.sample_rate = decoder.sample_rate
        resampler = av.AudioResampler(rate=rate)
        pieces = [each.to_ndarray()[0] for each in (*resampler.resample(frame), *resampler.resample(None))]
        return np.concatenate(pieces)[: _resampled(len(samples), decoder.sample_rate, rate)]


def _resampled(count: int, rate: int, new_rate: int) -> int:
    return -(-count * new_rate // rate)


class Audio(Medium[int, Samples]):
    """A clip's header is its number of samples. The processor is asked what so much silence becomes."""

    kind = AUDIO

    def __init__(self, processor: Any, options: Mapping[str, Any] | None = None) -> None:
        super().__init__(processor, options)
        self._extractor = getattr(processor, "feature_extractor", None) or processor.audio_processor
        self._rate: int = self._extractor.sampling_rate
        self._window: int = getattr(self._extractor, "n_samples", _USUAL_WINDOW_SECONDS * self._rate)
        self._heard = self._window  # The longest clip that is known to be taken whole.
        self._counts: list[int] = []  # In order, those that the processor was asked about,
        self._texts: list[str] = []  # and its answers.

    def header(self, files: Sequence[Item], read: Read) -> int:
        count = count_samples(files[0], read(files[0]), self._rate)
        # Processors cut off what their model cannot hear, and its transcript would then be learnt from nothing.
        if count > self._heard and self._expansion(count - self._rate // 10) == self._expansion(count + self._window):
            with faults_of(files[0]):
                raise Fault(f"lasts {count / self._rate:.1f} s, of which the processor drops the end; cut it shorter")
        self._heard = max(self._heard, count)
        return count

    def expansion(self, count: int, several: bool = False) -> str:
        if not (text := self._expansion(count)):
            raise ValueError(f"an audio clip of {count / self._rate:.3f} s is too short to give a token; leave it out")
        return text

    def costs(self, count: int) -> dict[str, float]:
        return {"audio_seconds": count / self._rate}

    def blank(self, count: int) -> Samples:
        return np.zeros(count, np.float32)

    def load(self, files: Sequence[Item], read: Read) -> Samples:
        return decode_audio(files[0], read(files[0]), self._rate)

    def arguments(self, loaded: Sequence[Samples]) -> dict[str, Any]:
        return {"audio": list(loaded), "audio_kwargs": {"sampling_rate": self._rate}}

    def _expansion(self, count: int) -> str:
        """A longer clip never has fewer tokens, so one between two that have the same needs no run of the processor."""
        below, above = bisect_right(self._counts, count) - 1, bisect_left(self._counts, count)
        if below >= 0 and above < len(self._counts) and self._texts[below] == self._texts[above]:
            return self._texts[below]
        with _without_spectrogram(self._extractor):
            text = sys.intern(self._text(self.ids(self.placeholder, [count])))
        self._counts.insert(above, count)
        self._texts.insert(above, text)
        return text


@contextmanager
def _without_spectrogram(extractor: Any) -> Iterator[None]:
    """Whisper's, which most models use, is nearly all of the work and has no say in the number of tokens."""

    def zeros(waveforms: Samples, device: str) -> Samples:
        return np.zeros((len(waveforms), extractor.feature_size, waveforms.shape[1] // extractor.hop_length), "f4")

    extractor._torch_extract_fbank_features = zeros
    try:
        yield
    finally:
        del extractor._torch_extract_fbank_features
