"""A user's module of factories."""

import sys

import torch

from packing import MixedPackedDataloader

IMAGE_TOKEN = 300


class Counted(list):
    reads = 0

    def __getitem__(self, index):
        Counted.reads += 1
        return super().__getitem__(index)


def rows(count, length=None, **extra):
    return Counted({"input_ids": [i + 1] * (length or 3 + i * 7 % 18), **extra} for i in range(count))


def mixed(split, count=40, length=None, **options):
    if split == "train":
        return {"datasets": [rows(count, length)], **options}
    return [rows(3)] if split == "validation" else None


def finished(split):
    built = MixedPackedDataloader([rows(8, 20)], [1], 40)
    return MixedPackedDataloader.from_plan(built.datasets, built.plan) if split == "train" else None


def pairs(split):
    return [[{"sequences": rows(2, 3)}] * 64]


def pictured(split):
    return [rows(8, 40, pixel_values=[[0.0]])]


def pictures_and_text(split):
    """Samples as Qwen2.5-VL's processor makes them, with pictures of two sizes, and samples without any."""
    pictures = []
    for i in range(16):
        height, width = 4, 4 + 2 * (i % 2)
        ids = [*range(1, 2 + i % 3), *[IMAGE_TOKEN] * (height * width // 4), 20 + i, 40, 41]
        pixels = torch.randn(height * width, 24, generator=torch.Generator().manual_seed(i))
        media = {"pixel_values": pixels, "image_grid_thw": torch.tensor([[1, height, width]])}
        pictures.append({"input_ids": ids, "loss_mask": [False] * (len(ids) - 3) + [True] * 3, **media})
    texts = [{"input_ids": [*range(50 + i, 55 + i + i % 4)], "loss_mask": [True] * (5 + i % 4)} for i in range(16)]
    return [pictures, texts]


def nothing(split, value=None):
    return value


def check_no_megatron(worker):
    assert not any(name.startswith("megatron") for name in sys.modules)
