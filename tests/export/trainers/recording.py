"""Runs a trainer on a config, and writes down what reached the model. It runs where packplan is not installed."""

import json
import sys
from pathlib import Path

import torch
import transformers

batches, logs = [], []


def note_batch(module, args, kwargs, output):
    if isinstance(module, transformers.LlamaForCausalLM) and module.training:
        batches.append({key: kwargs[key].tolist() for key in ("input_ids", "labels", "position_ids")})


def noting_logs(on_log):
    def noted(handler, args, state, control, entries):
        logs.append(dict(entries))
        return on_log(handler, args, state, control, entries)

    return noted


if __name__ == "__main__":
    trainer, config, result = sys.argv[1:]
    torch.nn.modules.module.register_module_forward_hook(note_batch, with_kwargs=True)
    handler = transformers.trainer_callback.CallbackHandler
    handler.on_log = noting_logs(handler.on_log)
    if trainer == "axolotl":
        from axolotl.cli.train import do_cli

        do_cli(config)
    else:
        import yaml
        from llamafactory.train.tuner import run_exp

        run_exp(yaml.safe_load(Path(config).read_text()))
    Path(result).write_text(json.dumps({"batches": batches, "logs": logs}))
