"""What a collator refuses inside a plain transformers Trainer, where it is all of packplan that runs.

Trainer hands a collator nothing of itself, and no batch could make it apply weights, so it is found on the call stack.
"""

import sys
from typing import Any

from packing.core.callers import calling_instance
from packing.samples import Batch

CONTEXT_PARALLEL = (
    "accelerate's context parallelism drops the attention mask, so the samples of a pack would see each other. "
    "Set cp_size=1, or train with Megatron-Bridge, whose context parallelism keeps them apart."
)
DATA_PARALLEL = (
    "one process with several GPUs makes Trainer use DataParallel, which cuts a packed row's offsets apart, so that "
    "flash attention goes wrong. Start a process for each GPU with torchrun, or show one with CUDA_VISIBLE_DEVICES."
)


def check_rows_stay_whole() -> None:
    """Refuses what would cut a packed row apart."""
    module = sys.modules.get("accelerate.state")
    state = module.AcceleratorState._shared_state if module else {}
    if getattr(state.get("parallelism_config"), "cp_enabled", False):
        raise ValueError(CONTEXT_PARALLEL)
    if (trainer := _calling_trainer()) is not None and trainer.args.n_gpu > 1:
        raise ValueError(DATA_PARALLEL)


def check_trainer_loss(batch: Batch) -> None:
    """Refuses a batch that Trainer's own loss would learn wrongly."""
    if not batch.keys() & {"loss_weights", "sample_index"} or (trainer := _calling_trainer()) is None:
        return
    libraries = {method.__module__.partition(".")[0] for method in (trainer.compute_loss, trainer.training_step)}
    if not libraries <= {"transformers", "trl"}:
        return
    name = type(trainer).__name__
    if "loss_weights" in batch:
        raise ValueError(f"the batch has loss_weights, which {name} would ignore; train with PackTrainer.")
    if trainer.compute_loss_func is None and (batch["sample_index"].diff() == 0).any():
        raise ValueError(
            f"a sample has several sequences, as a preference pair does, and {name} would teach the model all of them, "
            "the rejected too; override compute_loss, with sequence_logprobs."
        )


def _calling_trainer() -> Any:
    """A forked worker keeps the call stack of the Trainer that started it. Lightning's class has the same name."""
    module = sys.modules.get("transformers.trainer")
    return trainer if module and isinstance(trainer := calling_instance("Trainer"), module.Trainer) else None
