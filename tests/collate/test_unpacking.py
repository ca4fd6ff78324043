from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from packing import InputProcessor, PackCollator, sequence_logprobs, unpack
from packing.collate import unpacking

SEQUENCES = [
    {"input_ids": [1, 2, 3, 4, 5], "loss_mask": [0, 0, 1, 1, 1]},
    {"input_ids": [6, 0, 0], "loss_mask": [1, 1, 1]},
    {"input_ids": [7], "loss_mask": [1]},
    {"input_ids": [8, 9], "loss_mask": [0, 1]},
]
PACKS = [[{"sequences": SEQUENCES[:2]}, SEQUENCES[2]], [SEQUENCES[3]]]
SEQUENCE_PARALLEL = SimpleNamespace(cp_world_size=1, cp_rank=0, tp_world_size=4, sequence_parallel=True)
PADDINGS = [{}, {"align": 4}, {"width": 12}, {"pad_to_multiple_of": 16}, {"align": 2, "width": 16, "max_samples": 5}]
BATCHES = [
    *(PackCollator(framework, **each)(PACKS) for framework in ("transformers", "megatron") for each in PADDINGS),
    InputProcessor()(PACKS),
    InputProcessor(padding_side="left")(SEQUENCES),
    *InputProcessor(SEQUENCE_PARALLEL, framework="megatron")(PACKS),
    *InputProcessor(SEQUENCE_PARALLEL, framework="megatron")(SEQUENCES),
]


def tokens_of(batch):
    return batch["tokens" if "tokens" in batch else "input_ids"]


@pytest.mark.parametrize("batch", BATCHES)
def test_unpack_gives_back_each_sequence(batch):
    assert [each.tolist() for each in unpack(tokens_of(batch), batch)] == [each["input_ids"] for each in SEQUENCES]


@pytest.mark.parametrize("batch", BATCHES)
def test_log_probabilities_and_their_gradients_are_those_of_the_sequences_alone(batch, monkeypatch):
    monkeypatch.setattr(unpacking, "_LOGITS_AT_ONCE", 20)
    bigrams = torch.randn(10, 10, generator=torch.Generator().manual_seed(0), requires_grad=True)
    expected = []
    for sequence in SEQUENCES:
        ids, mask = torch.tensor(sequence["input_ids"]), torch.tensor(sequence["loss_mask"])
        expected.append((bigrams.log_softmax(1)[ids[:-1], ids[1:]] * mask[1:]).sum())
    found, expected = sequence_logprobs(bigrams[tokens_of(batch)], batch), torch.stack(expected)
    torch.testing.assert_close(found, expected)
    weights = torch.tensor([1.0, -2.0, 3.0, 0.5])
    torch.testing.assert_close(*(torch.autograd.grad(each @ weights, bigrams) for each in (found, expected)))
    per_token = sequence_logprobs(bigrams[tokens_of(batch)], batch, per_token=True)
    assert torch.equal(per_token != 0, batch["labels"] != -100)


class LargestFloat32(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and result.dtype == torch.float32:
            self.size = max(self.size, result.numel())
        return result


def test_half_precision_logits_are_never_all_in_float32(monkeypatch):
    monkeypatch.setattr(unpacking, "_LOGITS_AT_ONCE", 1000)
    batch = PackCollator()([[{"input_ids": list(range(100))}]])
    logits = torch.randn(1, 100, 100).bfloat16().requires_grad_()
    with LargestFloat32() as largest:
        found = sequence_logprobs(logits, batch)
        found.sum().backward()
    assert 0 < largest.size <= 1000
    torch.testing.assert_close(found[0], logits[0].float().log_softmax(1).diagonal(1).sum())


def test_values_of_another_shape_are_refused():
    batch = BATCHES[0]
    with pytest.raises(ValueError, match="1 rows of 11 positions"):
        unpack(torch.ones(1, 6), batch)
    with pytest.raises(ValueError, match="for every position"):
        sequence_logprobs(torch.ones(1, 1, 10), batch)
    with pytest.raises(ValueError, match="the whole vocabulary"):
        sequence_logprobs(torch.ones(1, 11, 5), batch)
    with pytest.raises(ValueError, match="give the whole batch"):
        unpack(batch["labels"], {"input_ids": batch["input_ids"]})


def test_an_ordinary_padded_batch_has_labels_that_are_not_shifted():
    ours = InputProcessor()(SEQUENCES)
    logits = torch.randn(4, 5, 10, generator=torch.Generator().manual_seed(0))
    ordinary = {key: ours[key] for key in ("input_ids", "attention_mask", "labels")}
    with pytest.raises(ValueError, match="shifted already; keep its 'shift_labels'"):
        sequence_logprobs(logits, ordinary)
    ordinary["labels"] = ours["labels"].roll(1, dims=1)
    torch.testing.assert_close(sequence_logprobs(logits, ordinary), sequence_logprobs(logits, ours))
