"""Mix training datasets on a seeded schedule, pack their samples whole, and serve the packs by index."""

from typing import TYPE_CHECKING

from packing.core.imports import check_samplers_is_ours, lazy_names

check_samplers_is_ours()

if TYPE_CHECKING:
    from packing.algorithms import pack_lengths as pack_lengths
    from packing.collate import InputProcessor as InputProcessor
    from packing.collate import custom_collate_fn as custom_collate_fn
    from packing.collate import pack_samples as pack_samples
    from packing.collate import sequence_logprobs as sequence_logprobs
    from packing.collate import unpack as unpack
    from packing.loader.batch_sampler import PackBatchSampler as PackBatchSampler
    from packing.loader.dataset import MixedPackedDataloader as MixedPackedDataloader
    from packing.plan import PackingResult as PackingResult
    from packing.plan import PackPlan as PackPlan
    from packing.plan import build_plan as build_plan
    from packing.plan import pack as pack
    from packing.plan import pack_for_ranks as pack_for_ranks
    from packing.samples import NextTokenSample as NextTokenSample
    from packing.train.arguments import trainer_arguments as trainer_arguments
    from packing.train.attention import use_packed_attention as use_packed_attention
    from packing.train.collator import PackCollator as PackCollator
    from packing.train.isolation import check_isolation as check_isolation
    from packing.train.loss import packed_loss as packed_loss
    from packing.train.loss import token_logprobs as token_logprobs
    from packing.train.loss import weighted_loss as weighted_loss
    from packing.train.preference_trainer import PreferenceTrainer as PreferenceTrainer
    from packing.train.trainer import PackTrainer as PackTrainer
    from samplers import epochs_for as epochs_for

# Names load on first use, so that the command and stored plans do without torch.
_HOMES = {
    "InputProcessor": ".collate",
    "MixedPackedDataloader": ".loader.dataset",
    "NextTokenSample": ".samples",
    "PackBatchSampler": ".loader.batch_sampler",
    "PackCollator": ".train.collator",
    "PackPlan": ".plan",
    "PackTrainer": ".train.trainer",
    "PackingResult": ".plan",
    "PreferenceTrainer": ".train.preference_trainer",
    "build_plan": ".plan",
    "check_isolation": ".train.isolation",
    "custom_collate_fn": ".collate",
    "epochs_for": "samplers",
    "pack": ".plan",
    "pack_for_ranks": ".plan",
    "pack_lengths": ".algorithms",
    "pack_samples": ".collate",
    "packed_loss": ".train.loss",
    "token_logprobs": ".train.loss",
    "trainer_arguments": ".train.arguments",
    "sequence_logprobs": ".collate",
    "unpack": ".collate",
    "use_packed_attention": ".train.attention",
    "weighted_loss": ".train.loss",
}
__all__ = sorted(_HOMES.keys() - {"PackTrainer", "PreferenceTrainer"})  # Those need an extra.
__getattr__, __dir__ = lazy_names(__name__, _HOMES)
