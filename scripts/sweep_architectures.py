"""Tries every causal and vision-language architecture of the installed transformers on packs, tiny and random.

    python scripts/sweep_architectures.py [--only llama gemma3 ...] [--write docs/reference/model-support.md]

Each runs in a forked process with limits on time and memory. A model that `for_model` accepts is then tried again on
a longer pack than the check used, with padding, against the samples alone under its own attention, and on a tree.
"""

import argparse
import contextlib
import copy
import multiprocessing
import resource
import sys
import textwrap
import warnings
from collections import defaultdict
from pathlib import Path

import psutil
import torch
import transformers
from tiny_configs import image_samples, tiny_config
from transformers.models.auto import modeling_auto

from packing import PackCollator, unpack, use_packed_attention

CAUSAL = transformers.AutoModelForCausalLM
KINDS = {
    "Causal language models": (CAUSAL, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "Vision-language models": (
        transformers.AutoModelForImageTextToText,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ),
}
MOST_PARAMETERS, SECONDS, SPARE_BYTES = 60e6, 40, 4 << 30
WRONG, NOT_BUILT = "Accepted, and wrong", "Not tried: no tiny model could be built and run from the default config"
# What a refusal says, and the heading that it goes under. The first that matches counts.
REFUSALS = {
    "an encoder and a decoder": "Refused: an encoder and a decoder",
    "carry their state": "Refused: a convolution or recurrent state crosses samples",
    "gives a loss of": "Exact under `PackTrainer`; `for_model` refuses its own loss, which shifts otherwise",
    "it fails with": "Refused: it fails on a packed row",
    "does not keep packed samples apart": "Refused: its attention, positions or state cross samples",
    "": "Refused: it cannot be checked",
}


def build(auto, model_type):
    if (default := transformers.CONFIG_MAPPING[model_type]()).is_encoder_decoder and auto is not CAUSAL:
        with torch.device("meta"):  # It is refused before it runs.
            return auto.from_config(default)
    config = tiny_config(model_type)
    with torch.device("meta"):
        if (size := auto.from_config(copy.deepcopy(config)).num_parameters()) > MOST_PARAMETERS:
            raise MemoryError(f"{size:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config).float().eval()
    for parameter in model.parameters():  # A gate that starts at zero would hide a leak.
        if parameter.is_floating_point() and (parameter.ndim > 1 or not parameter.any()):
            torch.nn.init.normal_(parameter, std=0.15)
    return model


@torch.no_grad()
def logits_alone(model, sample):
    inputs = {key: torch.tensor([value]) if isinstance(value, list) else value for key, value in sample.items()}
    return model(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]), use_cache=False).logits[0]


def verdict(kind, model_type):
    """The heading that the architecture goes under, and the details."""
    generator = torch.Generator().manual_seed(1)
    samples = [{"input_ids": torch.randint(5, 90, (n,), generator=generator).tolist()} for n in (37, 3, 70, 18)]
    try:
        model = build(KINDS[kind][0], model_type)
        if not model.config.is_encoder_decoder:
            logits_alone(model, samples[0])
    except Exception as error:
        return NOT_BUILT, repr(error)
    image = None
    if kind.startswith("Vision") and not model.config.is_encoder_decoder:
        for candidate in image_samples(model):
            with contextlib.suppress(Exception):
                dark = candidate | {"pixel_values": candidate["pixel_values"] * 0.5}
                if not torch.equal(logits_alone(model, candidate), logits_alone(model, dark)):
                    image = candidate
                    break
    samples = [image, *samples[:2], image, *samples[2:]] if image else samples
    try:
        alone = [] if model.config.is_encoder_decoder else [logits_alone(model, sample) for sample in samples]
        with warnings.catch_warnings(record=True) as declined:
            warnings.simplefilter("always")
            is_fast = use_packed_attention(model)
        collator = PackCollator.for_model(model, [samples], pad_to_multiple_of=16)
    except ValueError as error:
        return next(heading for words, heading in REFUSALS.items() if words in str(error)), str(error)
    batch = collator([samples])
    with torch.no_grad():
        packed, expected = model(**batch).logits[0], torch.cat(alone)
    if not (gap := float((packed[: len(expected)] - expected).abs().max() / expected.abs().max())) < 1e-3:
        return WRONG, f"a gap of {gap:.2g}"
    tried = "" if kind.startswith("Causal") else " on text and images" if image else " on text (images not tried)"
    if is_fast:
        return with_shared_prefixes(model, samples[-2]["input_ids"], f"Exact{tried}")
    return f"Exact{tried}, but `use_packed_attention` declines", str(declined[-1].message)


@torch.no_grad()
def with_shared_prefixes(model, ids, heading):
    try:
        collator = PackCollator.for_model(model, share_prefixes=True)
    except ValueError as error:
        return f"{heading}, but refuses `share_prefixes`", str(error)
    samples = [{"input_ids": each} for each in (ids[40:], ids[:50], ids[:45] + ids[:9], ids[:10] + ids[30:])]
    batch = collator([samples])
    shared = torch.cat(unpack(model(**batch | {"labels": None}).logits, batch))
    expected = torch.cat([logits_alone(model, sample) for sample in samples])
    gap = float((shared - expected).abs().max() / expected.abs().max())
    return (heading, "") if gap < 1e-3 else (WRONG, f"a gap of {gap:.2g} on shared prefixes")


def _child(pipe, kind, model_type):
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + SPARE_BYTES,) * 2)
    try:
        pipe.send(verdict(kind, model_type))
    except Exception as error:
        pipe.send(("Fails with an error of its own", repr(error)))


def bounded_verdict(kind, model_type):
    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe()
    process = fork.Process(target=_child, args=(theirs, kind, model_type))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return NOT_BUILT, "out of time or memory"
    finally:
        process.join()


def as_markdown(results):
    lines = []
    for kind, by_heading in results.items():
        lines += [f"## {kind}", ""]
        for heading in sorted(by_heading, key=lambda text: (text == NOT_BUILT, not text.startswith("Exact"), text)):
            names = sorted(by_heading[heading])
            lines += [
                textwrap.fill(f"**{heading}** ({len(names)}): {', '.join(names)}", 120, break_on_hyphens=False),
                "",
            ]
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", metavar="MODEL_TYPE")
    parser.add_argument("--write", type=Path, help="a page whose lists are to be replaced")
    options = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    verdict("Causal language models", "llama")  # Imports once what every child needs.
    results = {kind: defaultdict(list) for kind in KINDS}
    for kind, (_, names) in KINDS.items():
        for model_type in sorted(names.keys() & (options.only or names)):
            if kind.startswith("Causal") and names[model_type].endswith("ForConditionalGeneration"):
                continue
            heading, details = bounded_verdict(kind, model_type)
            results[kind][heading].append(model_type)
            print(f"{kind[0]} {model_type}: {heading} | {' '.join(details.split())[:300]}", flush=True)
    if options.write:
        opening = options.write.read_text().partition(f"## {next(iter(KINDS))}")[0]
        options.write.write_text(opening + as_markdown(results))
    return any(WRONG in by_heading for by_heading in results.values())


if __name__ == "__main__":
    sys.exit(main())
