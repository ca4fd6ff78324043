import json
import os
from functools import partial

import megatron.bridge
import pytest
import torch
import yaml
from megatron.bridge.data.packing.config import PackedSequenceSpecs
from megatron.bridge.training.config import ConfigContainer, TokenizerConfig
from megatron.bridge.training.tokenizers.tokenizer import build_tokenizer
from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides
from megatron.bridge.utils.instantiate_utils import instantiate
from megatron.core.msc_utils import MultiStorageClientFeature

from packing.bridge import MixedPackedDataProvider
from packing.recipe import Recipe, build_folder
from tests.bridge import harness, own_data
from tests.bridge.harness import WIDTH, built, parallel, provider_of, recipe_in, rows_of
from tests.launch import on_ranks

MIXED = "tests.bridge.own_data:mixed"


def packs_of(dataset):
    return [rows_of(pack) for pack in dataset]


def test_the_release_under_test_is_the_one_that_the_docs_name(request):
    release = os.environ.get("BRIDGE_RELEASE", "0.8.0")
    assert megatron.bridge.__version__.startswith(release)
    assert f" {release} " in (request.config.rootpath / "docs/guides/megatron-bridge.md").read_text()


def test_a_recipe_and_its_built_plan_give_the_same_three_splits_with_no_row_in_two(tmp_path):
    (tmp_path / "mix.yaml").write_text(yaml.safe_dump(recipe_in(tmp_path, validation=0.2, test=0.1)))
    build_folder(Recipe.load(tmp_path / "mix.yaml"), tmp_path / "plan")
    splits = [packs_of(split) for split in built(MixedPackedDataProvider(recipe=tmp_path / "mix.yaml"))]
    (tmp_path / "rows.jsonl").unlink()
    assert [packs_of(split) for split in built(MixedPackedDataProvider(plan=tmp_path / "plan"))] == splits
    assert sorted(row for split in splits for pack in split for row in pack) == list(range(60))
    assert [sum(map(len, split)) for split in splits] == pytest.approx([42, 12, 6], abs=5)


def test_a_factory_gives_the_splits_that_it_has_and_takes_arguments():
    provider = provider_of(factory=own_data.mixed, factory_args={"count": 10, "epochs": [2]}, seq_length=WIDTH)
    train, valid, test = built(provider)
    assert provider.factory == MIXED
    assert sorted(row for pack in packs_of(train) for row in pack) == sorted([*range(10)] * 2)
    assert (sorted(packs_of(valid)[0]), test) == ([0, 1, 2], None)
    assert len(built(provider_of(factory=own_data.finished, seq_length=WIDTH))[0]) == 4


def test_seq_length_replaces_the_recipes_max_length(tmp_path):
    train = built(provider_of(recipe=recipe_in(tmp_path), seq_length=24, pad_to_max_length=True))[0]
    assert train.packs.plan.settings.max_length == 24
    assert train.collate_fn([train[0]])["tokens"].shape == (1, 24)


@pytest.mark.parametrize("source", ["recipe", "factory"])
def test_it_survives_overrides_validation_and_a_checkpoints_yaml(tmp_path, source):
    fields = {"recipe": recipe_in(tmp_path)} if source == "recipe" else {"factory": own_data.mixed}
    overrides = ["dataset.seq_length=32", "dataset.align=4", "dataset.pad_cu_seqlens=true", "train.train_iters=3"]
    cfg = process_config_with_overrides(harness.training_config(provider_of(**fields)), cli_overrides=overrides)
    cfg.validate()
    cfg.validate()
    specs = cfg.dataset.offline_packing_specs
    assert (specs.packed_sequence_size, specs.pad_cu_seqlens, cfg.dataset.persistent_workers) == (32, True, False)
    before = packs_of(built(cfg.dataset)[0])

    cfg.to_yaml(str(tmp_path / "run_config.yaml"))
    restored = instantiate(yaml.safe_load((tmp_path / "run_config.yaml").read_text())["dataset"])
    assert restored == cfg.dataset and restored.plan_identity["fingerprint"]
    assert ConfigContainer.from_yaml(str(tmp_path / "run_config.yaml")).dataset == restored
    assert packs_of(built(restored)[0]) == before


@pytest.mark.parametrize(
    "fields", [{"pad_cu_seqlens": True}, {"offline_packing_specs": PackedSequenceSpecs(pad_cu_seqlens=True)}]
)
def test_pad_cu_seqlens_gives_every_batch_of_every_split_the_same_shapes(tmp_path, fields):
    train, valid, _ = built(provider_of(recipe=recipe_in(tmp_path, validation=0.2), align=4, **fields))
    batches = [split.collate_fn([pack]) for split in (train, valid) for pack in split]
    shapes = {
        (b["tokens"].shape, b["cu_seqlens_q"].shape, int(b["max_seqlen_q"]), b["pad_between_seqs"]) for b in batches
    }
    assert len(shapes) == 1 < len({len(pack) for pack in train})


def test_a_plan_shorter_than_the_run_fails_with_both_numbers_and_the_remedies(tmp_path):
    provider = provider_of(recipe=recipe_in(tmp_path), global_batch_size=4)
    packs = len(built(provider)[0])
    assert len(built(provider, train=packs)[0]) == packs
    with pytest.raises(
        ValueError, match=f"needs 1,000 packs.* has {packs}.*train_iters to {-(-packs // 4)}.*further_passes"
    ):
        built(provider, train=1000)


@pytest.mark.parametrize("source", ["recipe", "plan", "factory"])
def test_further_passes_are_fresh_and_a_longer_run_keeps_the_earlier_packs(tmp_path, source):
    recipe = recipe_in(tmp_path, strategy="best_fit")
    recipe["sources"][0]["epochs"] = 0.75
    if source == "plan":
        build_folder(Recipe.load(recipe), tmp_path / "plan")
    value = {"recipe": recipe, "plan": tmp_path / "plan", "factory": MIXED}[source]
    provider = provider_of(**{source: value}, seq_length=WIDTH, further_passes=True)
    first, longer, longest = (packs_of(built(provider, train=size)[0]) for size in (4, 30, 100))
    assert len(first) < 30 <= len(longer) < 100 <= len(longest)
    assert longer[: len(first)] == first and longest[: len(longer)] == longer
    assert len({tuple(pack) for pack in longer}) > 0.9 * len(longer)
    assert len({row for pack in longest for row in pack}) == (40 if source == "factory" else 60)


def test_further_passes_do_not_measure_again():
    own_data.Counted.reads = 0
    built(provider_of(factory=MIXED, factory_args={"count": 100}, seq_length=WIDTH, further_passes=True), train=200)
    assert 100 < own_data.Counted.reads < 130


@pytest.mark.parametrize("loader", ["single", "cyclic", "batch"])
def test_a_few_validation_packs_last_for_every_evaluation(tmp_path, loader):
    recipe = recipe_in(tmp_path, validation=0.1, test=0.1)
    assert len(built(provider_of(recipe=recipe))[1]) < 4

    def work(rank):
        cfg = harness.training_config(provider_of(recipe=recipe, dataloader_type=loader), train_iters=6)
        _, valid, test = harness.iterators_of(cfg, harness.start_megatron())
        per_evaluation = 1 if loader == "batch" else 2
        return [
            sum(len(next(split)["tokens"]) for _ in range(n * per_evaluation)) for split, n in ((valid, 4), (test, 1))
        ]

    assert on_ranks(1, work) == [[8, 2]]


def test_fixed_pack_idx_serves_one_pack_for_a_run_of_any_length(tmp_path):
    recipe = recipe_in(tmp_path)
    train = built(provider_of(recipe=recipe, fixed_pack_idx=3), train=500)[0]
    assert len(train) >= 500
    assert {tuple(pack) for pack in packs_of(train)} == {tuple(rows_of(built(provider_of(recipe=recipe))[0][3]))}


@pytest.mark.parametrize(
    ("fields", "keys", "needed", "told"),
    [
        ({"dataloader_type": "cyclic", "global_batch_size": 2}, {}, 4, "undoes the balancing"),
        ({"dataloader_type": "cyclic"}, {}, 1000, "will serve the same packs"),
    ],
)
def test_a_shuffling_loader_warns_of_what_it_undoes(tmp_path, fields, keys, needed, told):
    with pytest.warns(UserWarning, match=told):
        built(provider_of(recipe=recipe_in(tmp_path, **keys), **fields), train=needed)


@pytest.mark.parametrize("loader", ["cyclic", "batch"])
def test_stages_are_not_shuffled_together(tmp_path, loader):
    with pytest.raises(ValueError, match='undoes the order of the stages; use "single"'):
        built(provider_of(recipe=recipe_in(tmp_path, stages=[{"epochs": {"rows": 1}}] * 2), dataloader_type=loader))
    assert built(provider_of(recipe=recipe_in(tmp_path), dataloader_type=loader, further_passes=True), 100)[0]


@pytest.mark.parametrize("loader", ["single", "cyclic", "batch"])
def test_a_plan_without_one_whole_step_fails_under_every_loader(tmp_path, loader):
    with pytest.raises(ValueError, match=r"needs 200 packs.*lower global_batch_size from 100"):
        built(provider_of(recipe=recipe_in(tmp_path), dataloader_type=loader, global_batch_size=100), train=200)


def test_trees_that_do_not_fit_flat_are_refused_at_set_up(tmp_path):
    rows = ({"input_ids": [*range(1, 21), 30 + n], "loss_mask": [0] * 20 + [1]} for n in range(12))
    (tmp_path / "rollouts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {"max_length": 48, "share_prefixes": True, "sources": [str(tmp_path / "rollouts.jsonl")]}
    build_folder(Recipe.load(recipe), tmp_path / "plan")
    with pytest.raises(ValueError, match=r"takes 252 positions.*plan without share_prefixes"):
        built(provider_of(plan=tmp_path / "plan", seq_length=48, further_passes=True))


def test_a_stored_plan_is_served_only_where_its_packs_fit(tmp_path):
    build_folder(Recipe.load(recipe_in(tmp_path)), tmp_path / "plan")
    with pytest.raises(ValueError, match=r"takes 48 positions, more than seq_length=32.*build the plan again"):
        built(provider_of(plan=tmp_path / "plan", seq_length=32))
    with pytest.raises(ValueError, match=r"padded to a multiple of 4, more than seq_length=48.*and align 4"):
        built(provider_of(plan=tmp_path / "plan", align=4))
    assert built(provider_of(plan=tmp_path / "plan", align=4, seq_length=80))[0].collate_fn.align == 4


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"factory": None}, "give one of recipe, plan and factory; the provider has none"),
        ({"plan": "folder"}, "has plan and factory"),
        ({"seq_length": None}, "seq_length is missing"),
        ({"seq_length": 0}, "seq_length is 0"),
        ({"step": "vln"}, "Did you mean 'vlm'"),
        ({"further_passes": "no"}, "give True or False"),
        ({"dataloader_type": "external"}, "use one of"),
        ({"dataloader_type": "batch", "step": "vlm"}, "have no such rows"),
        ({"dataloader_type": "batch", "step": "step37"}, "have no such rows"),
        ({"step": "step37", "pad_cu_seqlens": True}, "cannot honour pad_cu_seqlens"),
        ({"step": "step37", "seq_length": 64}, "are for PackCollator"),
        ({"enable_offline_packing": False}, "would lose the samples' boundaries"),
        ({"align": 5, "pad_to_max_length": True}, "seq_length of 45 or 50"),
        ({"factory_args": {"length": 50}}, r"takes 50 positions.*sample \d+ of source 0.*drop"),
        ({"factory_args": {"epoch": [1]}}, "Did you mean 'epochs'"),
        ({"factory_args": {"count": torch.ones(1)}}, "factory_args must survive"),
        ({"factory": lambda split: None}, "cannot be imported by name"),
        ({"factory": partial(own_data.mixed, count=9)}, "cannot be imported by name"),
        ({"factory": "tests.bridge.own_data:missing"}, "cannot be imported"),
        ({"factory": own_data.nothing}, 'returned None for split="train"'),
        ({"factory": own_data.nothing, "factory_args": {"value": 3}}, "return a list of datasets"),
        ({"factory": own_data.finished, "further_passes": True}, "cannot be planned further"),
        ({"factory": own_data.pairs}, "rejected answers too"),
        ({"factory": own_data.pictured}, 'use step="vlm"'),
    ],
)
def test_mistakes_fail_at_set_up_by_name(fields, told):
    with pytest.raises(ValueError, match=told):
        built(provider_of(**{"factory": MIXED, "seq_length": WIDTH} | fields), train=5)


def test_ids_past_the_runs_vocabulary_are_refused(tmp_path):
    small = build_tokenizer(TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=20))
    with pytest.raises(ValueError, match="another vocabulary than the run"):
        built(provider_of(recipe=recipe_in(tmp_path)), tokenizer=small)
    with pytest.raises(ValueError, match="a pack has token id"):
        built(provider_of(factory=MIXED, seq_length=500), train=1, tokenizer=small)
    assert built(provider_of(recipe=recipe_in(tmp_path), vocab_size=harness.VOCAB), tokenizer=small)[0]


def test_an_unknown_id_is_refused_in_any_pack():
    arguments = {"count": 40, "dataset_sampling": "sequential"}
    train = built(provider_of(factory=MIXED, factory_args=arguments, seq_length=WIDTH, vocab_size=40))[0]
    with pytest.raises(ValueError, match="token id 40, and the run's vocabulary has only 40"):
        train.collate_fn([train[-1]])


@pytest.mark.parametrize(("tp", "width", "multiple"), [(1, 64, 32), (2, 48, 16), (3, 192, 96), (2, 40, 8), (3, 64, 3)])
@pytest.mark.parametrize("step", ["gpt", "vlm"])
def test_without_context_parallelism_only_the_tail_is_padded(tmp_path, step, tp, width, multiple):
    provider = provider_of(recipe=recipe_in(tmp_path), seq_length=width, step=step)
    train = built(provider, pg_collection=parallel(tp=tp))[0]
    assert train.packs.plan.settings.align == tp  # Checkpoints depend on it.
    for pack in train:
        batch, tokens = train.collate_fn([pack]), sum(len(sample["input_ids"]) for sample in pack)
        assert batch["padding_mask"][0].tolist() == [False] * tokens + [True] * (-tokens % multiple)
        assert "cu_seqlens_q_padded" not in batch


def checkpoint_of(folder, provider, **counts):
    cfg = harness.training_config(provider)
    built(provider)
    return harness.save_checkpoint(cfg, folder, 3, **counts)


def test_resuming_on_changed_data_or_settings_is_refused_by_name_unless_allowed(tmp_path, caplog):
    recipe, saved = recipe_in(tmp_path), tmp_path / "checkpoints"
    iteration = checkpoint_of(saved, provider_of(recipe=recipe))
    built(
        provider_of(recipe=recipe_in(tmp_path / "moved"), resume_from=saved, global_batch_size=2, further_passes=True),
        99,
    )
    for fields, told in [
        ({"seq_length": 40}, "max_length is 40, not 48"),
        ({"align": 4, "resume_from": iteration}, "align is 4, not 1"),
        ({"recipe": recipe | {"seed": 5}}, "seed is 5, not 1234"),
        ({"dataloader_type": "cyclic"}, "dataloader_type is 'cyclic', not 'single'"),
        ({"global_batch_size": 4}, "consumed 6 packs, which is inside a balanced step of 4"),
    ]:
        with pytest.raises(ValueError, match=told):
            built(provider_of(**{"recipe": recipe, "resume_from": saved} | fields))

    rows = tmp_path / "rows.jsonl"
    rows.write_text(rows.read_text().replace("102", "202"))  # No length changes.
    with pytest.raises(ValueError, match="source 'rows' differs in its data"):
        built(provider_of(recipe=recipe, resume_from=saved))
    built(provider_of(recipe=recipe, resume_from=saved, allow_changed_data=True))
    assert "although the data or its settings have changed" in caplog.text


def test_a_continued_plan_resumes_with_further_passes_and_no_row_is_repeated_or_lost(tmp_path):
    recipe, saved = recipe_in(tmp_path), tmp_path / "checkpoints"
    build_folder(Recipe.load(recipe), tmp_path / "first")
    checkpoint_of(saved, provider_of(recipe=recipe, global_batch_size=2))
    before = packs_of(built(provider_of(recipe=recipe, global_batch_size=2))[0])[:6]

    def resumed(packs, needed=8):
        grown = recipe_in(tmp_path, 70, continue_from={"plan": str(tmp_path / "first"), "packs": packs})
        provider = provider_of(recipe=grown, resume_from=saved, global_batch_size=2, further_passes=True)
        return packs_of(built(provider, needed)[0])

    packs = resumed(6)
    assert sorted(row for pack in before + packs[6:] for row in pack) == list(range(70))
    longer = resumed(6, needed=100)
    assert len(longer) >= 100 and longer[: len(packs) - 1] == packs[:-1]
    with pytest.raises(ValueError, match="continue from 6 instead"):
        resumed(2)


def test_a_stage_may_be_appended_unless_the_loader_shuffles(tmp_path):
    one, two = (recipe_in(tmp_path, stages=[{"epochs": {"rows": 1}}] * count) for count in (1, 2))
    for loader in ("single", "cyclic"):
        checkpoint_of(tmp_path / loader, provider_of(recipe=one, dataloader_type=loader))
    assert built(provider_of(recipe=two, resume_from=tmp_path / "single"))[0]
    with pytest.raises(ValueError, match="have changed since the checkpoint"):
        built(provider_of(recipe=two, resume_from=tmp_path / "cyclic", dataloader_type="cyclic"))


def test_validation_lasts_after_a_resume_that_evaluates_less_often(tmp_path):
    recipe = recipe_in(tmp_path, validation=0.1)
    checkpoint_of(tmp_path / "saved", provider_of(recipe=recipe), consumed_valid_samples=30)
    assert len(built(provider_of(recipe=recipe, resume_from=tmp_path / "saved"), valid=8)[1]) >= 38


def test_a_checkpoint_of_another_dataset_does_not_skip_the_first_packs(tmp_path):
    recipe = recipe_in(tmp_path)
    harness.save_checkpoint(harness.training_config(None), tmp_path / "foreign", 3)
    with pytest.raises(ValueError, match=r"would skip the first 6 packs.*pretrained_checkpoint"):
        built(provider_of(recipe=recipe, resume_from=tmp_path / "foreign"))
    assert built(provider_of(recipe=recipe, resume_from=tmp_path / "foreign", allow_changed_data=True))[0]
    assert built(provider_of(recipe=recipe, resume_from=tmp_path / "new"))[0]


def test_a_checkpoint_is_read_through_megatrons_storage_client(tmp_path, monkeypatch):
    checkpoint_of(tmp_path / "saved", provider_of(recipe=recipe_in(tmp_path)))
    monkeypatch.setattr(MultiStorageClientFeature, "_enabled", True)
    with pytest.raises(ValueError, match="seed is 5, not 1234"):
        built(provider_of(recipe=recipe_in(tmp_path, seed=5), resume_from=f"msc://__filesystem__{tmp_path}/saved"))


def test_a_provider_that_was_set_by_hand_follows_the_config(tmp_path):
    checkpoint_of(tmp_path / "saved", provider_of(recipe=recipe_in(tmp_path)))
    cfg = harness.training_config(provider_of(recipe=recipe_in(tmp_path, seed=5)))
    cfg.checkpoint.load, cfg.ddp.average_in_collective = str(tmp_path / "saved"), True
    cfg.validate()
    assert (cfg.model.calculate_per_token_loss, cfg.ddp.average_in_collective) == (True, False)
    with pytest.raises(ValueError, match="seed is 5, not 1234"):
        built(cfg.dataset)
    cfg.model.seq_length = 32
    with pytest.raises(ValueError, match=r"dataset\.seq_length is 48, and model\.seq_length only 32"):
        cfg.validate()


def learnt(train, start=0):
    """For each pack from `start` on, the rows that have loss."""
    packs = [train[index] for index in range(start, len(train))]
    return [rows_of(pack) if train.collate_fn([pack])["loss_mask"].any() else [] for pack in packs]


def test_stand_ins_fill_the_last_step_and_a_run_that_goes_on_skips_no_pack_for_them(tmp_path):
    size, saved, served = 7, tmp_path / "saved", []

    def run(stages, packs, **fields):
        recipe = recipe_in(tmp_path, stages=[{"epochs": {"rows": 1}}] * stages)
        provider = provider_of(recipe=recipe, global_batch_size=size, resume_from=saved, **fields)
        steps = -(-(packs + served.count([])) // size)
        train = built(provider, steps * size, pg_collection=parallel(dp=size))[0]
        served[len(served) :] = learnt(train, len(served))[: steps * size - len(served)]
        assert len(served) == steps * size
        harness.save_checkpoint(harness.training_config(provider, global_batch_size=size), saved, steps)

    whole = built(provider_of(recipe=recipe_in(tmp_path, stages=[{"epochs": {"rows": 1}}] * 4)))[0]
    for stages in (1, 2):
        packs = whole.packs.plan.totals.stage_offsets[stages]
        run(stages, packs)
        assert served[-1] == [] and sorted(filter(None, served)) == sorted(packs_of(whole)[:packs])
    run(2, packs + size, further_passes=True)
    assert sorted(filter(None, served)) == sorted(packs_of(whole)[: packs + size])
