"""Bridge's real config, loaders and model, on a CPU. Whatever needs a process group runs inside `on_ranks`."""

import contextlib
import json
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import torch
from megatron.bridge.data.base import DatasetBuildContext
from megatron.bridge.data.loaders import build_train_valid_test_data_iterators
from megatron.bridge.data.utils import get_dataset_provider
from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.bridge.training import config
from megatron.bridge.training.state import GlobalState, TrainState
from megatron.bridge.training.tokenizers.tokenizer import build_tokenizer
from megatron.bridge.training.utils import checkpoint_utils
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.num_microbatches_calculator import reconfigure_num_microbatches_calculator
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig, transformer_config
from torch.overrides import TorchFunctionMode

from packing.bridge import MixedPackedDataProvider

WIDTH, VOCAB = 48, 320


def recipe_in(folder, rows=60, **keys):
    """Row i is i + 1 and then ids that count up, 3 to 20 in all; its first two tokens have no loss."""
    folder.mkdir(exist_ok=True)
    with (folder / "rows.jsonl").open("w") as file:
        for i in range(rows):
            ids = [i + 1, *range(100 + i % 5, 102 + i % 5 + i * 7 % 18)]
            print(json.dumps({"input_ids": ids, "labels": [-100, -100, *ids[2:]]}), file=file)
    return {"max_length": WIDTH, "num_workers": 0, "sources": [{"path": str(folder / "rows.jsonl")}], **keys}


def provider_of(**fields):
    return MixedPackedDataProvider(**{"num_workers": 0, "pin_memory": False} | fields)


def built(provider, train=4, valid=0, test=0, **context):
    return provider.build_datasets(DatasetBuildContext(train, valid, test, **context))


def parallel(**sizes):
    return SimpleNamespace(**{name: SimpleNamespace(size=lambda size=size: size) for name, size in sizes.items()})


def sources_in(folder, **keys):
    """A recipe of two sources, whose second has only ids from 200 on."""
    recipe = recipe_in(folder, **keys)
    rows = [json.dumps({"input_ids": [200 + i, *range(260, 263 + i % 9)]}) for i in range(40)]
    (folder / "other.jsonl").write_text("\n".join(rows))
    return recipe | {"sources": [*recipe["sources"], {"path": str(folder / "other.jsonl")}]}


def rows_of(pack):
    return [int(sample["input_ids"][0]) - 1 for sample in pack]


def training_config(dataset, *, train_iters=4, global_batch_size=2, **model):
    shape = {"num_layers": 3, "hidden_size": 32, "num_attention_heads": 4, "seq_length": WIDTH, "vocab_size": VOCAB}
    return config.ConfigContainer(
        model=GPTModelProvider(
            transformer_impl="local", use_cpu_initialization=True, pipeline_dtype=torch.float32, **shape | model
        ),
        train=config.TrainingConfig(train_iters=train_iters, global_batch_size=global_batch_size, micro_batch_size=1),
        validation=config.ValidationConfig(eval_iters=1, eval_interval=2),
        optimizer=config.OptimizerConfig(lr=1e-3, min_lr=0.0),
        scheduler=config.SchedulerConfig(),
        dataset=dataset,
        logger=config.LoggerConfig(),
        tokenizer=config.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=VOCAB),
        checkpoint=config.CheckpointConfig(),
    )


def start_megatron(**sizes):
    torch.cuda.current_device, torch.cuda.synchronize = lambda: 0, lambda: None
    parallel_state.initialize_model_parallel(**sizes)
    torch.cuda.is_current_stream_capturing = lambda: False
    tensor_parallel.get_cuda_rng_tracker().fork = lambda *args, **kwargs: contextlib.nullcontext()
    return ProcessGroupCollection.use_mpu_process_groups()


def allow_sequence_packing(monkeypatch):
    """Megatron's config asks for Transformer Engine 2.9 there, which its scheduler does not use."""
    real = transformer_config.is_te_min_version
    monkeypatch.setattr(transformer_config, "is_te_min_version", lambda version: version == "2.9.0" or real(version))


def iterators_of(cfg, groups, train_state=None):
    """The train, validation and test iterators, by the calls that Bridge's set-up makes."""
    cfg.validate()
    sizes = {"global_batch_size": cfg.train.global_batch_size, "micro_batch_size": 1}
    reconfigure_num_microbatches_calculator(rank=0, data_parallel_size=groups.dp.size(), **sizes)
    build = partial(get_dataset_provider(cfg.dataset), tokenizer=build_tokenizer(cfg.tokenizer), pg_collection=groups)
    with CudaAsCpu():
        return build_train_valid_test_data_iterators(cfg, train_state or TrainState(), build, groups.dp)


def state_of(cfg):
    state = GlobalState()
    state.cfg = cfg
    return state


def packed_layers(config=None):
    spec = get_gpt_layer_local_spec()
    spec.submodules.self_attention.submodules.core_attention = PackedAttention
    return spec


_FUSIONS = (
    "gradient_accumulation_fusion",
    "apply_rope_fusion",
    "bias_activation_fusion",
    "bias_dropout_fusion",
    "masked_softmax_fusion",
    "cross_entropy_loss_fusion",
    "persist_layer_norm",
)
TINY_MODEL = dict.fromkeys(_FUSIONS, False) | {
    "num_layers": 1,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "seq_length": WIDTH,
    "vocab_size": VOCAB,
    "transformer_impl": "local",
    "use_cpu_initialization": True,
    "transformer_layer_spec": packed_layers,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
}


def gpt_model(groups, *, packed=True, kind=GPTModel):
    torch.manual_seed(0)
    spec = packed_layers() if packed else get_gpt_layer_local_spec()
    shape = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        use_cpu_initialization=True,
        hidden_dropout=0.0,
        attention_dropout=0.0,
    )
    return kind(shape, spec, VOCAB, 512, position_embedding_type="rope", pg_collection=groups)


def _is_cuda(device):
    return isinstance(device, int) or str(device).startswith("cuda")


class CudaAsCpu(TorchFunctionMode):
    """Keeps on the CPU whatever Megatron would move to a GPU."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            return args[0]
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        if func is torch.Tensor.to:
            args = (args[0], *("cpu" if not torch.is_tensor(a) and _is_cuda(a) else a for a in args[1:]))
        return func(*args, **kwargs)


class PackedAttention(torch.nn.Module):
    """Stands in for Transformer Engine's kernel, as Megatron's own CPU attention refuses packed input.

    A sequence starts at its padded offset, and is as long as its logical offsets say.
    """

    def __init__(self, *args, **kwargs):
        super().__init__()

    def forward(self, query, key, value, mask, packed_seq_params=None, **kwargs):
        logical, padded = packed_seq_params.cu_seqlens_q, packed_seq_params.cu_seqlens_q_padded
        output = torch.zeros_like(query)
        starts = (logical if padded is None else padded).tolist()
        for start, (low, high) in zip(starts, pairwise(logical.tolist()), strict=False):
            assert high - low <= packed_seq_params.max_seqlen_q
            span = slice(start, start + high - low)
            heads_first = (x[span].transpose(0, 1) for x in (query, key, value))
            output[span] = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(
                0, 1
            )
        return output


def save_checkpoint(cfg, folder, step, **counts):
    """The files of a checkpoint that are not weights, written by the calls with which Bridge writes them."""
    iteration = Path(checkpoint_utils.get_checkpoint_name(str(folder), step))
    iteration.mkdir(parents=True)
    cfg.to_yaml(checkpoint_utils.get_checkpoint_run_config_filename(str(iteration)))
    state = TrainState(step=step, consumed_train_samples=step * cfg.train.global_batch_size, **counts).state_dict()
    torch.save(state, checkpoint_utils.get_checkpoint_train_state_filename(str(iteration)))
    torch.save(state, checkpoint_utils.get_checkpoint_train_state_filename(str(folder), prefix="latest"))
    return iteration
