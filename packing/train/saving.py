"""What a trainer changes in a model so that the saved one is what was meant: its weights' precision and stop tokens."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import MethodType
from weakref import WeakKeyDictionary

import torch

from packing.train import models
from packing.train.models import Model

_COARSE = (torch.bfloat16, torch.float16)


def has_bfloat16(device: torch.device) -> bool:
    """A CPU without it takes many times as long over a product as in float32."""
    if device.type != "cpu":
        return True
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


@dataclass(frozen=True)
class MasterWeights:
    """A 16-bit model trains in float32, as most of an optimizer's updates would otherwise round away."""

    loaded: dict[str, torch.dtype] = field(default_factory=dict)  # By name, for the weights that were widened.
    in_bfloat16: bool = False  # Whether the forward pass still is.

    @classmethod
    def of(cls, model: Model, *, may_autocast: bool) -> "MasterWeights":
        """Widens the weights in place. A second trainer of the same model learns what the first did."""
        weights = model.named_parameters(remove_duplicate=False)
        coarse = {name: weight for name, weight in weights if weight.dtype in _COARSE}
        trained = {name: weight for name, weight in coarse.items() if weight.requires_grad}
        if not trained:
            return _WIDENED.get(model, cls())
        if models.is_sharded(model):
            raise ValueError(
                "the model is sharded already and its weights have 16 bits, so most updates would round away. Load it "
                "with dtype=torch.float32 and set bf16=True, or to train it as it is, give float32_weights=False."
            )
        # float16 would need its gradients scaled, which Trainer does only under fp16=True.
        in_bfloat16 = may_autocast and all(weight.dtype == torch.bfloat16 for weight in coarse.values())
        widened = trained if in_bfloat16 else coarse
        _WIDENED[model] = cls({name: weight.dtype for name, weight in widened.items()}, in_bfloat16)
        for weight in widened.values():
            weight.data = weight.data.float()
        if len(widened) < len(coarse):  # Frozen weights stay small. The mix runs only under autocast, also afterwards.
            inner = models.unwrapped(model)
            autocast, own = torch.autocast(inner.device.type, torch.bfloat16), inner.forward
            inner.forward = MethodType(autocast(own.__func__), inner) if hasattr(own, "__func__") else autocast(own)
        return _WIDENED[model]

    def autocast(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.autocast(device.type, torch.bfloat16) if self.in_bfloat16 else nullcontext()

    def as_loaded(self, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Tied weights stay tied, so that they are saved once."""
        narrowed: dict[int, torch.Tensor] = {}
        for name in state.keys() & self.loaded.keys():
            if state[name].data_ptr() not in narrowed:
                narrowed[state[name].data_ptr()] = state[name].to("cpu", self.loaded[name])
        return {name: narrowed.get(weight.data_ptr(), weight) for name, weight in state.items()}

    def save_dtype(self, model: Model, folder: Path) -> None:
        """So that the folder loads as the model did, even where it holds float32. An adapter has no config."""
        if self.loaded and (folder / "config.json").exists():
            config = models.unwrapped(model).config
            config.dtype = next(iter(self.loaded.values()))
            config.to_json_file(folder / "config.json")


_WIDENED: WeakKeyDictionary[torch.nn.Module, MasterWeights] = WeakKeyDictionary()


def add_stop_tokens(model: Model, tokens: Sequence[int]) -> None:
    if tokens and (generation := getattr(models.unwrapped(model), "generation_config", None)):
        own = generation.eos_token_id
        generation.eos_token_id = list(dict.fromkeys([*tokens, *([own] if isinstance(own, int) else own or [])]))


def save_stop_tokens(model: Model, folder: Path) -> None:
    """PEFT saves no generation config."""
    generation = getattr(models.unwrapped(model), "generation_config", None)
    if generation and (folder / "adapter_config.json").exists():
        generation.to_json_file(folder / "generation_config.json")
