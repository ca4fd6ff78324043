"""A real GPTModel on the provider's batches, through Bridge's own loaders and forward step."""

import pytest
import torch
from megatron.bridge.data.batch_utils import prepare_finetuning_batch
from megatron.bridge.training import gpt_step

from tests.bridge import harness
from tests.bridge.harness import CudaAsCpu, built, provider_of, recipe_in
from tests.launch import on_ranks

STEPS, BATCH = 4, 2


def losses_alone(model, sample):
    """Each target's loss, with the sample on its own in a model that knows nothing of packing."""
    ids, mask = torch.as_tensor(sample["input_ids"])[None], torch.as_tensor(sample["loss_mask"])
    positions = torch.arange(ids.shape[1] - 1)[None]
    return model(ids[:, :-1], positions, None, labels=ids[:, 1:])[0, mask[1:]]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"align": 4, "num_workers": 1},
        {"align": 4, "pad_cu_seqlens": True, "global_batch_size": BATCH},
        {"dataloader_type": "cyclic", "pad_to_max_length": True},
        {"dataloader_type": "batch"},
        {"dataloader_type": "batch", "align": 8},
    ],
    ids=str,
)
def test_a_model_learns_and_each_token_has_the_loss_of_its_sample_alone(tmp_path, fields):
    recipe = recipe_in(tmp_path)
    (store,) = built(provider_of(recipe=recipe))[0].packs.datasets

    def work(rank):
        groups = harness.start_megatron()
        cfg = harness.training_config(provider_of(recipe=recipe, **fields), train_iters=STEPS, global_batch_size=BATCH)
        batches, state = harness.iterators_of(cfg, groups)[0], harness.state_of(cfg)
        model, plain = harness.gpt_model(groups), harness.gpt_model(groups, packed=False)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        first_losses, seen, gaps = [], [], 0
        for _ in range(STEPS):
            for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                theirs.data.copy_(ours)
            whole = cfg.dataset.dataloader_type == "batch"
            micro_batches = prepare_finetuning_batch(batches, BATCH, harness.WIDTH)[0] if whole else batches
            total = count = 0
            for _ in range(BATCH):
                batch = next(micro_batches)
                rows = (batch["tokens"][(batch["position_ids"] == 0) & ~batch["padding_mask"]] - 1).tolist()
                with CudaAsCpu():
                    losses, loss_function = gpt_step.forward_step(state, iter([batch]), model)
                    loss, targets, _ = loss_function(losses)
                    alone = torch.cat([losses_alone(plain, store[row]) for row in rows])
                torch.testing.assert_close(losses[batch["loss_mask"] > 0], alone, atol=2e-5, rtol=0)
                assert targets == len(alone)
                total, count, seen = total + loss, count + targets, seen + rows
                gaps += int((batch["padding_mask"][0, :-1] & ~batch["padding_mask"][0, 1:]).sum())
            (total / count).backward()
            optimizer.step()
            optimizer.zero_grad()
            with CudaAsCpu():
                first_losses.append(losses_alone(plain, store[seen[0]]).mean().item())
        return first_losses, seen, gaps

    ((first_losses, seen, gaps),) = on_ranks(1, work)
    assert first_losses[-1] < first_losses[0] - 0.5
    assert len(set(seen)) == len(seen) > STEPS * BATCH
    assert bool(gaps) == ("align" in fields)
