"""Trains a 16-bit model's weights in float32. In bfloat16 most of an optimizer's updates would round away."""

from contextlib import AbstractContextManager, nullcontext
from types import MethodType

import torch

from packing.train import models
from packing.train.models import Model

_COARSE = (torch.bfloat16, torch.float16)


class MasterWeights:
    """Widens the model's weights in place, and remembers what they were. Without a model it does nothing."""

    def __init__(self, model: Model | None = None, *, may_autocast: bool = True) -> None:
        self.loaded: dict[str, torch.dtype] = {}  # By name, for the weights that were widened.
        self._in_bfloat16 = False
        weights = [] if model is None else list(model.named_parameters(remove_duplicate=False))
        coarse = {name: weight for name, weight in weights if weight.dtype in _COARSE}
        trained = {name: weight for name, weight in coarse.items() if weight.requires_grad}
        if model is None or not trained:
            return
        if models.is_sharded(model):
            raise ValueError(
                "the model is sharded already and its weights have 16 bits, so most updates would round away. Load it "
                "with dtype=torch.float32 and set bf16=True, or to train it as it is, give float32_weights=False."
            )
        # float16 would need its gradients scaled, which Trainer does only under fp16=True.
        self._in_bfloat16 = may_autocast and all(weight.dtype == torch.bfloat16 for weight in coarse.values())
        widened = trained if self._in_bfloat16 else coarse
        self.loaded = {name: weight.dtype for name, weight in widened.items()}
        for weight in widened.values():
            weight.data = weight.data.float()
        if len(widened) < len(coarse):  # Frozen weights stay small. The mix runs only under autocast, also afterwards.
            inner = models.unwrapped(model)
            autocast, own = torch.autocast(inner.device.type, torch.bfloat16), inner.forward
            inner.forward = MethodType(autocast(own.__func__), inner) if hasattr(own, "__func__") else autocast(own)

    def autocast(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.autocast(device.type, torch.bfloat16) if self._in_bfloat16 else nullcontext()

    def as_loaded(self, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Tied weights stay tied, so that they are saved once."""
        narrowed: dict[int, torch.Tensor] = {}
        for name in state.keys() & self.loaded.keys():
            if state[name].data_ptr() not in narrowed:
                narrowed[state[name].data_ptr()] = state[name].to("cpu", self.loaded[name])
        return {name: narrowed.get(weight.data_ptr(), weight) for name, weight in state.items()}
