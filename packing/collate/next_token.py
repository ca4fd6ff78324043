"""pack_samples: Megatron-Bridge's packed row, in which a sample takes one position less than it has tokens."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from packing.collate.arrays import Numbers, check_same_lengths, read_numbers
from packing.collate.placement import offsets, round_up
from packing.collate.positions import counting
from packing.core.checks import check_whole, shown
from packing.samples import Batch, Sample, has_own_length

_name = "sample {}".format


def pack_samples(pieces: Sequence[Sample], *, seqlen_divisible_by: int = 64, max_length: int | None = None) -> Batch:
    """Joins one pack into flat next-token tensors, equal to those of Megatron-Bridge's function of this name.

    Args:
        pieces: Samples with `tokens`, `loss_mask` and optionally `image_paths`, whose `len()` is one less than
            their tokens: `packing.samples.NextTokenSample`, or Bridge's own class.
        seqlen_divisible_by: The row is padded to a multiple of this, by one more segment with no loss.
        max_length: The longest row allowed, padding included.
    """
    multiple = check_whole("seqlen_divisible_by", seqlen_divisible_by)
    if max_length is not None and check_whole("max_length", max_length) % multiple:
        raise ValueError(
            f"max_length {max_length} is not a multiple of seqlen_divisible_by {multiple}, so a full pack would be "
            f"padded to {round_up(max_length, multiple)}; change one of them."
        )
    _check_pieces(pieces)
    tokens = read_numbers([piece["tokens"] for piece in pieces], "tokens", _name)
    masks = read_numbers([piece["loss_mask"] for piece in pieces], "loss_mask", _name, whole=False)
    counts = list(map(len, tokens))
    check_same_lengths("loss_mask", list(map(len, masks)), counts, _name)
    lengths = [count and count - 1 for count in counts]
    for index, piece in enumerate(pieces):
        if len(piece) != lengths[index] or not has_own_length(piece):
            raise ValueError(
                f"len() of sample {index} is not one less than its 'tokens', so it was not planned for pack_samples. "
                "Wrap it in packing.samples.NextTokenSample before planning, or use PackCollator."
            )
    width = round_up(sum(lengths), multiple)
    if max_length is not None and width > max_length:
        raise ValueError(
            f"the pack takes {width:,} positions, more than max_length={max_length}; "
            "plan with that max_length and oversize_policy='drop'."
        )
    if padding := width - sum(lengths):
        tokens.append(np.zeros(padding + 1, dtype=np.int64))
        masks.append(np.zeros(padding + 1, dtype=np.float32))
        lengths.append(padding)
    return {
        "tokens": _joined([each[:-1] for each in tokens], np.int64),
        "labels": _joined([each[1:] for each in tokens], np.int64),
        "loss_masks": _joined([each[1:] for each in masks], np.float32),
        "cu_seqlens": torch.from_numpy(offsets(lengths)),
        "max_seq_len": torch.from_numpy(np.array(max(lengths), dtype=np.int64)),
        "position_id": torch.from_numpy(counting(lengths)),
        "image_paths": [image for piece in pieces for image in piece.get("image_paths", ())],
    }


def _joined(arrays: list[Numbers], dtype: type) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(arrays, dtype=dtype, casting="unsafe"))


def _check_pieces(pieces: object) -> None:
    if not isinstance(pieces, list | tuple) or not pieces:
        raise ValueError(f"the pack is {shown(pieces)}; give a list of at least one sample.")
    for index, piece in enumerate(pieces):
        if not isinstance(piece, Mapping):
            raise ValueError(
                f"sample {index} is a {type(piece).__name__}, not a mapping. pack_samples takes one pack: "
                "it is the dataset's transform, not a collate_fn."
            )
        for key in ("tokens", "loss_mask"):
            if key not in piece:
                advice = "samples with 'input_ids' are for PackCollator" if "input_ids" in piece else "add it"
                raise ValueError(f"sample {index} has no {key!r} (its keys are {shown(list(piece))}); {advice}.")
