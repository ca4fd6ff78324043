"""The provider: from its options and Bridge's context to the packs that each split serves."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any

from megatron.bridge.data.base import DatasetBuildContext
from megatron.bridge.utils.instantiate_utils import register_allowed_target_prefix

from packing.bridge import order, steps
from packing.bridge.config import follow_config
from packing.bridge.options import ProviderOptions
from packing.bridge.run import Run, read_checkpoint
from packing.bridge.splits import Split, open_splits
from packing.core.callers import calling_instance
from packing.loader.bridge_workers import ServedPacks
from packing.loader.ranks import together
from packing.loader.resume import check_resume, check_same_plan, check_same_values, identity_of
from packing.plan import announced

# Bridge rebuilds a checkpoint's config only from packages that were named to it.
register_allowed_target_prefix("packing.bridge.")


@dataclass(kw_only=True)
class MixedPackedDataProvider(ProviderOptions):
    """Serves packed training, validation and test data to Megatron-Bridge: `use_packplan` sets it as `cfg.dataset`."""

    def finalize(self) -> None:
        super().finalize()
        # Bridge hands a provider nothing of the config, whose validation is what calls this.
        if (cfg := calling_instance("ConfigContainer")) is not None and cfg.dataset is self:
            follow_config(self, cfg)

    def build_datasets(
        self, context: DatasetBuildContext
    ) -> tuple[ServedPacks | None, ServedPacks | None, ServedPacks | None]:
        """Every rank calls this. They share the work, and fail together."""
        with together() as ranks:
            self.finalize()
            run = Run.of(context, self)
            steps.check_parallelism(self, run)
            checkpoint = ranks.from_first(partial(read_checkpoint, self.resume_from, self.allow_changed_data))
            splits = open_splits(self, run)
            first_pass = splits["train"]
            splits["train"] = order.long_enough(self, run, first_pass, checkpoint)

            # Further passes and balancing stay out of the identity: neither changes what an earlier step held.
            serving: dict[str, Any] = {"dataloader_type": self.dataloader_type, "fixed_pack_idx": self.fixed_pack_idx}
            if self.dataloader_type != "single":
                serving["packs_shuffled"] = len(splits["train"].plan)
            identity = identity_of(first_pass.plan, **serving)
            check_same_values(ranks, splits=list(splits), global_batch_size=self.global_batch_size, **serving)
            balancing = {name: getattr(self, name) for name in ("hidden_size", "image_cost", "by_forward_pass")}
            for split in splits.values():
                check_same_plan(ranks, split.plan, **balancing)
            if checkpoint.plan_identity is not None:
                in_order = self.dataloader_type == "single" and self.fixed_pack_idx is None
                consumed = checkpoint.consumed_packs if in_order and checkpoint.consumed_packs else None
                options: dict[str, Any] = {
                    "allow_changed_data": self.allow_changed_data,
                    "datasets": first_pass.packs.datasets,
                }
                check_resume(first_pass.plan, checkpoint.plan_identity, consumed, **options | serving)

            most = max(split.most_samples for split in splits.values()) if self.pad_cu_seqlens else None
            served = {name: steps.serve(self, run, split, most) for name, split in splits.items()}
            if self.step == "step37":
                steps.resolve_image_tokens(self, run, first_pass)
            train = order.in_training_order(self, run, first_pass, served.pop("train"), checkpoint)
            held_out = {name: order.for_evaluation(self, run, name, each, checkpoint) for name, each in served.items()}
            if ranks.rank == 0:
                self._tell(run, splits)
        self.plan_identity = dict(identity)
        if self.dataloader_type == "single" and self.fixed_pack_idx is None:
            passed = checkpoint.stand_ins
            self.stand_ins = {"passed": passed, "start": passed + len(splits["train"].plan)}
        return train, held_out.get("validation"), held_out.get("test")

    def _tell(self, run: Run, splits: dict[str, Split]) -> None:
        steps.advise(self, run)
        for split in splits.values():
            announced(split.plan)
        needed, packs = run.packs_needed["train"], len(splits["train"].plan)
        level = logging.WARNING if needed < packs and not self.further_passes else logging.INFO
        logging.getLogger("packplan").log(level, f"The run takes {needed:,} packs, and the plan has {packs:,}.")
