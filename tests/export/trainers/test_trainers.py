"""Real runs of the trainers that need an environment of their own: `make test-llama-factory test-axolotl`."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.export.runs import STEP, check_run, exported, llama
from tests.prepare.tokenize.processors import byte_tokenizer

OFFLINE = {"HF_HUB_OFFLINE": "1", "AXOLOTL_DO_NOT_TRACK": "1", "WANDB_MODE": "disabled", "PYTHONPATH": ""}
COMMON = {
    "learning_rate": 1e-12,
    "logging_steps": 1,
    "eval_strategy": "epoch",
    "save_strategy": "no",
    "output_dir": "out",
    "bf16": False,
}


def check(folder, trainer, config, step=STEP):
    python = Path(os.environ["TRAINER_PYTHON"]).absolute()
    llama().save_pretrained(folder / "model")
    byte_tokenizer(eos_token="#", pad_token="!").save_pretrained(folder / "model")
    (folder / "config.yaml").write_text(
        yaml.safe_dump(COMMON | config | {"gradient_accumulation_steps": step}) + exported(folder, trainer)
    )
    command = [python, Path(__file__).with_name("recording.py"), trainer, "config.yaml", "result.json"]
    subprocess.run(command, cwd=folder, env=os.environ | OFFLINE, check=True)
    result = json.loads((folder / "result.json").read_text())
    losses, evaluations = ([entry[key] for entry in result["logs"] if key in entry] for key in ("loss", "eval_loss"))
    check_run(folder, result["batches"], losses, evaluations[-1], step)


@pytest.mark.parametrize("attention", ["sdpa", "disabled"])
def test_llama_factory(tmp_path, attention):
    config = {"model_name_or_path": "model", "template": "empty", "finetuning_type": "full", "flash_attn": attention}
    check(tmp_path, "llama-factory", config | {"do_train": True, "report_to": "none", "use_cpu": True})


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_axolotl(tmp_path, attention):
    config = {"base_model": "model", "attn_implementation": attention, "optimizer": "adamw_torch"}
    check(tmp_path, "axolotl", config, step=1)  # Over several packs it takes the mean of their means.
