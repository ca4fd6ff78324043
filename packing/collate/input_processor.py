"""InputProcessor: the step between a data loader and a model, with the interface of Twinkle's."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from packing.collate.arrays import holds_numbers, to_device
from packing.collate.collator import FRAMEWORKS
from packing.collate.groups import sequences_of
from packing.collate.joined import check_batch
from packing.collate.micro_batches import (
    SLOTS,
    Feature,
    context_parallel_share,
    pad,
    padded_batch,
    padding_free_batch,
    prepare,
)
from packing.collate.placement import alignment
from packing.collate.plain_trainer import check_rows_stay_whole, check_trainer_loss
from packing.collate.targets import check_key_names
from packing.core.checks import check_choice, check_whole, nearest, shown
from packing.samples import is_group, is_pack

_OPTIONS = ("padding_side", "labels_shifted", "sequence_parallel", "device", "target_keys")
_MESH_ATTRIBUTES = ("cp_world_size", "cp_rank", "tp_world_size", "sequence_parallel")
_CP_NAMES = ("cp", "context", "context_parallel")
_TP_NAMES = ("tp", "tensor", "tensor_parallel")


@dataclass(frozen=True)
class Mesh:
    """The four facts that batches depend on. Unlike a live mesh, it pickles."""

    cp_world_size: int = 1
    cp_rank: int = 0
    tp_world_size: int = 1
    sequence_parallel: bool = False


def read_mesh(mesh: Any, sequence_parallel: bool | None = None) -> Mesh:
    """Takes None, a torch `DeviceMesh`, or any object with `Mesh`'s attributes, where size 0 means absent."""
    if mesh is None:
        return Mesh()
    if all(hasattr(mesh, attribute) for attribute in _MESH_ATTRIBUTES):
        cp, rank, tp, own_flag = (getattr(mesh, attribute) for attribute in _MESH_ATTRIBUTES)
    elif getattr(mesh, "mesh_dim_names", None):
        (cp, rank), (tp, _), own_flag = _dimension(mesh, _CP_NAMES), _dimension(mesh, _TP_NAMES), False
    else:
        raise ValueError(
            f"device_mesh is {shown(mesh)}; give a torch DeviceMesh with mesh_dim_names such as ('dp', 'cp', 'tp'), "
            f"or an object with the attributes {', '.join(_MESH_ATTRIBUTES)}."
        )
    cp = check_whole("device_mesh.cp_world_size", cp or 1)
    return Mesh(
        cp,
        check_whole("device_mesh.cp_rank", rank, low=0, high=cp - 1) if cp > 1 else 0,
        check_whole("device_mesh.tp_world_size", tp or 1),
        bool(own_flag if sequence_parallel is None else sequence_parallel),
    )


def _dimension(mesh: Any, names: tuple[str, ...]) -> tuple[int, int]:
    for axis, name in enumerate(mesh.mesh_dim_names):
        if name.lower() in names:
            return mesh.size(axis), mesh.get_local_rank(axis)
    return 1, 0


class InputProcessor:
    """Pads or joins samples into micro-batches. Labels in its output are shifted exactly once.

    An input is a sample or a pack (a list of samples). Calling the processor runs the steps in `process_pipeline`;
    each gets the previous one's result and all keyword arguments of the call.

    Args:
        device_mesh: A torch `DeviceMesh` with dimensions named "cp" and "tp", or any object with `cp_world_size`,
            `cp_rank`, `tp_world_size` and `sequence_parallel`. Only Megatron uses it.
        padding_free: Joins the samples into one row. Packed input turns this on by itself.
        framework: "transformers" or "megatron".
        padding_side: "right" or "left".
        labels_shifted: Whether `labels[i]` is already the target of `input_ids[i]`.
        sequence_parallel: For a torch `DeviceMesh`, which does not say.
        device: Where the finished batches go. By default nothing is moved.
        target_keys: The per-token keys that shift when the labels do, as for `PackCollator`.
    """

    def __init__(
        self,
        device_mesh: Any = None,
        padding_free: bool = False,
        framework: str = "transformers",
        *,
        padding_side: str = "right",
        labels_shifted: bool = True,
        sequence_parallel: bool | None = None,
        device: torch.device | str | int | None = None,
        target_keys: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        for key in kwargs:
            warnings.warn(f"InputProcessor ignores the argument {key!r}.{nearest(key, _OPTIONS)}", stacklevel=2)
        read_mesh(device_mesh)
        self.device_mesh = device_mesh
        self.padding_free = padding_free
        self.framework = check_choice("framework", framework, FRAMEWORKS)
        self.padding_side = check_choice("padding_side", padding_side, ("right", "left"))
        self.labels_shifted = labels_shifted
        self.sequence_parallel = sequence_parallel
        self.device = device
        self.target_keys = None if target_keys is None else check_key_names("target_keys", target_keys)
        self.process_pipeline: list[Callable[..., Any]] = [
            self.prepare_inputs,
            self.pad_cp,
            self.collate_fn,
            self.split_cp,
            self.prepare_outputs,
        ]

    def __call__(self, inputs: Any, **kwargs: Any) -> Any:
        """One dict for transformers; a list of them for Megatron, or when `micro_batch_size` is given."""
        for step in self.process_pipeline:
            inputs = step(inputs, **kwargs)
        return inputs

    def __getstate__(self) -> dict[str, Any]:
        # A live mesh holds process groups, which cannot go to a worker.
        return vars(self) | {"device_mesh": None if self.device_mesh is None else read_mesh(self.device_mesh)}

    def prepare_inputs(self, inputs: Any, **kwargs: Any) -> list[Any]:
        """New dicts of `[1, n]` tensors with shifted labels. A pack stays a list."""
        inputs = check_batch(inputs)
        # Our own samples have loss on every token unless they say otherwise; Twinkle's may be for inference.
        needs_labels = not self.labels_shifted or any(map(is_pack, inputs))
        return _for_each_sequence(
            inputs,
            partial(
                prepare, labels_shifted=self.labels_shifted, needs_labels=needs_labels, target_keys=self.target_keys
            ),
        )

    def pad_cp(self, inputs: Any, **kwargs: Any) -> list[Any]:
        """Pads each sample as far as Megatron's context and sequence parallelism need."""
        mesh = self._mesh()
        multiple = alignment(mesh.cp_world_size, mesh.tp_world_size, mesh.sequence_parallel)
        return _for_each_sequence(
            self._prepared(inputs),
            lambda feature, owner: pad(feature, owner, multiple, each_sequence=mesh.cp_world_size > 1),
        )

    def collate_fn(
        self, inputs: Any, micro_batch_size: int | None = None, variable_seq_lengths: bool = False, **kwargs: Any
    ) -> list[Feature]:
        """Micro-batches of `micro_batch_size` inputs. Padded ones share one width, unless `variable_seq_lengths`."""
        inputs = self._prepared(inputs)
        size = len(inputs) if micro_batch_size is None else check_whole("micro_batch_size", micro_batch_size)
        samples = [dict(_samples_of(item, index)) for index, item in enumerate(inputs)]
        named = [dict(pair for name, each in item.items() for pair in _sequences_of(each, name)) for item in samples]
        features = {name: feature for item in named for name, feature in item.items()}
        _check_all_or_none_have_labels(features)
        padding_free = (
            self.padding_free or any(map(is_pack, inputs)) or any(len(each[SLOTS]) > 1 for each in features.values())
        )
        megatron = self.framework == "megatron"
        if (padding_free or variable_seq_lengths) and size > len(inputs) and (megatron or len(inputs) > 1):
            raise ValueError(f"micro_batch_size is {size}, but there are only {len(inputs)} inputs; lower it.")
        if padding_free and not megatron:
            check_rows_stay_whole()
        width = None if variable_seq_lengths else max(sum(each[SLOTS]) for each in features.values())
        batches = []
        for start in range(0, len(inputs), size):
            names = [name for item in named[start : start + size] for name in item]
            chosen = [features[name] for name in names]
            batch = (
                padding_free_batch(chosen, names, megatron=megatron)
                if padding_free
                else padded_batch(chosen, names, megatron=megatron, width=width, left=self.padding_side == "left")
            )
            batches.append(
                batch | _about_groups([each for item in samples[start : start + size] for each in item.values()])
            )
        return batches

    def split_cp(self, inputs: Any, **kwargs: Any) -> list[Feature]:
        """This context-parallel rank's share of each micro-batch."""
        mesh, batches = self._mesh(), check_batch(inputs)
        if mesh.cp_world_size == 1:
            return batches
        return [context_parallel_share(batch, mesh.cp_world_size, mesh.cp_rank) for batch in batches]

    def prepare_outputs(self, inputs: Any, micro_batch_size: int | None = None, **kwargs: Any) -> Any:
        """Moves the micro-batches to `device`, and gives them the form that the framework takes."""
        batches = [{key: self._moved(key, value) for key, value in batch.items()} for batch in check_batch(inputs)]
        if self.framework != "megatron":
            for batch in batches:
                check_trainer_loss(batch)
            return batches[0] if micro_batch_size is None and len(batches) == 1 else batches
        for batch in batches:
            if "position_ids" in batch and batch["position_ids"].ndim == 3:
                batch["position_ids"] = batch["position_ids"][-3:]
        return batches

    def _prepared(self, inputs: Any) -> list[Any]:
        # Not through self, so that a subclass's own step runs once, in the pipeline.
        return InputProcessor.prepare_inputs(self, inputs)

    def _mesh(self) -> Mesh:
        return read_mesh(self.device_mesh if self.framework == "megatron" else None, self.sequence_parallel)

    def _moved(self, key: str, value: Any) -> Any:
        if key == "packed_seq_params":
            value = copy.copy(value)
            value.cu_seqlens_q = value.cu_seqlens_kv = to_device(value.cu_seqlens_q, self.device)
        return to_device(value, self.device) if isinstance(value, torch.Tensor) else value


def _samples_of(item: Any, index: int) -> Iterator[tuple[str, Any]]:
    if is_pack(item):
        yield from ((f"sample {place} of pack {index}", sample) for place, sample in enumerate(item))
    else:
        yield f"sample {index}", item


def _sequences_of(sample: Any, owner: str) -> list[tuple[str, Any]]:
    if not is_group(sample):
        return [(owner, sample)]
    return [(f"sequence {place} of {owner}", each) for place, each in enumerate(sequences_of(sample, owner))]


def _about_groups(samples: list[Feature]) -> Feature:
    """The sample of each sequence, and a list for each key that the groups hold beside their sequences."""
    if not (groups := list(filter(is_group, samples))):
        return {}
    counts = [sum(len(sequence[SLOTS]) for sequence in sequences_of(sample)) for sample in samples]
    keys = dict.fromkeys(key for group in groups for key in group if key not in ("sequences", "length"))
    index = torch.arange(len(samples)).repeat_interleave(torch.tensor(counts))
    return {key: [sample.get(key) for sample in samples] for key in keys} | {"sample_index": index}


def _for_each_sequence(inputs: list[Any], function: Callable[[Any, str], Feature]) -> list[Any]:
    def changed(sample: Any, owner: str) -> Feature:
        sequences = [function(sequence, name) for name, sequence in _sequences_of(sample, owner)]
        if not is_group(sample):
            return sequences[0]
        # The sequences now hold the group's arrays.
        notes = {key: value for key, value in sample.items() if not (value is None or holds_numbers(value))}
        return notes | {"sequences": sequences}

    results = [[changed(sample, name) for name, sample in _samples_of(item, i)] for i, item in enumerate(inputs)]
    return [result if is_pack(item) else result[0] for item, result in zip(inputs, results, strict=True)]


def _check_all_or_none_have_labels(features: dict[str, Feature]) -> None:
    without = [name for name, feature in features.items() if feature.get("labels") is None]
    if 0 < len(without) < len(features):
        raise ValueError(
            f"{without[0]} has no 'labels', though other samples do; give it labels, all -100 if it has no loss."
        )
