"""CPU time to plan a clip of about a minute, against processing it, and to decode the chosen frames, against all.

    .venv-vision/bin/python scripts/benchmark_media.py [--clips 12]

Planning is what a further clip adds to a whole build, hashing its file included. Every clip has another length.
Processing is decoding what is needed and running the processor, as in serving.
"""

import argparse
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import av
import numpy as np
import torch
from benchmark_prepare import ROOT, report, seconds, write_rows

from packing.media.kinds import VIDEO, Item
from packing.media.videos import VideoFile, opened
from packing.prepare import SourceOptions, prepare_source

sys.path.append(str(ROOT))
from tests.media.clips import audio
from tests.prepare.tokenize.processors import saved_processor

RATE, WIDTH, HEIGHT = 30, 1280, 720


def film(path: Path) -> Path:
    """A texture that drifts, in H.264 with a key frame every two seconds."""
    texture = np.random.default_rng(0).integers(0, 256, (HEIGHT // 8, WIDTH, 3), np.uint8).repeat(16, 0).repeat(16, 1)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=RATE, options={"preset": "veryfast", "g": str(2 * RATE)})
        stream.width, stream.height = WIDTH, HEIGHT
        for number in range(60 * RATE):
            pixels = np.ascontiguousarray(texture[number // 4 :, number:][:HEIGHT, :WIDTH])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return path


def shortened(whole: Path, steps: int) -> Path:
    """By a fifth of a second for each step."""
    path = whole.with_stem(f"less-{steps}")
    with av.open(str(whole)) as source, av.open(str(path), "w") as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux() if packet.size]
        for packet in packets[: max(len(packets) - 6 * steps, 1)]:
            packet.stream = stream
            copy.mux(packet)
    return path


def compare(family: str, kind: str, files: list[Path], **options: object) -> None:
    folder = Path(tempfile.mkdtemp(dir=files[0].parent))
    settings = SourceOptions(tokenizer=str(saved_processor(family, folder, real_size=True)), **options)

    def built(name: str, own: list[Path]):
        rows = write_rows(folder / name, ({kind: str(file), "caption": "A clip."} for file in own), 1)
        return prepare_source(rows, settings, cache_dir=folder, num_workers=1)

    first, second, *others = files
    built("first.jsonl", [first])[0]
    one, many = seconds(lambda: built("one.jsonl", [second])), seconds(lambda: built("rows.jsonl", others))
    planning, store = (many - one) / (len(others) - 1), built("rows.jsonl", others)
    processing = seconds(lambda: store[0])
    shown = f"{processing * 1e3:,.0f} ms", f"{planning * 1e3:,.1f} ms"
    report(f"planning {files[0].suffix} for {family}", *shown, processing / planning, ">= 50")


def decoding(file: Path) -> None:
    def pictures(step: int) -> None:
        with opened(Item(VIDEO, str(file)), file.read_bytes()) as (stream, packets):
            VideoFile(stream, packets).pictures(range(0, len(packets), step))

    def from_start_to_end(step: int) -> None:
        with av.open(str(file)) as container:
            frames = enumerate(container.decode(video=0))
            np.stack([frame.to_ndarray(format="rgb24") for number, frame in frames if number % step == 0])

    for step in RATE // 2, 60 * RATE // 8 + 1:
        plain, ours = (seconds(lambda way=way, step=step: way(step)) for way in (from_start_to_end, pictures))
        report(f"decoding one frame in {step}", f"{plain:.2f} s", f"{ours:.2f} s", plain / ours, "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clips", type=int, default=12)
    numbers = range(parser.parse_args().clips + 2)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        for ending in "wav", "flac", "mp3", "m4a":
            files = [audio(Path(temporary, f"{n}.{ending}"), 60 - n / 3, 44100, (440, 550)) for n in numbers]
            compare("audioflamingo3", "audio", files)
        whole = film(Path(temporary, "whole.mp4"))
        decoding(whole)
        for family in ("qwen2_5_vl", "qwen3_vl") if find_spec("torchvision") else ():
            compare(family, "video", [shortened(whole, n) for n in numbers], video={"fps": 2, "max_frames": 64})


if __name__ == "__main__":
    main()
