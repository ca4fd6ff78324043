"""Times the token store against a bare tokenizer, Megatron-Bridge's template and a Hugging Face dataset.

python scripts/benchmark_prepare.py [--data FOLDER] [--only tokenize,cores,warm,serve,memory]
"""

import argparse
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from packing.prepare import SourceOptions, prepare_source

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = SourceOptions(tokenizer=TOKENIZER)
Chat = list[dict[str, str]]

BRIDGE = """
import json, sys, time
from megatron.bridge.models.stepfun.data.flickr8k.template import Step37MultimodalTemplate
marks = dict.fromkeys(["image_token", "image_start_token", "image_end_token", "patch_start_token", "patch_end_token"])
template = Step37MultimodalTemplate(
    tokenizer_path=sys.argv[2], image_token_count=169, patch_token_count=81, max_sequence_length=10**6,
    **{name: "<x>" for name in marks})
chats = [json.loads(line)["messages"] for line in open(sys.argv[1], encoding="utf-8")][:2000]
began = time.process_time()
tokens = sum(len(template({"conversations": chat})["tokens"]) for chat in chats)
print(tokens / (time.process_time() - began))
"""
WARM_START = """
import sys, time
from packing.prepare import SourceOptions, prepare_source
began = time.perf_counter()
prepare_source(sys.argv[1], SourceOptions(tokenizer=sys.argv[3]), cache_dir=sys.argv[2]).lengths
seconds = time.perf_counter() - began
print(float("inf") if "transformers" in sys.modules else seconds)
"""
# Not getrusage: a process inherits its parent's peak there.
PEAK_MEMORY = """
import sys
from packing.prepare import prepare_source
prepare_source(sys.argv[1], cache_dir=sys.argv[2])
print(next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM")) / 1024)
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


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.process_time, repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        began = clock()
        work()
        times.append(clock() - began)
    return min(times)


def build_afresh(file: Path, cache: Path, workers: int) -> None:
    shutil.rmtree(cache / "stores", ignore_errors=True)
    prepare_source(file, OPTIONS, cache_dir=cache, num_workers=workers)


def run(python: str | Path, program: str, *arguments: object) -> float:
    done = subprocess.run([python, "-c", program, *map(str, arguments)], capture_output=True, text=True)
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

    peer, ours = tokens / seconds(bare), tokens / seconds(lambda: build_afresh(file, cache, 1))
    report("one core, against encode_batch", f"{peer:,.0f} tok/s", f"{ours:,.0f} tok/s", ours / peer, ">= 0.6")
    if not bridge_python.exists():
        print(f"No Megatron-Bridge at {bridge_python}: run scripts/bridge_cpu/install.sh, or pass --bridge-python.")
        return
    peer = run(bridge_python, BRIDGE, file, TOKENIZER)
    report("one core, against Bridge's template", f"{peer:,.0f} tok/s", f"{ours:,.0f} tok/s", ours / peer, ">= 2")


def cores(file: Path, cache: Path) -> None:
    one, two = (seconds(lambda n=n: build_afresh(file, cache, n), time.perf_counter, 1) for n in (1, 2))
    report(
        f"two cores against one, {file.stat().st_size / 1e6:.0f} MB",
        f"{one:.1f} s",
        f"{two:.1f} s",
        one / two,
        ">= 1.7",
    )


def warm(file: Path, cache: Path) -> None:
    prepare_source(file, OPTIONS, cache_dir=cache)
    taken = run(sys.executable, WARM_START, file, cache, TOKENIZER)
    report("warm start in a new process, against 1 s", "1 s", f"{taken:.3f} s", taken, "< 1")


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

    peer, own = (store.lengths.sum() / seconds(each) for each in (theirs, ours))
    report("serving, against datasets + flattening", f"{peer:,.0f} tok/s", f"{own:,.0f} tok/s", own / peer, ">= 5")


def memory(chats: list[Chat], folder: Path) -> None:
    """With documents and the `bytes` tokenizer, which get through a gigabyte in under a minute."""
    rows = [{"text": "\n".join(turn["content"] for turn in chat)} for chat in chats]
    peaks = []
    for megabytes in (100, 1000):
        file = write_rows(folder / "large.jsonl", rows, megabytes)
        peaks.append(run(sys.executable, PEAK_MEMORY, file, folder / "large"))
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
        small, large = write_rows(folder / "small.jsonl", rows, 6), write_rows(folder / "medium.jsonl", rows, 40)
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
