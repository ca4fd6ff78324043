"""A row's attention mask, kept as the rule that transformers would build it from and worked out sample by sample."""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

Seams = list[int]  # Where each sample starts, and then where the row ends.
# What may be asked of a tensor without reading it, beside `is_...`. The last few are torch.compile's questions.
_DESCRIBING = {"shape", "ndim", "dtype", "device", "requires_grad", "size", "dim", "numel"}
_DESCRIBING |= {
    "stride",
    "storage_offset",
    "untyped_storage",
    "layout",
    "grad",
    "grad_fn",
    "_base",
    "_is_view",
    "_version",
}


class MaskRule:
    """One forward pass's mask for one kind of layer. All layers of that kind share what it works out.

    Args:
        build: The mask function of the model's own attention.
        arguments: What transformers called it with.
    """

    def __init__(self, build: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self._build, self._arguments = build, arguments
        self.positions = torch.arange(arguments["kv_length"], device=arguments["device"])
        self.window: int | None = arguments.get("local_size")
        # A model that adds a rule of its own gets vmap. We assume nothing about such a rule.
        self._is_standard = not arguments.get("use_vmap")
        self._seams: Seams | None = None
        self._blocks: dict[tuple[int, int, int], torch.Tensor] = {}

    @cached_property
    def whole(self) -> torch.Tensor | None:
        """What the model's own attention would have got."""
        return self._build(**self._arguments)

    def seams(self, offsets: torch.Tensor | None) -> Seams:
        """From the offsets or, where a model does not pass them down, from the tokens that see no earlier one."""
        if self._seams is None:
            if offsets is None and self._is_standard:
                later = self.positions[1:]
                offsets = later[~self._sees(later, later - 1)]
            self._seams = seams_of(offsets, len(self.positions))
        return self._seams

    def block(self, start: int, stop: int, skipped: int = 0) -> torch.Tensor:
        """The mask of one sample, less its first `skipped` queries."""
        if (start, stop, skipped) not in self._blocks:
            self._blocks[start, stop, skipped] = self.part(start, stop, skipped)
        return self._blocks[start, stop, skipped]

    def part(self, start: int, stop: int, skipped: int = 0) -> torch.Tensor:
        first = start + skipped
        area = {"q_length": stop - first, "q_offset": first, "kv_length": stop - start, "kv_offset": start}
        no_skips = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return self._build(**self._arguments | area | no_skips)

    @cached_property
    def causal(self) -> list[bool]:
        """For each sample, whether a token sees itself and all before it within the window, and nothing else.

        Under the standard rules a token sees one unbroken stretch, so it is enough to try both ends of that.
        """
        assert self._seams is not None
        if not self._is_standard:
            return [False] * (len(self._seams) - 1)
        tokens = self.positions
        seams = torch.tensor(self._seams, device=tokens.device)
        sample = torch.bucketize(tokens, seams, right=True) - 1
        start, last = seams[sample], seams[sample + 1] - 1
        first = torch.maximum(start, tokens - (self.window or len(tokens)) + 1)
        wrong = ~self._sees(tokens, first)
        wrong |= (first > start) & self._sees(tokens, torch.maximum(start, first - 1))
        wrong |= (tokens < last) & self._sees(tokens, torch.minimum(last, tokens + 1))
        return (torch.zeros_like(seams[1:]).index_add_(0, sample, wrong.long()) == 0).tolist()

    def is_causal_as_one(self) -> bool:
        """The same of the whole row, taken as one sample."""
        self._seams = [0, len(self.positions)]
        return self.causal[0]

    def _sees(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        zeros = torch.zeros_like(queries)
        return self._arguments["mask_function"](zeros, zeros, queries, keys)


class LazyMask(torch.Tensor):
    """Stands where the `[1, 1, T, T]` mask would. It takes no memory, unless a model computes with it."""

    rule: MaskRule

    @classmethod
    def of(cls, rule: MaskRule, dtype: torch.dtype) -> "LazyMask":
        length = len(rule.positions)
        nothing = rule.positions.new_zeros((), dtype=dtype).expand(1, 1, length, length)
        mask = cls._make_subclass(cls, nothing)
        mask.rule = rule
        return mask

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        if name in _DESCRIBING or name.startswith("is_"):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if name == "detach":  # Gradient checkpointing does this to a layer's arguments.
            return args[0]
        if name == "to" and func(torch.empty(0, dtype=args[0].dtype), *args[1:], **kwargs or {}).dtype == args[0].dtype:
            return args[0]  # A device map's hooks do this. Each block is moved where it is used.
        args, kwargs = tree_map_only(cls, cls._dense, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _dense(self) -> torch.Tensor:
        whole = self.rule.whole
        return self.rule.part(0, self.shape[-1]) if whole is None else whole


def seams_of(offsets: torch.Tensor | None, length: int) -> Seams:
    return sorted({0, length, *([] if offsets is None else offsets.tolist())})


def sizes_of(seams: Seams) -> list[int]:
    return [stop - start for start, stop in pairwise(seams)]
