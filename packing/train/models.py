"""What a transformers model needs of a batch, read from the model itself."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch

from packing.core.imports import require

Model: TypeAlias = Any  # One of transformers', whose attributes differ by architecture.

_BALANCING_WEIGHTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")


def unwrapped(model: torch.nn.Module) -> Model:
    """The transformers model inside any wrappers of PEFT, DDP or torch.compile."""
    kind = require("transformers", "Checking a model").PreTrainedModel
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    if (inner := next((module for module in modules if isinstance(module, kind)), None)) is None:
        raise ValueError(f"model is a {type(model).__name__}; give a transformers model, or a wrapper around one.")
    return inner


def runnable(model: torch.nn.Module) -> Model:
    """The model with wrappers that stand in for it, such as PEFT's, and without DDP's, which waits for all ranks."""
    return model if hasattr(model, "get_input_embeddings") else unwrapped(model)


def text_config(model: Model) -> Any:
    return model.config.get_text_config(decoder=True)


def is_pretrained(model: Model) -> bool:
    """A model made from a pretrained one's config has its name too, but only `from_pretrained` sets this attribute."""
    return bool(model.name_or_path) and hasattr(model, "_weight_conversions")


def name_of(model: Model) -> str:
    return f"the model {model.name_or_path!r}" if is_pretrained(model) else type(model).__name__


def embedding_count(model: Model) -> int:
    return len(model.get_input_embeddings().weight) or text_config(model).vocab_size  # ZeRO-3 empties the weight.


def arguments(model: Model) -> frozenset[str]:
    return frozenset(inspect.signature(model.forward).parameters)


def takes(model: Model, argument: str) -> bool:
    return argument in arguments(model)


def mixers(model: Model) -> list[torch.nn.Module]:
    """The modules that carry a state along the row: Mamba, linear attention and their kin.

    They all start with a convolution that has one filter a channel.
    """
    return [module for module in model.get_decoder().modules() if any(map(_is_depthwise, module.children()))]


def _is_depthwise(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Conv1d) and module.groups > 1


def rescaling_ropes(model: Model) -> dict[torch.nn.Module, int]:
    """Rotary embeddings that choose their frequencies by the longest sequence, and the length from which they do."""
    found = {}
    for module in model.get_decoder().modules():
        if hasattr(module, "rope_type") and hasattr(module, "original_max_seq_len"):
            settings = module.config.rope_parameters
            for rope in settings.values() if isinstance(module.rope_type, dict) else [settings]:
                if rope and rope["rope_type"] == "longrope":
                    found[module] = rope["original_max_position_embeddings"]
                elif rope and "dynamic" in rope["rope_type"]:
                    found[module] = module.original_max_seq_len
    return found


def score_head(model: Model) -> torch.nn.Module | None:
    """A reward model's."""
    return getattr(model, "score", None) if model.get_output_embeddings() is None else None


def rope_owner(model: Model) -> Model | None:
    """The module that works out three-axis positions, or None."""
    return next((module for module in (model.base_model, model) if hasattr(module, "get_rope_index")), None)


def rope_index(model: Model) -> Callable[..., Any] | None:
    """`get_rope_index` of a twin without weights, so that loader workers get no copy of the model."""
    if (owner := rope_owner(model)) is None:
        return None
    kind = next(kind for kind in type(owner).__mro__ if not kind.__module__.startswith("torch."))  # Not FSDP's.
    with torch.device("meta"):
        return partial(_three_axes, kind(copy.deepcopy(owner.config)))


def _three_axes(twin: Model, **arguments: torch.Tensor) -> tuple[torch.Tensor]:
    """Qwen's Omni models need the mask, and Qwen3-Omni counts in floats."""
    positions = twin.get_rope_index(**arguments, attention_mask=torch.ones_like(arguments["input_ids"]))[0]
    return (positions.long() if positions.long().eq(positions).all() else positions,)


def token_types(model: Model) -> tuple[str, dict[int, int]] | None:
    """The key that tells the model which tokens are media, and the type of each placeholder token."""
    if takes(model, "mm_token_type_ids"):
        key = "mm_token_type_ids"
    elif model.config.model_type == "gemma3":  # In other models this key means other things.
        key = "token_type_ids"
    else:
        return None
    return key, placeholders(model)


def placeholders(model: Model) -> dict[int, int]:
    """The ids in whose place the model puts media, each with transformers' number for its kind."""
    ids = (getattr(model.config, f"{medium}_token_id", None) for medium in ("image", "video", "audio"))
    return {token: kind for kind, token in enumerate(ids, 1) if token is not None}


def two_way_key(model: Model) -> str | None:
    """The key from which the model builds a mask that lets an image's tokens see each other, if it may."""
    types = token_types(model)
    return types[0] if types and rope_owner(model) is None else None


def longest_exact_row(model: Model) -> int | None:
    """Llama 4 scales its queries by a token's place in the row, not in its sample, from this many tokens on."""
    config = text_config(model)
    is_scaled = getattr(config, "attn_temperature_tuning", False) and not all(config.no_rope_layers)
    return config.floor_scale - 1 if is_scaled else None


def can_switch_attention(model: Model) -> bool:
    """Whether its text layers call attention through transformers' `AttentionInterface`."""
    decoder = model.get_decoder()
    return (decoder if hasattr(decoder, "_can_set_attn_implementation") else model)._can_set_attn_implementation()


def check_is_language_model(model: Model) -> None:
    name = type(model).__name__
    if model.config.is_encoder_decoder:
        raise ValueError(f"{name} has an encoder and a decoder, and a pack is one row for a causal language model.")
    if model.get_output_embeddings() is None and not model.can_generate() and score_head(model) is None:
        raise ValueError(
            f"{name} has no language-model head, so it gives no logits for each token to compare; "
            "load it with AutoModelForCausalLM or AutoModelForImageTextToText."
        )


def balancing_weight(model: Model) -> float:
    """What a mixture of experts multiplies its balancing loss by."""
    config = text_config(model)
    holders = (model, config, getattr(config, "ffn_config", None))
    weights = (getattr(holder, name, None) for holder in holders for name in _BALANCING_WEIGHTS)
    return next((weight for weight in weights if weight is not None), 0.0)


def is_sharded(model: torch.nn.Module) -> bool:
    """By FSDP, new or old, or by DeepSpeed's ZeRO-3."""
    marks = ("placements", "_fsdp_flattened", "_is_flat_param", "ds_id")
    return any(hasattr(parameter, mark) for parameter in model.parameters() for mark in marks)
