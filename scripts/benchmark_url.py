"""Times training from a plan at a URL: the first batch, a machine's bytes and requests, and a rank's tokens a second.

python scripts/benchmark_url.py [--tokens 15e6] [--max-length 4096] [--delay 0.03]

The client is s3fs. The store is a small server on loopback that waits before each answer. Samples have 418 tokens on
average. Each run has a process and an empty cache of its own, which is too small for the plan.
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

from aiohttp import web
from benchmark_prepare import last_line, report, write_rows

from packing.recipe import Recipe, build_folder

RANKS = """
import json, sys, time
from itertools import islice
import s3fs
from packing import MixedPackedDataloader, PackBatchSampler, PackCollator
import packing.recipe
url, ranks, of, packs = sys.argv[1], *map(int, sys.argv[2:])
s3fs.S3FileSystem().connect()
began = time.perf_counter()
dataset, collate, times, tokens = MixedPackedDataloader.from_recipe(url), PackCollator(), [], 0
for rank in range(ranks):
    sampler = PackBatchSampler(dataset, global_batch_size=of, data_parallel_rank=rank, data_parallel_size=of)
    for (index,) in islice(sampler, packs):
        pack = dataset[index]
        collate([pack])
        times.append(time.perf_counter() - began)
        tokens += sum(len(sample["input_ids"]) for sample in pack)
print(json.dumps([times[0], tokens, times[-1] - times[0]]))
"""


def serve(folder: Path, delay: float, counts: Counter) -> None:
    """Answers as S3 does to HEAD and to GET with a range, and leads every client of this program there."""

    async def answer(request: web.Request) -> web.StreamResponse:
        await asyncio.sleep(delay)
        file, span = folder / request.match_info["key"], request.http_range
        counts["requests"] += 1
        if request.method == "GET" and file.is_file():
            counts["bytes"] += len(range(file.stat().st_size)[span])
        return web.FileResponse(file)

    async def start() -> int:
        application = web.Application()
        application.router.add_get("/bucket/{key:.+}", answer)
        runner = web.AppRunner(application, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner.addresses[0][1]

    loop = asyncio.new_event_loop()
    port = loop.run_until_complete(start())
    threading.Thread(target=loop.run_forever, daemon=True).start()
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        NO_PROXY="127.0.0.1",
    )


def build(folder: Path, name: str, tokens: float, max_length: int) -> None:
    draw = random.Random(0)
    rows = ({"text": draw.randbytes(draw.randrange(20, 398)).hex()} for _ in iter(int, 1))
    file = write_rows(folder / f"{name}.jsonl", rows, tokens * 431 / 418 / 1e6)
    recipe = Recipe.load({"tokenizer": "bytes", "max_length": max_length, "sources": [{"path": str(file)}]})
    build_folder(recipe, f"local://{folder}/bucket/{name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=float, default=15e6, help="of the smaller plan; the larger has ten times that")
    parser.add_argument("--max-length", type=int, default=4096)
    parser.add_argument("--delay", type=float, default=0.03)
    arguments, counts = parser.parse_args(), Counter()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        os.environ.update(PACKPLAN_CACHE=str(folder / "cache"), PACKPLAN_REMOTE_CACHE_GB=str(arguments.tokens / 1e9))
        for name, times in ("small", 1), ("large", 10):
            build(folder, name, times * arguments.tokens, arguments.max_length)
        serve(folder / "bucket", arguments.delay, counts)

        def run(name: str, ranks: int, of: int, packs: int) -> list[float]:
            os.environ["PACKPLAN_CACHE"] = tempfile.mkdtemp(dir=folder)
            counts.clear()
            return json.loads(last_line(sys.executable, "-c", RANKS, f"s3://bucket/{name}", ranks, of, packs))

        firsts = [[run(name, 1, 8, 1)[0] for name in ("small", "large")] for _ in range(3)]
        small, large = map(statistics.median, zip(*firsts, strict=True))
        report("the first batch, ten times the store", f"{small:.2f} s", f"{large:.2f} s", large / small, "<= 1.5")
        _, tokens, seconds = run("large", 1, 8, 10**9)
        share = sum(file.stat().st_size for file in folder.glob("bucket/large/parts/*")) / 8
        shown = f"{share / 1e6:.1f} MB", f"{counts['bytes'] / 1e6:.1f} MB"
        report("one of 8 machines' bytes over its share", *shown, counts["bytes"] / share, "<= 1.5")
        print(f"{counts['requests']:,} requests for {tokens:,} tokens, at {tokens / seconds:,.0f} tokens a second")


if __name__ == "__main__":
    main()
