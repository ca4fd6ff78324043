import torch
from torch.utils.data import DataLoader

from tests.bridge import harness, own_data
from tests.bridge.harness import built, provider_of, recipe_in
from tests.launch import on_ranks


def test_a_spawned_worker_serves_the_same_batch_without_importing_megatron(tmp_path):
    train = built(provider_of(recipe=recipe_in(tmp_path), global_batch_size=2))[0]
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "worker_init_fn": own_data.check_no_megatron}
    batches = list(DataLoader(train, collate_fn=train.collate_fn, **options))
    assert [batch["tokens"].tolist() for batch in batches] == [train.collate_fn([p])["tokens"].tolist() for p in train]


def test_bridges_own_loader_can_spawn_its_workers(tmp_path):
    recipe = recipe_in(tmp_path)
    train = built(provider_of(recipe=recipe))[0]

    def work(rank):
        provider = provider_of(recipe=recipe, num_workers=1, multiprocessing_context="spawn", persistent_workers=False)
        return next(harness.iterators_of(harness.training_config(provider), harness.start_megatron())[0])[
            "tokens"
        ].clone()

    assert torch.equal(on_ranks(1, work)[0], train.collate_fn([train[0]])["tokens"])
