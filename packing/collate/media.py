"""Images, video and audio: keys that have no entry for each token, and so are joined but not laid out in rows."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from packing.collate.arrays import Namer, as_tensor

MEDIA_KEYS = frozenset(
    {
        "feature_attention_mask",
        "frames_per_video",
        "grid_thws",
        "image_grid_thw",
        "image_position_ids",
        "image_sizes",
        "input_features",
        "input_features_mask",
        "pixel_attention_mask",
        "pixel_values",
        "pixel_values_videos",
        "second_per_grid_ts",
        "video_grid_thw",
        "video_second_per_grid",
    }
)
# Processors keep inventing keys. One with such a name is media unless it has an entry for each token.
MEDIA_WORDS = re.compile("pixel|image|video|audio|patch|crop|tile|grid|aspect|spatial|feature")

_ROW_PER_IMAGE = ("grid_thws", "image_grid_thw", "image_sizes", "video_grid_thw")
_PIXELS = ("pixel_values", "pixel_attention_mask")
_SOUNDS = ("input_features", "input_features_mask", "feature_attention_mask")

# key -> index of a sample that has it -> its value
Media = dict[str, dict[int, Any]]


def join_media(media: Media, name: Namer) -> dict[str, torch.Tensor]:
    """Joins each key in sample order, which is the order of the placeholder tokens in the batch."""
    joined = {}
    for key, values in media.items():
        parts = {
            index: _with_item_axis(key, as_tensor(value, key, name(index)), media) for index, value in values.items()
        }
        axis = 1 if _is_one_row_of_tiles(key, parts, media) else 0
        if key == "pixel_values_videos" and len({part.shape[1] for part in parts.values() if part.ndim == 5}) > 1:
            # As [videos, frames, ...] they cannot be stacked, so they go as one. See `take_joined_videos`.
            joined["frames_per_video"] = torch.tensor([len(video) for part in parts.values() for video in part])
            parts, axis = {index: part.flatten(0, 1)[None] for index, part in parts.items()}, 1
        # Only a model that is told the true sizes can take zero-padded pixels or sound.
        paddable = key in _PIXELS and ("image_sizes" in media or "pixel_attention_mask" in media)
        paddable |= key in _SOUNDS and not media.keys().isdisjoint(_SOUNDS[1:])
        joined[key] = torch.cat(_same_shape(key, parts, axis, paddable, name), dim=axis)
    return joined


def _with_item_axis(key: str, value: torch.Tensor, media: Media) -> torch.Tensor:
    lone_row = key in _ROW_PER_IMAGE and value.ndim == 1
    lone_image = key == "pixel_values" and value.ndim == 3 and len(media) == 1
    return value[None] if lone_row or lone_image else value


def _is_one_row_of_tiles(key: str, parts: Mapping[int, torch.Tensor], media: Media) -> bool:
    """Idefics3 and SmolVLM give `[1, tiles, 3, H, W]`. LLaVA-NeXT looks alike, but its first axis counts images."""
    axes = {"pixel_values": 5, "pixel_attention_mask": 4}.get(key)
    return "image_sizes" not in media and all(part.ndim == axes and len(part) == 1 for part in parts.values())


def _same_shape(
    key: str, parts: Mapping[int, torch.Tensor], axis: int, paddable: bool, name: Namer
) -> list[torch.Tensor]:
    def other_axes(part: torch.Tensor) -> tuple[int, ...]:
        return (*part.shape[:axis], *part.shape[axis + 1 :])

    first_index, first = next(iter(parts.items()))
    for index, part in parts.items():
        if part.ndim != first.ndim or (not paddable and other_axes(part) != other_axes(first)):
            raise ValueError(
                f"{key!r} of {name(index)} has shape {list(part.shape)}, which cannot be joined on axis {axis} with "
                f"the {list(first.shape)} of {name(first_index)}; have the processor resize or pad to one size."
            )
    largest = [max(sizes) for sizes in zip(*(part.shape for part in parts.values()), strict=True)]
    grown = []
    for part in parts.values():
        shape = [part.shape[axis] if i == axis else size for i, size in enumerate(largest)]
        if list(part.shape) == shape:
            grown.append(part)
        else:
            grown.append(part.new_zeros(shape))
            grown[-1][tuple(map(slice, part.shape))] = part
    return grown


def take_joined_videos(base_model: Any) -> None:
    """LLaVA-OneVision ends each video with a learnt line feed, and would give videos that go as one only the last."""
    has_hook = _end_each_video in base_model._forward_pre_hooks.values()
    if base_model.config.model_type == "llava_onevision" and not has_hook:
        base_model.register_forward_pre_hook(_end_each_video, with_kwargs=True)


def _end_each_video(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (frames := kwargs.pop("frames_per_video", None)) is None:
        return
    ids = kwargs.pop("input_ids")
    is_video = ids == model.config.video_token_id
    sizes = frames * ((is_video.sum() - len(frames)) // frames.sum()) + 1
    is_end = is_video & torch.isin(is_video.flatten().cumsum(0).view_as(ids), sizes.cumsum(0)[:-1])
    embeddings = model.get_input_embeddings()(ids)
    kwargs["inputs_embeds"] = torch.where(is_end[..., None], model.image_newline.to(embeddings), embeddings)


class VisualInputs:
    """What Megatron-Bridge's `vlm_step` expects under `visual_inputs`. Every attribute is a tensor or None."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        vars(self).update(tensors)

    def normalized_for_model(self) -> dict[str, torch.Tensor]:
        """The model's keyword arguments, with one axis that counts images."""
        return {
            key: value.flatten(0, 1) if key.startswith("pixel_values") and value.ndim == 5 else value
            for key, value in vars(self).items()
            if value is not None
        }
