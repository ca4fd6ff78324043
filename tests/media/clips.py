"""Video and audio files, made with PyAV."""

from fractions import Fraction

import av
import numpy as np

VIDEO_CODECS = {".webm": "libvpx-vp9", ".avi": "mpeg4"}
AUDIO_CODECS = {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "libmp3lame", ".ogg": "libopus", ".webm": "libopus"}


def picture_of(number, size):
    """Its top left quarter is red, and the grey of its lower half gives its number."""
    width, height = size
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[: height // 2, : width // 2, 0] = 255
    pixels[height // 2 :] = 16 + 4 * (number % 56)
    return pixels


def numbers_of(frames):
    return [round((frame[-4:].mean() - 16) / 4) for frame in frames]


def video(path, frames=12, size=(64, 48), rate=10, times=None, codec=None, turn=None, options=None, muxing=None):
    """`times` are in milliseconds, and `turn` is degrees anticlockwise and whether to mirror."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=muxing) as container:
        codec = codec or VIDEO_CODECS.get(path.suffix, "libx264")
        stream = container.add_stream(codec, rate=Fraction(rate), options=options or {"g": "8"})
        stream.width, stream.height = size
        stream.codec_context.thread_count = 1
        if codec in ("mpeg4", "libvpx"):
            stream.bit_rate = 2_000_000
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        for number in range(len(times) if times else frames):
            frame = av.VideoFrame.from_ndarray(picture_of(number, size), format="rgb24")
            frame.pts = times[number] if times else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def tone(seconds, rate, pitch=440):
    return (0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def audio(path, seconds=1.0, rate=16000, pitches=(440,), codec=None, muxing=None):
    """With a channel for each pitch."""
    path.parent.mkdir(parents=True, exist_ok=True)
    layout = ("mono", "stereo")[len(pitches) - 1]
    with av.open(str(path), "w", options=muxing) as container:
        stream = container.add_stream(codec or AUDIO_CODECS.get(path.suffix, "aac"), rate=rate, layout=layout)
        channels = np.stack([tone(seconds, rate, pitch) for pitch in pitches])
        frame = av.AudioFrame.from_ndarray(channels, format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def every_frame(path):
    """Decoded from start to end, with nothing of ours in between."""
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def every_sample(path):
    """The same for the first channel's samples, at the file's own rate."""
    with av.open(str(path)) as container:
        floats = av.AudioResampler(format="fltp")
        return np.concatenate([f.to_ndarray()[0] for each in container.decode(audio=0) for f in floats.resample(each)])
