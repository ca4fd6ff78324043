"""Times the token store against a bare tokenizer, Megatron-Bridge's template and a Hugging Face dataset.

python scripts/benchmark_prepare.py [--data FOLDER] [--only tokenize,cores,warm,serve,memory]
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from subprocess import PIPE, STDOUT

from packing.prepare import SourceOptions, prepare_source

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = SourceOptions(tokenizer=TOKENIZER)
Chat = list[dict[str, str]]

# Makes one pass for each line of its input, so that its passes can alternate with ours.
BRIDGE = """
import json, sys, time
from megatron.bridge.models.stepfun.data.flickr8k.template import Step37MultimodalTemplate
marks = dict.fromkeys(["image_token", "image_start_token", "image_end_token", "patch_start_token", "patch_end_token"])
template = Step37MultimodalTemplate(
    tokenizer_path=sys.argv[2], image_token_count=169, patch_token_count=81, max_sequence_length=10**6,
    **{name: "<x>" for name in marks})
chats = [json.loads(line)["messages"] for line in open(sys.argv[1], encoding="utf-8")][::7]
for _ in sys.stdin:
    began = time.process_time()
    tokens = sum(len(template({"conversations": chat})["tokens"]) for chat in chats)
    print("rate", tokens / (time.process_time() - began), flush=True)
"""
WARM_START = """
import sys, time
import packing.recipe
from packing import MixedPackedDataloader
file, cache, tokenizer = sys.argv[1:]
recipe = {"tokenizer": tokenizer, "cache_dir": cache, "max_length": 4096, "sources": [{"name": "chat", "path": file}]}
began = time.perf_counter()
MixedPackedDataloader.from_recipe(recipe)[0]
print(time.perf_counter() - began)
"""
# Not getrusage for this process: it inherits its parent's peak there.
PEAK_MEMORY = """
import resource, sys
from packing.prepare import prepare_source
prepare_source(sys.argv[1], cache_dir=sys.argv[2], num_workers=2)
own = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) * 1024 / 1e6)
"""


def load_chats(data: Path | None) -> list[Chat]:
    if data and (file := data / "files" / "gsm8k_chat.jsonl").exists():
        chats = [json.loads(line)["messages"] for line in file.read_text(encoding="utf-8").splitlines()]
        rows = map(json.loads, file.with_name("gsm8k_test.jsonl").read_text(encoding="utf-8").splitlines())
        return chats + [_chat(row["question"], row["answer"]) for row in rows]
    generator = random.Random(0)
    words = ["".join(generator.choices("etaoinshrdlu", k=generator.randint(1, 7))) for _ in range(5000)]
    return [
        _chat(*(" ".join(generator.choices(words, k=generator.randint(20, 90))) for _ in "qa")) for _ in range(2000)
    ]


def _chat(question: str, answer: str) -> Chat:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def write_rows(path: Path, rows: list[dict], megabytes: float) -> Path:
    with path.open("wb") as file:
        for line in itertools.cycle([json.dumps(row).encode() + b"\n" for row in rows]):
            file.write(line)
            if file.tell() >= megabytes * 1e6:
                return path
    raise ValueError("there are no rows")


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    began = clock()
    work()
    return clock() - began


def medians(*measures: Callable[[], float], rounds: int = 3) -> list[float]:
    """The measures take turns, so that a machine whose speed drifts favours none."""
    results = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def build_afresh(file: Path, cache: Path, workers: int) -> None:
    shutil.rmtree(cache / "stores", ignore_errors=True)
    prepare_source(file, OPTIONS, cache_dir=cache, num_workers=workers)


def run(program: str, *arguments: object) -> float:
    done = subprocess.run([sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return float(done.stdout.split()[-1])


def report(what: str, peer: str, ours: str, ratio: float, target: str) -> None:
    print(f"{what:<44}{peer:>20}{ours:>20}{ratio:>8.2f}  {target}", flush=True)


def tokenize(file: Path, cache: Path, bridge_python: Path) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    chats = [json.loads(line)["messages"] for line in file.read_text().splitlines()]
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    tokens = int(prepare_source(file, OPTIONS, cache_dir=cache).lengths.sum())

    def bare() -> None:
        for first in range(0, len(texts), 64):
            tokenizer.backend_tokenizer.encode_batch(texts[first : first + 64], add_special_tokens=False)

    with contextlib.ExitStack() as stack:
        rates = [lambda: tokens / seconds(lambda: build_afresh(file, cache, 1)), lambda: tokens / seconds(bare)]
        if bridge_python.exists():
            rates.append(stack.enter_context(bridge_rate(bridge_python, file)))
        else:
            print(f"No Megatron-Bridge at {bridge_python}: run scripts/bridge_cpu/install.sh, or pass --bridge-python.")
        ours, *peers = medians(*rates)
    for peer, (name, target) in zip(peers, [("encode_batch", ">= 0.6"), ("Bridge's template", ">= 2")], strict=False):
        report(f"one core, against {name}", f"{peer:,.0f} tok/s", f"{ours:,.0f} tok/s", ours / peer, target)


@contextlib.contextmanager
def bridge_rate(python: Path, file: Path) -> Iterator[Callable[[], float]]:
    command = [str(python), "-W", "ignore", "-c", BRIDGE, str(file), TOKENIZER]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, text=True) as process:

        def rate() -> float:
            print(file=process.stdin, flush=True)
            said = ""
            for line in process.stdout or ():
                if line.startswith("rate "):
                    return float(line.split()[1])
                said += line
            raise RuntimeError(said)

        rate()  # Waits for its imports, which would slow the other passes down.
        yield rate


def cores(file: Path, cache: Path) -> None:
    def taken(workers: int) -> float:
        return seconds(lambda: build_afresh(file, cache, workers), time.perf_counter)

    one, two = medians(lambda: taken(1), lambda: taken(2), rounds=2)
    report("two cores against one", f"{one:.1f} s", f"{two:.1f} s", one / two, ">= 1.7")


def warm(file: Path, cache: Path) -> None:
    _, taken = (run(WARM_START, file, cache, TOKENIZER) for _ in range(2))  # The first fills the cache.
    report("warm start, from recipe to first pack", "1 s", f"{taken:.3f} s", taken, "< 1")


def serve(file: Path, cache: Path) -> None:
    import datasets
    import numpy as np
    from transformers import DataCollatorWithFlattening

    from packing import MixedPackedDataloader, PackCollator

    store = prepare_source(file, OPTIONS, cache_dir=cache)
    packs = MixedPackedDataloader([store], [1], 4096, lengths=[store.lengths], strategy="best_fit")
    groups = [[index for _, index in packs.plan[n]] for n in range(len(packs))]
    samples = [store.tokens(n) for n in range(len(store))]
    columns = {"input_ids": [ids for ids, _ in samples], "labels": [np.where(mask, ids, -100) for ids, mask in samples]}
    datasets.disable_progress_bars()
    datasets.Dataset.from_dict(columns).save_to_disk(cache / "peer")
    table, flatten, collate = datasets.load_from_disk(cache / "peer"), DataCollatorWithFlattening(), PackCollator()

    def theirs() -> None:
        for group in groups:
            flatten(table.__getitems__(group))

    def ours() -> None:
        for n in range(len(packs)):
            collate([packs[n]])

    peer, own = (store.lengths.sum() / each for each in medians(lambda: seconds(theirs), lambda: seconds(ours)))
    report("serving, against datasets + flattening", f"{peer:,.0f} tok/s", f"{own:,.0f} tok/s", own / peer, ">= 5")


def memory(chats: list[Chat], folder: Path) -> None:
    """With documents and the `bytes` tokenizer, as a real tokenizer is far too slow for a gigabyte."""
    rows = [{"text": "\n".join(turn["content"] for turn in chat)} for chat in chats]
    peaks = []
    for megabytes in (100, 1000):
        file = write_rows(folder / "large.jsonl", rows, megabytes)
        peaks.append(run(PEAK_MEMORY, file, folder / "large"))
        shutil.rmtree(folder / "large")
    report(
        "peak memory, 1 GB of input against 100 MB", *(f"{peak:.0f} MB" for peak in peaks), peaks[1] / peaks[0], "flat"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder with files/gsm8k_chat.jsonl and files/gsm8k_test.jsonl")
    parser.add_argument("--only", default="tokenize,cores,warm,serve,memory")
    parser.add_argument("--bridge-python", type=Path, default=Path(__file__).parents[1] / ".venv-bridge/bin/python")
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    chats = load_chats(arguments.data)
    print(f"{'':<44}{'peer':>20}{'ours':>20}{'ratio':>8}  target")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        rows, cache = [{"messages": chat} for chat in chats], folder / "cache"
        small, large = write_rows(folder / "small.jsonl", rows, 8), write_rows(folder / "medium.jsonl", rows, 20)
        prepare_source(write_rows(folder / "first.jsonl", rows, 0), OPTIONS, cache_dir=cache)  # Loads the tokenizer.
        parts = {
            "tokenize": lambda: tokenize(small, cache, arguments.bridge_python),
            "cores": lambda: cores(large, cache),
            "warm": lambda: warm(large, cache),
            "serve": lambda: serve(small, cache),
            "memory": lambda: memory(chats, folder),
        }
        for name in arguments.only.split(","):
            parts[name]()


if __name__ == "__main__":
    main()
