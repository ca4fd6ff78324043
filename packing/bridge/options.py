"""What a user tells the provider. Every value survives a checkpoint's YAML."""

import copy
import os
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from megatron.bridge.data.base import DatasetProvider
from megatron.bridge.data.packing.config import PackedSequenceSpecs

from packing.core.checks import MAX_COUNT, check_choice, check_positive, check_whole, shown
from packing.plan import HIDDEN_SIZE, PackPlan
from packing.recipe import Recipe
from packing.recipe.document import plain

_FLAGS = (
    "further_passes",
    "allow_changed_data",
    "pad_to_max_length",
    "pad_cu_seqlens",
    "source_losses",
    "by_forward_pass",
    "enable_global_batch_packing",
    "fold_alignment_padding",
)
_SIZES = (
    "vocab_size",
    "max_positions",
    "seq_length",
    "align",
    "eval_align",
    "global_batch_size",
    "hidden_size",
    "seqlen_divisible_by",
)


class Step(NamedTuple):
    module: str  # Bridge's, with the `forward_step`.
    layout: str


STEPS = {
    "gpt": Step("megatron.bridge.training.gpt_step", "input_ids"),
    "vlm": Step("megatron.bridge.training.vlm_step", "input_ids"),
    "step37": Step("megatron.bridge.models.stepfun.step37_flickr8k_step", "pack_samples"),
}


def check_layout(step: str, layout: str | None) -> None:
    if layout not in (None, STEPS[step].layout):
        raise ValueError(
            f"the data has `layout: {layout}`, and step={step!r} needs `layout: {STEPS[step].layout}`; "
            "change one of them."
        )


@dataclass(kw_only=True)
class ProviderOptions(DatasetProvider):
    """The fields of `MixedPackedDataProvider`.

    Args:
        recipe: A recipe's path, or the recipe as a mapping. Give this, `plan` or `factory`.
        plan: A folder that `packplan build` wrote.
        factory: `"module:function"`. Called with `split=` and `factory_args`, it returns a list of datasets,
            `MixedPackedDataloader`'s arguments as a dict, or None where there is no such split.
        seq_length: The model's. It replaces `max_length`, which is its default.
        step: The forward step to feed: "gpt", "vlm" or "step37".
        align: Pads each sample to a multiple of this. By default only under context parallelism.
        eval_align: The same for validation and test, where they have a context-parallel size of their own.
        further_passes: Goes on with freshly shuffled passes if the plan is shorter than the run.
        global_batch_size: The run's. Giving it balances each step, by the cost that `hidden_size` and
            `image_cost` describe, and with `by_forward_pass` each pass within it (see `PackPlan.balanced`).
        resume_from: By default the checkpoint that Bridge resumes. That is refused if the data has changed, unless
            `allow_changed_data`.
        fixed_pack_idx: Serves this one pack for the whole run, to overfit on.
        loss_weighting: "token", or "sample" to let each sample count equally.
        pad_to_max_length: Pads every pack to `seq_length`. Bridge turns it on for pipeline and expert parallelism.
        pad_cu_seqlens: Also fixes the shapes of the offsets, as CUDA graphs need.
        vocab_size: The ids that the model takes. By default as Bridge reckons it.
        pretrained_model: The Hugging Face model whose vocabulary and positions the data must keep to. By default the
            one that the run fine-tunes.
        max_positions: The longest sample allowed. By default what `pretrained_model` was made for.
        source_losses: Marks each held-out token with its source, for `forward_step` to report their losses apart.
        target_keys: The samples' per-token keys that shift with the labels, as for `PackCollator`.
        enable_global_batch_packing: Serves each pack's samples apart, for Megatron to pack each step itself.
        fold_alignment_padding: There, counts a sample's padding as part of it, as FlashAttention needs.
        plan_identity: Filled in at set-up, and so saved with each checkpoint: the fingerprint, and what decided it.
        stand_ins: Filled in likewise: how many packs without loss the run has `passed`, and where the next `start`.
    """

    recipe: Any = None
    plan: Any = None
    factory: Any = None
    factory_args: dict[str, Any] | None = None
    seq_length: int | None = None
    step: str = "gpt"
    align: int | None = None
    eval_align: int | None = None
    further_passes: bool = False
    global_batch_size: int | None = None
    hidden_size: int = HIDDEN_SIZE
    image_cost: float = 0.0
    by_forward_pass: bool = False
    resume_from: Any = None
    allow_changed_data: bool = False
    fixed_pack_idx: int | None = None
    loss_weighting: str = "token"
    pad_to_max_length: bool = False
    pad_cu_seqlens: bool = False
    vocab_size: int | None = None
    pretrained_model: str | None = None
    max_positions: int | None = None
    source_losses: bool = False
    target_keys: list[str] | None = None
    enable_global_batch_packing: bool = False
    fold_alignment_padding: bool = False
    plan_identity: dict[str, Any] | None = None
    stand_ins: dict[str, int] | None = None

    # Read by Bridge. Without the packing flags a middle pipeline stage would get no boundaries.
    dataloader_type: str = "single"
    enable_offline_packing: bool = True
    offline_packing_specs: Any = None
    global_batch_packing_pad_to_multiple_of: int = 1  # Bridge sets it.

    # For step="step37", with the names and defaults of Bridge's Flickr8k provider. An id of -1 is looked up.
    seqlen_divisible_by: int = 64
    img_start_token_id: int = -1
    patch_start_token_id: int = -1
    image_size: int = 728
    patch_image_size: int = 504
    encoder_patch_size: int = 14

    @property
    def yields_unpacked_samples(self) -> bool:
        return self.enable_global_batch_packing

    def __post_init__(self) -> None:
        # Nothing is required yet: command-line overrides may still fill fields in.
        self.offline_packing_specs = copy.copy(self.offline_packing_specs)
        self._make_plain()

    def finalize(self) -> None:
        super().finalize()
        self._check_fields()
        self._check_combinations()
        if self.seq_length is None:
            planned = Recipe.load(self.recipe).options if self.recipe else PackPlan.load(self.plan).settings
            self.seq_length = planned.max_length
        self._make_plain()

    def _make_plain(self) -> None:
        """Leaves only values that come through OmegaConf and YAML unharmed, and keeps Bridge's flags in step."""
        for name in ("recipe", "plan", "resume_from"):
            if isinstance(path := getattr(self, name), os.PathLike):
                setattr(self, name, os.fspath(path))
        if isinstance(self.recipe, Recipe | Mapping):
            self.recipe = self.recipe.as_mapping() if isinstance(self.recipe, Recipe) else _plain("recipe", self.recipe)
        if self.factory is not None:
            self.factory = _factory_name(self.factory)
        if self.factory_args is not None:
            self.factory_args = _plain("factory_args", self.factory_args)
        specs = self.offline_packing_specs or PackedSequenceSpecs()
        if isinstance(specs, Mapping):
            specs = PackedSequenceSpecs(**{name: value for name, value in specs.items() if name != "_target_"})
        self.pad_cu_seqlens = self.pad_cu_seqlens or specs.pad_cu_seqlens
        self.pad_to_max_length = self.pad_to_max_length or self.pad_cu_seqlens
        # Changed in place, as Bridge's validation holds on to the object while it calls finalize.
        specs.packed_sequence_size, specs.pad_cu_seqlens = self.seq_length or -1, self.pad_cu_seqlens
        self.offline_packing_specs = specs

    def _check_fields(self) -> None:
        self._make_plain()
        check_choice("step", self.step, STEPS)
        check_choice("dataloader_type", self.dataloader_type, ("single", "cyclic", "batch"))
        check_choice("loss_weighting", self.loss_weighting, ("token", "sample"))
        check_positive("image_cost", self.image_cost, or_zero=True)
        for name in _SIZES:
            if getattr(self, name) is not None:
                setattr(self, name, check_whole(name, getattr(self, name)))
        if self.fixed_pack_idx is not None:
            self.fixed_pack_idx = check_whole("fixed_pack_idx", self.fixed_pack_idx, low=-MAX_COUNT)
        for name in _FLAGS:
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} is {shown(getattr(self, name))}; give True or False.")
        for name in ("plan", "resume_from"):
            if not isinstance(getattr(self, name), str | None):
                raise ValueError(f"{name} is {shown(getattr(self, name))}; give the path of a folder.")

    def _check_combinations(self) -> None:
        given = [name for name in ("recipe", "plan", "factory") if getattr(self, name)]
        if len(given) != 1:
            raise ValueError(f"give one of recipe, plan and factory; the provider has {' and '.join(given) or 'none'}.")
        if self.factory and self.seq_length is None:
            raise ValueError("seq_length is missing; with a factory, give the model's.")
        if self.factory_args and not self.factory:
            raise ValueError("factory_args would be ignored, as there is no factory; leave them out.")
        if not self.enable_offline_packing:
            raise ValueError("enable_offline_packing is False, so pipeline stages would lose the samples' boundaries.")
        if self.dataloader_type == "batch" and self.step != "gpt":
            raise ValueError(
                f'dataloader_type="batch" splits every tensor into one row a pack, and the batches of '
                f'step={self.step!r} have no such rows; use "single" or "cyclic".'
            )
        if self.enable_global_batch_packing and (self.step != "gpt" or self.source_losses):
            raise ValueError(
                "under enable_global_batch_packing Megatron passes on only tokens and their loss, so neither images "
                'nor sources; give step="gpt" and source_losses=False, or switch it off.'
            )
        if self.step == "step37":
            asked = {
                "align": (self.align or 1) > 1 or (self.eval_align or 1) > 1,
                "source_losses": self.source_losses,
                "pad_cu_seqlens": self.pad_cu_seqlens,
                "loss_weighting": self.loss_weighting != "token",
            }
            if any(asked.values()):
                names = " and ".join(name for name in asked if asked[name])
                raise ValueError(f'the batches of step="step37" cannot honour {names}; leave it out.')


def _plain(name: str, value: Any) -> Any:
    try:
        return plain(value)
    except ValueError as error:
        raise ValueError(f"{name} must survive a checkpoint's YAML, and it {error}") from None


def _factory_name(factory: str | Callable[..., Any]) -> str:
    """`module:function`, which unlike the function survives YAML."""
    if isinstance(factory, str):
        return factory
    name = f"{getattr(factory, '__module__', '')}:{getattr(factory, '__qualname__', '<')}"
    if "<" in name or imported_factory(name) != factory:
        raise ValueError(
            f"factory is {shown(factory)}, which cannot be imported by name and so would not survive a checkpoint; "
            'give a function at the top of a module, or its name as "module:function", and its options as factory_args.'
        )
    return name


def imported_factory(name: str) -> Callable[..., Any]:
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f'factory {name!r} cannot be imported ({error}); give it as "module:function".') from error
    if not callable(function):
        raise ValueError(f"factory {name!r} is a {type(function).__name__}; give a function that takes `split`.")
    return function
