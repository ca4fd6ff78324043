"""What a program written against a release can see. The fixture holds these values as the release gave them."""

import hashlib

import torch

from packing import MixedPackedDataloader, PackCollator


def batch_digests(dataset):
    collate = PackCollator()
    return [digest_of(collate([pack])) for pack in dataset]


def digest_of(batch):
    tensors = {key: (str(value.dtype), value.tolist()) for key, value in batch.items() if torch.is_tensor(value)}
    return hashlib.sha256(repr(sorted(tensors.items())).encode()).hexdigest()[:12]


def split_facts(recipe_or_plan, split):
    dataset = MixedPackedDataloader.from_recipe(recipe_or_plan, split)
    return {
        "fingerprint": dataset.plan.fingerprint,
        "batches": batch_digests(dataset),
    }
