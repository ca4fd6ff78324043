"""Whole fine-tuning runs beside TRL's trainers and the plain Trainer, on the same tokens. Needs the `dev` extra.

Each run has a process and one thread of its own, and is timed by its CPU time, from making the trainer to the last
step. Tokenizing is left out for all. Weights are float32, and all run under autocast with --bf16 or none do.

    python scripts/benchmark_training.py sft CHATS [--rows 24] [--layers 6] [--max-length 2048] [--bf16]
    python scripts/benchmark_training.py dpo PAIRS [--only packplan "TRL, defaults"]
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
import warnings

import datasets
import numpy as np
import torch
import transformers
import trl

from packing import MixedPackedDataloader, PackTrainer, PreferenceTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Runs:
    """Each method makes a trainer. But for TRL's defaults, all take about as many steps as there are packs."""

    def __init__(self, options, folder):
        self.options, task = options, {"task": "preference"} if options.task == "dpo" else {}
        recipe = {"tokenizer": MODEL, "max_length": 2048, "oversize_policy": "drop", "sources": [options.file]}
        whole = MixedPackedDataloader.from_recipe(recipe | task)
        self.tokenizer, self.samples = whole.processing_class, whole.datasets[0]
        fitting = np.flatnonzero(np.asarray(self.samples.lengths) <= 2048)
        self.samples = [self.samples[int(n)] for n in np.random.default_rng(0).permutation(fitting)[: options.rows]]
        self.per_step = max(round(len(self.samples) / len(self.packs())), 1)
        self.common = {"output_dir": folder, "use_cpu": True, "save_strategy": "no", "logging_strategy": "no"}
        self.common |= {"disable_tqdm": True, "report_to": [], "num_train_epochs": 1, "bf16": options.bf16}
        self.tuned = self.common | {"gradient_checkpointing": False}

    def packs(self, **options):
        return MixedPackedDataloader([self.samples], [1], self.options.max_length, strategy="best_fit", **options)

    def model(self):
        layers = {"num_hidden_layers": self.options.layers} if self.options.layers else {}
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **layers)

    def in_batches_of(self, size):
        passes = max(round(self.per_step / size), 1)
        return {"per_device_train_batch_size": size, "gradient_accumulation_steps": passes}

    def ours(self, kind, checkpointing=False, **options):
        args = transformers.TrainingArguments(**self.tuned | {"gradient_checkpointing": checkpointing})
        return kind(self.model(), args, train_dataset=self.packs(**options), global_batch_size=1)

    def rows(self):
        rows = [{"input_ids": each["input_ids"].tolist(), "labels": labels_of(each)} for each in self.samples]
        return datasets.Dataset.from_list(rows)

    def sft(self, **settings):
        args = trl.SFTConfig(max_length=self.options.max_length, **settings)
        return trl.SFTTrainer(self.model(), args, train_dataset=self.rows(), processing_class=self.tokenizer)

    def by_length(self, size):
        return self.tuned | self.in_batches_of(size) | {"train_sampling_strategy": "group_by_length"}

    def plain(self, size):
        settings = self.by_length(size)
        collator = transformers.DataCollatorForSeq2Seq(self.tokenizer)
        return transformers.Trainer(self.model(), transformers.TrainingArguments(**settings), collator, self.rows())

    def dpo(self, **settings):
        class Tokenized(trl.DPOTrainer):
            def _prepare_dataset(self, dataset, *args, **kwargs):
                return dataset

        rows = []
        for pair in self.samples:
            chosen, rejected = (each["input_ids"].tolist() for each in pair["sequences"])
            start = next(n for n, label in enumerate(labels_of(pair["sequences"][0])) if label != -100)
            rows.append({"prompt_ids": chosen[:start], "chosen_ids": chosen[start:], "rejected_ids": rejected[start:]})
        args, data = trl.DPOConfig(max_length=None, **settings), datasets.Dataset.from_list(rows)
        return Tokenized(self.model(), self.model(), args, train_dataset=data, processing_class=self.tokenizer)

    def contenders(self):
        one, first = self.tuned | self.in_batches_of(1), {"precompute_ref_log_probs": True}
        if self.options.task == "dpo":
            return {
                "packplan": lambda: self.ours(PreferenceTrainer, share_prefixes=True),
                "packplan, prompts not shared": lambda: self.ours(PreferenceTrainer),
                "TRL, defaults": lambda: self.dpo(**self.common),
                "TRL, one at a time": lambda: self.dpo(**one),
                "TRL, one at a time, reference first": lambda: self.dpo(**one, **first),
            }
        return {
            "packplan": lambda: self.ours(PackTrainer),
            "packplan, shared prefixes": lambda: self.ours(PackTrainer, share_prefixes=True),
            "packplan, checkpointing": lambda: self.ours(PackTrainer, checkpointing=True),
            "TRL, defaults": lambda: self.sft(**self.common),
            "TRL, one at a time": lambda: self.sft(**one),
            "TRL, fours by length": lambda: self.sft(**self.by_length(4)),
            "TRL, packing": lambda: self.sft(**self.tuned, packing=True, per_device_train_batch_size=1),
            "Trainer, fours by length": lambda: self.plain(4),
        }


def labels_of(sequence):
    if "labels" in sequence:
        return np.asarray(sequence["labels"]).tolist()
    return np.where(sequence["loss_mask"], sequence["input_ids"], -100).tolist()


def measure(make, results):
    started = time.process_time()
    trainer = make()
    trainer.remove_callback(transformers.PrinterCallback)
    loss = trainer.train().training_loss
    results.put((time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, loss))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["sft", "dpo"])
    parser.add_argument("file")
    parser.add_argument("--rows", type=int, default=24)
    parser.add_argument("--layers", type=int, help="by default all 30")
    parser.add_argument("--max-length", type=int, default=2048)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--only", nargs="+", help="the names of the runs to make")
    options, fork = parser.parse_args(), multiprocessing.get_context("fork")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        runs = Runs(options, folder)
        sequences = [each for sample in runs.samples for each in sample.get("sequences", [sample])]
        targets = sum(label != -100 for each in sequences for label in labels_of(each)[1:])
        print(f"{len(runs.samples)} samples, {runs.packs().plan.totals.tokens:,} tokens, {targets:,} targets")
        work, unit = (len(runs.samples), "pairs") if options.task == "dpo" else (targets, "targets")
        for name in options.only or runs.contenders():
            results = fork.SimpleQueue()
            process = fork.Process(target=measure, args=(runs.contenders()[name], results))
            process.start()
            process.join()
            if process.exitcode:
                print(f"{name:36} failed with exit code {process.exitcode}", flush=True)
                continue
            seconds, peak, loss = results.get()
            rate = f"{work / seconds:8.3g} {unit} a second"
            print(f"{name:36} {seconds:6.1f} s {rate} {peak:5.2f} GB  loss {loss:.3f}", flush=True)


if __name__ == "__main__":
    main()
