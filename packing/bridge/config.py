"""What the provider needs of the rest of a Megatron-Bridge config, and what it learns from it."""

import logging
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from megatron.bridge.training import gpt_step
from megatron.bridge.training.utils.checkpoint_utils import get_checkpoint_name
from megatron.bridge.utils.common_utils import get_rank_safe
from megatron.bridge.utils.cuda_graph import cuda_graph_module_names

from packing.bridge.options import ProviderOptions
from packing.bridge.run import latest_step
from packing.bridge.steps import prepare_bridges_steps

# The first four refuse packs, and the others build a mask that knows no samples.
_NO_PACKS = ("Qwen25Omni", "Qwen3Omni", "Qwen3ASR", "MiniCPMO", "Gemma4VL", "Gemma4DenseVL")


def follow_config(provider: ProviderOptions, cfg: Any) -> None:
    """Runs as Bridge validates its config, before it builds the model, and so for a provider set by hand too."""
    if provider.seq_length > cfg.model.seq_length:
        raise ValueError(
            f"dataset.seq_length is {provider.seq_length}, and model.seq_length only {cfg.model.seq_length}; "
            "give both the same."
        )
    prepare_bridges_steps(provider)
    unset = {name: value for name, value in fields_from(cfg).items() if getattr(provider, name) is None}
    if changes := apply(cfg, needed_settings(cfg, provider) | {f"dataset.{name}": unset[name] for name in unset}):
        tell("MixedPackedDataProvider", changes)


def fields_from(cfg: Any) -> dict[str, Any]:
    """The provider's fields that say what the data is checked against."""
    model, checkpoint = cfg.model, cfg.checkpoint
    # Bridge's newer model configs keep the name among their metadata.
    named = getattr(model, "extra_checkpoint_metadata", None) or {}
    name = getattr(model, "hf_model_id", None) or named.get("hf_model_id")
    is_stretched = getattr(model, "position_embedding_type", None) == "yarn"
    return {
        # Bridge's rule. Its vision-language configs hold a placeholder for a tokenizer.
        "vocab_size": None if getattr(cfg.tokenizer, "use_tokenizer_vocab_size", False) else model.vocab_size,
        "resume_from": _resumed_from(cfg),
        "pretrained_model": name if checkpoint.pretrained_checkpoint or checkpoint.finetune else None,
        "max_positions": model.seq_length if is_stretched else None,
    }


def _resumed_from(cfg: Any) -> str | None:
    checkpoint = cfg.checkpoint
    if checkpoint.load is None or (checkpoint.finetune and cfg.peft is None):  # Then only weights are loaded.
        return None
    load, step = str(checkpoint.load), checkpoint.ckpt_step
    if step is not None:
        return get_checkpoint_name(load, step)
    if checkpoint.non_persistent_ckpt_type != "global":
        return load
    beside = [f"{folder}/non_persistent" for folder in (checkpoint.save, load) if folder]
    others = [own] if (own := checkpoint.non_persistent_global_ckpt_dir) else beside
    newest = max(others, key=latest_step)
    return newest if latest_step(newest) >= max(latest_step(load), 0) else load


def _check_is_supported(cfg: Any, provider: ProviderOptions) -> None:
    if cfg.dist.use_torch_fsdp2:
        raise ValueError(
            "under dist.use_torch_fsdp2 Megatron cannot divide a step's gradients by its tokens, so a token's weight "
            "would depend on its pack; set dist.use_megatron_fsdp=True in its place."
        )
    for kind in type(cfg.model).__mro__:
        if kind.__name__.startswith(_NO_PACKS):
            raise ValueError(
                f"Bridge's model for {kind.__name__} does not keep the samples of a pack apart. Keep its own dataset, "
                "or train the Hugging Face model with PackTrainer."
            )
    if cfg.checkpoint.non_persistent_ckpt_type == "local" and not provider.allow_changed_data:
        raise ValueError(
            "a local non-persistent checkpoint does not say which data it was trained on, so a run could resume on "
            'other packs. Set checkpoint.non_persistent_ckpt_type="global", or allow_changed_data=True.'
        )
    skips = cfg.train.iterations_to_skip and cfg.model.pipeline_model_parallel_size > 2
    if skips and not hasattr(gpt_step.forward_step, "reads_batch_on_skip"):
        raise ValueError(
            "in this release of Bridge, train.iterations_to_skip would leave the middle pipeline stages on another "
            "pack's boundaries; leave it empty, or use Bridge 0.8.0 or later."
        )


def graphs_cover_router(model: Any) -> bool:
    """Bridge's step then refuses the mask that keeps padding from the experts."""
    modules = set(cuda_graph_module_names(model))
    is_scoped = (
        getattr(model, "num_moe_experts", None) and getattr(model, "cuda_graph_impl", "") == "transformer_engine"
    )
    return bool(is_scoped and (not modules or modules & {"moe", "moe_router", "moe_preprocess"}))


def needed_settings(cfg: Any, provider: ProviderOptions) -> dict[str, Any]:
    """Without these a run on packs learns the wrong thing, with no error."""
    _check_is_supported(cfg, provider)
    # Otherwise each pack's loss is its own mean, and a target counts for more in a pack that has few.
    settings: dict[str, object] = {"model.calculate_per_token_loss": True, "ddp.average_in_collective": False}
    if getattr(cfg.model, "ernie_per_row_loss", False):
        settings["model.ernie_per_row_loss"] = False
    if provider.step == "gpt" and graphs_cover_router(cfg.model):
        settings["model.cuda_graph_impl"] = "none"
    if provider.step == "vlm":  # With this overlap, vlm_step passes on neither images nor boundaries.
        for section in ("model", "comm_overlap"):
            if getattr(getattr(cfg, section), "overlap_moe_expert_parallel_comm", False):
                settings |= {
                    f"{section}.overlap_moe_expert_parallel_comm": False,
                    f"{section}.delay_wgrad_compute": False,
                }
    return settings


def apply(cfg: Any, settings: Mapping[str, Any]) -> list[str]:
    """Gives a line for each setting that it changed."""
    changes = []
    for path, value in settings.items():
        if (before := attrgetter(path)(cfg)) != value:
            section, name = path.split(".")
            setattr(getattr(cfg, section), name, value)
            changes.append(f"{path}: {before!r} -> {value!r}")
    return changes


def tell(who: str, changes: list[str], *notes: str) -> None:
    if get_rank_safe() == 0:
        logging.getLogger("packplan").warning("%s", "\n".join(["\n  ".join([f"{who} set:", *changes]), *notes]))
