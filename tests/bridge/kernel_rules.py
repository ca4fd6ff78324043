"""What Transformer Engine 2.21 and Megatron ask of a packed batch, read from their source, as they do not run here."""

import math

import torch


def check_batch(batch):
    """What holds under any parallel sizes."""
    rows, width = batch["tokens"].shape
    for key, dtype in {"tokens": torch.int64, "labels": torch.int64, "loss_mask": torch.float32}.items():
        assert (batch[key].dtype, batch[key].shape) == (dtype, (rows, width))
    assert (batch["position_ids"].dtype, batch["position_ids"].shape[-2:]) == (torch.int64, (rows, width))
    assert not batch["loss_mask"][batch["padding_mask"] | (batch["labels"] < 0)].any()

    logical = batch["cu_seqlens_q"]
    physical = batch.get("cu_seqlens_q_padded", logical)
    for key in [key for key in batch if "seqlen" in key]:
        assert batch[key].dtype == torch.int32 and torch.equal(batch[key], batch[key.replace("_kv", "_q")])
    assert logical.shape == physical.shape and len(logical) == rows
    assert not logical[:, 0].any() and not physical[:, 0].any() and (physical[:, -1] == width).all()
    assert ((logical.diff() >= 0) & (logical.diff() <= physical.diff())).all()
    assert (batch["max_seqlen_q"] >= physical.diff().amax(dim=1)).all()
    # Told that there are no gaps, flash attention reads the logical offsets as places in the row.
    assert batch["pad_between_seqs"] is True or torch.equal(logical, physical)
    for row, ends in zip(batch["loss_mask"], physical[:, 1:].long(), strict=True):
        assert not row[ends - 1].any()


def check_run(batch, provider, run):
    """What depends on the run that the batch is for."""
    width, cp, tp = batch["tokens"].shape[1], run.context_parallel, run.tensor_parallel
    asked_for_gaps = max(provider.align or 1, provider.eval_align or 1) > 1
    assert width <= provider.seq_length
    if cp > 1:
        assert not (batch["cu_seqlens_q_padded"] % (2 * cp)).any()
    elif not asked_for_gaps:
        # vlm_step drops pad_between_seqs, and the kernel then takes any padded offsets for gaps. With gaps it turns
        # off FlashAttention 2 and unfused attention.
        assert not batch["pad_between_seqs"] and "cu_seqlens_q_padded" not in batch
    for multiple in (cp * tp, math.lcm(cp * tp, 32 * cp)):  # Sequence parallelism, and MXFP8 on each rank's share.
        assert width % multiple == 0 or provider.seq_length % multiple
    if provider.step == "vlm" and not provider.pad_cu_seqlens:
        assert batch["cu_seqlens_q"].diff().all()  # Bridge's Qwen models refuse a sequence with no token.
