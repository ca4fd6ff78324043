"""Mixes sums, chats and captioned images from a recipe, and reads every pack through a DataLoader."""

from pathlib import Path

from torch.utils.data import DataLoader

from packing import MixedPackedDataloader, PackCollator
from packing.cli import main as packplan

RECIPE = Path(__file__).with_name("mix.yaml")


def main():
    packplan(["inspect", str(RECIPE)])

    dataset = MixedPackedDataloader.from_recipe(RECIPE)
    tokens = images = 0
    for batch in DataLoader(dataset, collate_fn=PackCollator(), num_workers=2):
        tokens += batch["input_ids"].numel()
        images += len(batch.get("pixel_values", ()))
    print(f"\nTwo workers served {len(dataset)} packs with {tokens:,} tokens and {images} images.\n", flush=True)

    with_image = next(i for i, pack in enumerate(dataset) if any("pixel_values" in sample for sample in pack))
    packplan(["show", str(RECIPE), "--pack", str(with_image)])


if __name__ == "__main__":
    main()
