"""Times the build, from files to packs, beside a bare tokenizer, TRL, Zephon and Megatron-Bridge's template.

python scripts/benchmark_prepare.py [--data FOLDER] [--megabytes 40] [--only NAME,...]

Tokenizers cache words, so the text never repeats and each timed build has a process of its own. The clock starts after
the imports. Ours includes loading the tokenizer; the peers' does not.
"""

import argparse
import functools
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from itertools import chain, cycle, islice
from pathlib import Path

from packing.prepare import SourceOptions, prepare_source

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIONS = SourceOptions(tokenizer=TOKENIZER)
MAX_LENGTH = 4096
ROOT = Path(__file__).parents[1]
Chat = list[dict[str, str]]

BRIDGE = """
import json, sys, time
from megatron.bridge.models.stepfun.data.flickr8k.template import Step37MultimodalTemplate
marks = dict.fromkeys(["image_token", "image_start_token", "image_end_token", "patch_start_token", "patch_end_token"])
template = Step37MultimodalTemplate(
    tokenizer_path=sys.argv[2], image_token_count=169, patch_token_count=81, max_sequence_length=10**6,
    **{name: "<x>" for name in marks})
chats = [json.loads(line)["messages"] for line in open(sys.argv[1], encoding="utf-8")][::16]
began = time.process_time()
tokens = sum(len(template({"conversations": chat})["tokens"]) for chat in chats)
print(tokens / (time.process_time() - began))
"""


# The texts


def docstrings() -> Iterator[str]:
    """Each distinct paragraph of the installed packages' documentation."""
    seen = set()
    files = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    random.Random(0).shuffle(files)
    for file in files:
        for docstring in file.read_text(errors="replace").split('"""')[1::2]:
            for paragraph in docstring.split("\n\n"):
                text = re.sub(r"\n\s+", "\n", paragraph).strip()
                if 60 < len(text) < min(2000, 12 * text.count(" ")) and "<" not in text and text not in seen:
                    seen.add(text)
                    yield text


def public_chats(data: Path | None) -> Iterator[Chat]:
    if data:
        for line in (data / "files" / "gsm8k_chat.jsonl").read_text(encoding="utf-8").splitlines():
            yield json.loads(line)["messages"]
        for row in map(json.loads, (data / "files" / "gsm8k_test.jsonl").read_text(encoding="utf-8").splitlines()):
            yield chat_of([row["question"], row["answer"]])
        for row in json.loads((data / "files" / "preferences.json").read_bytes()):
            yield chat_of([row["conversations"][-1]["value"], row["chosen"]["value"]])


def made_chats() -> Iterator[Chat]:
    """One to three exchanges, of one paragraph and an answer of three."""
    paragraphs, chance = docstrings(), random.Random(0)
    while all(texts := ["\n\n".join(islice(paragraphs, n)) for n in (1, 3) * chance.choice([1, 1, 2, 3])]):
        yield chat_of(texts)


def half_in_chinese(chats: Path) -> Iterator[dict]:
    """In every other chat each word becomes one or two of 2,500 characters, and the spaces go."""

    @functools.cache
    def characters(word: str) -> str:
        chance = random.Random(word)
        return "".join(chr(0x4E00 + int(2500 * chance.random() ** 3)) for _ in range(1 + (len(word) > 3)))

    for number, row in enumerate(read_rows(chats)):
        for turn in row["messages"] if number % 2 else ():
            turn["content"] = re.sub(r"([A-Za-z]+) ?", lambda found: characters(found[1]), turn["content"])
        yield row


def chat_of(texts: list[str]) -> Chat:
    return [{"role": role, "content": text} for role, text in zip(cycle(["user", "assistant"]), texts)]


def write_rows(path: Path, rows: Iterator[dict], megabytes: float) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for row in rows:
            file.write(json.dumps(row).encode() + b"\n")
            if file.tell() >= megabytes * 1e6:
                break
    return path


def read_rows(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def documents_of(chats: Path) -> Iterator[dict]:
    texts = iter([turn["content"] for row in read_rows(chats) for turn in row["messages"]])
    while text := "\n\n".join(islice(texts, 10)):
        yield {"text": text}


# What runs in a process of its own. Each gives a few numbers.


def build(source: str, cache: str, workers: str, tokenizer: str = TOKENIZER) -> list[float]:
    """CPU seconds, seconds, tokens, the peak of megabytes, and how many of the CPU seconds went on loading."""
    import resource

    from packing.prepare.tokenize import encoder, learning

    with tempfile.TemporaryDirectory() as fresh:
        shutil.copytree(Path(cache, "tokenizers"), Path(fresh, "tokenizers"))
        cpu, wall = time.process_time(), time.perf_counter()
        options = SourceOptions(tokenizer=tokenizer)
        if workers == "1" and tokenizer != "bytes":  # What the build would do first, done here to time it.
            file = learning.backend_file(learning.tokenizer_facts(options, Path(fresh)), Path(fresh))
            encoder._loaded(file)[1].engine  # noqa: B018
        loading = time.process_time() - cpu
        store = prepare_source(source, options, cache_dir=fresh, num_workers=int(workers))
        taken = [time.process_time() - cpu, time.perf_counter() - wall]
    # Not getrusage for this process: it inherits its parent's peak there.
    own = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return [
        *taken,
        int(store.lengths.sum()),
        max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) / 1e3,
        loading,
    ]


def bare(file: str, cache: str) -> list[float]:
    """Tokens a CPU second, on every sixteenth row."""
    from tokenizers import Tokenizer

    from packing.prepare.tokenize.learning import backend_file, tokenizer_facts
    from packing.prepare.tokenize.templates import Template

    facts, rows = tokenizer_facts(OPTIONS, Path(cache)), read_rows(Path(file))[::16]
    render = Template(facts.templates["default"], facts.named_tokens).render
    texts = [row.get("text") or render(row["messages"]) for row in rows]
    encode = Tokenizer.from_file(str(backend_file(facts, Path(cache)))).encode_batch  # transformers' own backend.
    began = time.process_time()
    batches = (encode(texts[first : first + 64], add_special_tokens=False) for first in range(0, len(texts), 64))
    return [sum(map(len, chain.from_iterable(batches))) / (time.process_time() - began)]


def our_packs(file: str, cache: str) -> list[float]:
    """CPU seconds from the file to all packs read, and their number."""
    import packing.recipe  # noqa: F401
    from packing import MixedPackedDataloader

    with tempfile.TemporaryDirectory() as fresh:
        shutil.copytree(Path(cache, "tokenizers"), Path(fresh, "tokenizers"))
        began = time.process_time()
        packs = MixedPackedDataloader.from_recipe(recipe_of(file, fresh))
        count = sum(1 for n in range(len(packs)) if packs[n])
        return [time.process_time() - began, count]


def first_pack(file: str, cache: str) -> list[float]:
    import packing.recipe  # noqa: F401
    from packing import MixedPackedDataloader

    began = time.perf_counter()
    MixedPackedDataloader.from_recipe(recipe_of(file, cache))[0]
    return [time.perf_counter() - began]


def recipe_of(file: str, cache: str) -> dict:
    settings = {"tokenizer": TOKENIZER, "cache_dir": cache, "max_length": MAX_LENGTH, "num_workers": 1}
    return settings | {"sources": [{"name": "chat", "path": file}]}


def trl_packs(file: str) -> list[float]:
    import datasets
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    with tempfile.TemporaryDirectory() as fresh:
        settings = {"packing": True, "max_length": MAX_LENGTH, "assistant_only_loss": True}
        config = SFTConfig(fresh, use_cpu=True, bf16=False, report_to="none", **settings)
        began = time.process_time()
        rows = datasets.Dataset.from_json(file, cache_dir=fresh)
        count = sum(1 for _ in SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train_dataset)
        return [time.process_time() - began, count]


def zephon_packs(file: str) -> list[float]:
    from transformers import AutoTokenizer
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    # Its quickest way needs a template with generation marks, which trl has for this model.
    marked = Path(find_spec("trl").origin).parent / "chat_templates" / "smollm2_training.jinja"
    began = time.process_time()
    dataset = Dataset.from_path("chat", str(Path(file).parent))
    work = StaticMixtureWorkSource([dataset], MixtureSpec({"chat": 1.0}), exhausted_policy="redistribute")  # One pass.
    pipeline = Pipeline(work).tokenize_chat(tokenizer, chat_template=marked.read_text())
    count = sum(1 for _ in pipeline.pack_flat(MAX_LENGTH, num_bins=16, pad_token_id=0))
    return [time.process_time() - began, count]


def alone(function: Callable[..., list[float]], *arguments: object) -> list[float]:
    return json.loads(last_line(sys.executable, __file__, "--alone", function.__name__, *arguments))


def last_line(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout.splitlines()[-1]


# The comparisons


def seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def medians(*measures: Callable[[], float], rounds: int = 3) -> list[float]:
    """The measures take turns, so that a machine whose speed drifts favours none."""
    results = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def report(what: str, peer: str, ours: str, ratio: float, target: str) -> None:
    print(f"{what:<48}{peer:>20}{ours:>20}{ratio:>8.3g}  {target}", flush=True)


def our_rate(file: Path, cache: Path) -> float:
    cpu, _, tokens, _, _ = alone(build, file, cache, 1)
    return tokens / cpu


def against_bare(what: str, file: Path, cache: Path, target: str) -> None:
    """The peer runs before and after, so that a machine whose speed drifts favours neither."""
    before, (cpu, _, tokens, _, loading), after = (
        alone(bare, file, cache),
        alone(build, file, cache, 1),
        alone(bare, file, cache),
    )
    peer = statistics.mean(before + after)
    for label, ours in ((f"with {loading:.1f} s of loading", tokens / cpu), ("once loaded", tokens / (cpu - loading))):
        report(f"{what} / encode_batch, {label}", f"{peer:,.0f} tok/s", f"{ours:,.0f} tok/s", ours / peer, target)


def against_bridge(file: Path, cache: Path, python: Path) -> None:
    if not python.exists():
        print(f"No Megatron-Bridge at {python}: run scripts/bridge_cpu/install.sh, or pass --bridge-python.")
        return
    peer, ours = float(last_line(python, "-c", BRIDGE, file, TOKENIZER)), our_rate(file, cache)
    report("chats, against Bridge's template", f"{peer:,.0f} tok/s", f"{ours:,.0f} tok/s", ours / peer, ">= 2")


def against_packer(name: str, peer: Callable[..., list[float]], file: Path, cache: Path) -> None:
    if find_spec(name.lower()) is None:
        print(f"{name} is not installed.")
        return
    results = alone(peer, file), alone(our_packs, file, cache)
    shown = [f"{taken:.1f} s, {packs:,} packs" for taken, packs in results]
    report(f"file to all packs read, against {name}", *shown, results[0][0] / results[1][0], ">= 5")


def cores(chats: Path, cache: Path, ending: str, repeats: int) -> None:
    """On the chats several times over, as starting a worker takes a second or two."""
    import pyarrow.json
    import pyarrow.parquet

    file = cache.parent / f"large{ending}"
    if ending == ".parquet":
        pyarrow.parquet.write_table(pyarrow.concat_tables([pyarrow.json.read_json(chats)] * repeats), file)
    else:
        with pyarrow.output_stream(str(file)) as output:
            output.write(chats.read_bytes() * repeats)
    one, two = medians(lambda: alone(build, file, cache, 1)[1], lambda: alone(build, file, cache, 2)[1], rounds=5)
    report(f"two cores against one, {file.name}", f"{one:.1f} s", f"{two:.1f} s", one / two, ">= 1.7")


def tiny_files(file: Path, cache: Path) -> None:
    folder, rows = cache.parent / "tiny", read_rows(file)[:10_000]
    for number, row in enumerate(rows):
        write_rows(folder / f"{number:05}.jsonl", iter([row]), 1)
    together = write_rows(cache.parent / "together.jsonl", iter(rows), 1e6)
    one, many = (alone(build, each, cache, 1)[1] for each in (together, folder))
    report(f"{len(rows):,} files of one row, against one file", f"{one:.1f} s", f"{many:.1f} s", many / one, "")


def warm(file: Path, cache: Path) -> None:
    _, (taken,) = (alone(first_pack, file, cache) for _ in range(2))  # The first fills the cache.
    report("warm start, from recipe to first pack", "1 s", f"{taken:.3f} s", taken, "< 1")


def serve(file: Path, cache: Path) -> None:
    import datasets
    import numpy as np
    from transformers import DataCollatorWithFlattening

    from packing import MixedPackedDataloader, PackCollator

    store = prepare_source(
        write_rows(cache.parent / "served.jsonl", iter(read_rows(file)), 8), OPTIONS, cache_dir=cache
    )
    packs = MixedPackedDataloader([store], [1], MAX_LENGTH, lengths=[store.lengths], strategy="best_fit")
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


def memory(documents: Path, cache: Path) -> None:
    """Under the `bytes` tokenizer, on repeated text. A real one adds its own size to each process."""
    text, large, peaks = documents.read_bytes(), cache.parent / "large.jsonl", []
    for megabytes in (100, 1000):
        with large.open("wb") as file:
            while file.tell() < megabytes * 1e6:
                file.write(text)
        peaks.append(alone(build, large, cache, 2, "bytes")[3])
    shown = [f"{peak:.0f} MB" for peak in peaks]
    report("peak memory, 1 GB of input against 100 MB", *shown, peaks[1] / peaks[0], "flat")


def long_row(documents: Path, cache: Path) -> None:
    text = "\n\n".join(row["text"] for row in read_rows(documents) if row["text"].isascii())
    file = write_rows(
        cache.parent / "long.jsonl", iter([{"text": (text * (50_000_000 // len(text) + 1))[:50_000_000]}]), 0
    )
    for tokenizer in ("bytes", TOKENIZER):
        peak = alone(build, file, cache, 1, tokenizer)[3]
        report(f"peak memory, a 50 MB row, {tokenizer.split('/')[-1]}", "400 MB", f"{peak:.0f} MB", peak / 400, "< 1")


def images(count: int) -> None:
    """Planning counts all of it, with the runs of the real processor that confirm it. Every shape is a new one."""
    from PIL import Image

    sys.path.append(str(ROOT))
    from packing.media.images import Images
    from tests.prepare.tokenize.processors import WITHOUT_TORCHVISION, make_processor

    chance = random.Random(0)
    shapes = [(side, round(side * chance.uniform(0.5, 1.5))) for side in chance.choices(range(300, 1025), k=count)]
    pictures = [Image.frombytes("RGB", shape, chance.randbytes(3 * shape[0] * shape[1])) for shape in shapes[:30]]
    for family in ("qwen2_5_vl", "llava_next"):
        if family not in WITHOUT_TORCHVISION and find_spec("torchvision") is None:
            print(f"{family} needs torchvision.")
            continue
        real = make_processor(family, real_size=True)
        began = time.process_time()
        for picture in pictures:
            real(text=[real.image_token], images=[[picture]], return_tensors="np")
        each = (time.process_time() - began) / len(pictures) * 1e3
        began = time.process_time()
        list(map(Images(real).expansion, shapes))
        planned = (time.process_time() - began) / count * 1e3
        what = f"planning one of {count:,} images, {family}"
        report(what, f"{each:.1f} ms", f"{planned:.2f} ms", each / planned, ">= 20")


def main() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if sys.argv[1:2] == ["--alone"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
        return
    parts = {
        "tokenize": lambda: against_bare("chats", chats, cache, ">= 10"),
        "chinese": lambda: against_bare(
            "half in Chinese", write_rows(folder / "mixed.jsonl", half_in_chinese(chats), 1e6), cache, ">= 8"
        ),
        "documents": lambda: against_bare("documents", documents, cache, ">= 12"),
        "bridge": lambda: against_bridge(chats, cache, arguments.bridge_python),
        "trl": lambda: against_packer("TRL", trl_packs, chats, cache),
        "zephon": lambda: against_packer("Zephon", zephon_packs, chats, cache),
        "cores": lambda: cores(chats, cache, ".jsonl", arguments.repeats),
        "zstd": lambda: cores(chats, cache, ".jsonl.zst", arguments.repeats),
        "parquet": lambda: cores(chats, cache, ".parquet", arguments.repeats),
        "files": lambda: tiny_files(chats, cache),
        "warm": lambda: warm(chats, cache),
        "serve": lambda: serve(chats, cache),
        "memory": lambda: memory(documents, cache),
        "row": lambda: long_row(documents, cache),
        "images": lambda: images(arguments.images),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder whose files/ has GSM8K and LLaMA-Factory's preferences")
    parser.add_argument("--chats", type=Path, help="a JSONL file of chats to use, alone in its folder; made if missing")
    parser.add_argument("--megabytes", type=float, default=40)
    parser.add_argument("--repeats", type=int, default=4, help="how often the file for two cores holds the chats")
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--only", default=",".join(parts))
    parser.add_argument("--bridge-python", type=Path, default=ROOT / ".venv-bridge/bin/python")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder, cache = Path(temporary), Path(temporary, "cache")
        chats = arguments.chats or folder / "chats" / "chats.jsonl"
        if not chats.exists():
            rows = ({"messages": chat} for chat in chain(public_chats(arguments.data), made_chats()))
            write_rows(chats, rows, arguments.megabytes)
        documents = write_rows(folder / "documents.jsonl", documents_of(chats), 1e6)
        first = write_rows(folder / "first.jsonl", iter([{"text": "Reads the tokenizer."}]), 0)
        prepare_source(first, OPTIONS, cache_dir=cache)
        print(f"{f'{chats.stat().st_size / 1e6:.1f} MB of chats':<48}{'peer':>20}{'ours':>20}{'ratio':>8}  target")
        for name in arguments.only.split(","):
            parts[name]()


if __name__ == "__main__":
    main()
