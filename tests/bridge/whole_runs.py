"""Bridge's real, unedited pretrain() and finetune() on one CPU rank, with real checkpoints."""

import collections
import contextlib
import os
import types
from functools import partial

import torch
from megatron.bridge.peft import utils as peft_utils
from megatron.bridge.recipes.common import _sft_common
from megatron.bridge.training import initialize, setup
from megatron.bridge.training.callbacks import Callback
from megatron.bridge.training.pretrain import pretrain
from megatron.core.rerun_state_machine import destroy_rerun_state_machine
from megatron.core.tensor_parallel import random

from packing.bridge import forward_step
from tests.bridge import harness
from tests.launch import on_ranks


def stock_config(checkpoints, stop_at=None, base=_sft_common):
    """Bridge's fine-tuning config, with a tiny model and without what needs a GPU. Its dataset is still SQuAD."""
    cfg = base()
    cfg.model = harness.GPTModelProvider(position_embedding_type="rope", **harness.TINY_MODEL)
    cfg.tokenizer = harness.config.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=harness.VOCAB)
    cfg.mixed_precision, cfg.dist.distributed_backend, cfg.logger.tensorboard_dir = None, "gloo", None
    cfg.optimizer.lr, cfg.optimizer.bf16, cfg.scheduler.lr_warmup_iters = 1e-2, False, 0
    cfg.optimizer.use_distributed_optimizer = cfg.ddp.use_distributed_optimizer = False
    cfg.train.train_iters, cfg.train.exit_interval, cfg.train.global_batch_size = 6, stop_at, 2
    cfg.validation.eval_interval, cfg.validation.eval_iters = 3, 2
    cfg.checkpoint.save = cfg.checkpoint.load = str(checkpoints)
    cfg.checkpoint.save_interval, cfg.checkpoint.async_save, cfg.checkpoint.fully_parallel_save = 3, False, False
    cfg.dataset.num_workers, cfg.dataset.pin_memory = 0, False
    return cfg


class Losses(Callback):
    def __init__(self):
        self.train, self.validation, self.gradients = [], [], []

    def on_train_step_end(self, context):
        self.train.append(context.loss_dict["lm loss"].item())
        trained = [each for each in context.model[0].parameters() if each.requires_grad]
        self.gradients.append(torch.cat([each.main_grad.flatten() for each in trained]).numpy())

    def on_eval_end(self, context):
        self.validation.append({key: value.item() for key, value in context.total_loss_dict.items()})


def losses_of(cfg, entry=pretrain, step=forward_step, failing=False, gradients=False):
    """The loss of each step, and the losses of each evaluation or else the gradients of each step."""

    def work(rank):
        os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0")
        _stand_in_for_cuda()
        destroy_rerun_state_machine()  # Another test may have left one to the forked process.
        losses = Losses()
        with harness.CudaAsCpu(), contextlib.suppress(SystemExit):  # Bridge exits where it is told to stop.
            entry(cfg, step, callbacks=[losses])
        return losses.train, losses.gradients if gradients else losses.validation

    return on_ranks(1, work, failing=failing)[0]


def _nothing(*args, **kwargs):
    return None


class _Stream(contextlib.nullcontext):
    cuda_stream = 0

    def __init__(self, *args, **kwargs):
        super().__init__(self)

    def __getattr__(self, name):
        return _nothing


def _stand_in_for_cuda():
    cuda, real_type = torch.cuda, torch.Tensor.type
    cuda.synchronize = cuda.empty_cache = cuda.set_device = cuda.set_stream = cuda.reset_peak_memory_stats = _nothing
    cuda.manual_seed = cuda.manual_seed_all = cuda.set_rng_state = random._set_cuda_rng_state = _nothing
    cuda.nvtx.range_push = cuda.nvtx.range_pop = _nothing
    cuda.memory_allocated = cuda.max_memory_allocated = cuda.memory_reserved = lambda *args, **kwargs: 0
    cuda.current_device = cuda.max_memory_reserved = cuda.device_memory_used = lambda *args, **kwargs: 0
    cuda.device_count, cuda.is_current_stream_capturing = (lambda: 1), (lambda: False)
    cuda.memory_stats = lambda *args, **kwargs: collections.defaultdict(int)
    cuda.get_rng_state = random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = cuda.stream = _Stream
    cuda.get_device_capability = lambda *args: (9, 0)
    cuda.get_device_properties = lambda *args: types.SimpleNamespace(major=9, minor=0, name="cpu", total_memory=1 << 34)
    torch.Tensor.type = lambda self, *a, **k: (
        real_type(self, *a, **k) if a or k else real_type(self).replace("torch.", "torch.cuda.")
    )
    torch.Tensor.pin_memory = lambda self, *args, **kwargs: self
    random.CudaRNGStatesTracker.fork = lambda *args, **kwargs: contextlib.nullcontext()
    initialize.compile_helpers = initialize._bind_cuda_context_on_autograd_worker = _nothing
    peft_utils.HAVE_TE = False  # It takes megatron-core's placeholders for Transformer Engine.
    setup.set_jit_fusion_options = _nothing
    setup.initialize_megatron = partial(initialize.initialize_megatron, allow_no_cuda=True)
