"""The provider on several gloo ranks."""

from types import SimpleNamespace

import megatron.core.utils
import pytest
import torch
from megatron.bridge.training import gpt_step, train, vlm_step
from megatron.bridge.training.global_batch_packing import wrap_data_iterator_for_global_batch_packing
from megatron.bridge.training.state import TrainState
from megatron.core.context_parallel.layout import _build_thd_zigzag_metadata
from megatron.core.models.gpt import GPTModel

from packing.bridge import forward_step, use_packplan
from packing.plan.cost import StepShape, pack_costs, slowest_over_mean
from tests.bridge import harness
from tests.bridge.harness import WIDTH, CudaAsCpu, built, provider_of, recipe_in
from tests.launch import on_ranks


def partitioned_indices(offsets, total, ranks, rank):
    """Megatron's own CPU code, in place of the GPU kernel that does the same."""
    return _build_thd_zigzag_metadata(offsets, None, ranks, 1).rank_order_indices.view(ranks, -1)[rank]


def expected_slice(pack, cp_rank):
    """Chunks 0 and 3, or 1 and 2, of each padded sample and then of the tail: (token, label, has loss)."""
    segments = []
    for sample in pack:
        ids, mask = sample["input_ids"].tolist(), [*sample["loss_mask"].tolist()[1:], False]
        labels = [label if counts else -100 for label, counts in zip([*ids[1:], None], mask, strict=True)]
        segments.append([*zip(ids, labels, mask, strict=True)] + [(0, -100, False)] * (-len(ids) % 4))
    segments.append([(0, -100, False)] * (WIDTH - sum(map(len, segments))))
    quarters = [(segment, len(segment) // 4) for segment in segments]
    return [
        at for segment, size in quarters for n in (cp_rank, 3 - cp_rank) for at in segment[n * size : (n + 1) * size]
    ]


def test_get_batch_is_right_on_every_rank_of_data_2_context_2_and_pipeline_3(tmp_path):
    recipe = recipe_in(tmp_path)
    packs = built(provider_of(recipe=recipe, align=4))[0]

    def work(rank):
        megatron.core.utils.tex = SimpleNamespace(thd_get_partitioned_indices=partitioned_indices)
        sizes = {"pipeline_model_parallel_size": 3, "context_parallel_size": 2}
        groups = harness.start_megatron(**sizes)
        cfg = harness.training_config(provider_of(recipe=recipe), calculate_per_token_loss=True, **sizes)
        batches = harness.iterators_of(cfg, groups)[0]
        with CudaAsCpu():
            steps = [gpt_step.get_batch(batches, cfg, pg_collection=groups) for _ in range(3)]
        return (groups.dp.rank(), groups.cp.rank(), groups.pp.rank()), steps

    results = dict(on_ranks(12, work))
    assert len(results) == 12
    for (dp, cp, stage), steps in results.items():
        for step, (tokens, labels, loss_mask, _, positions, boundaries) in enumerate(steps):
            pack = packs[2 * step + dp]
            want_tokens, want_labels, want_mask = map(list, zip(*expected_slice(pack, cp), strict=True))
            lengths = torch.tensor([0, *(len(sample["input_ids"]) for sample in pack)])
            assert boundaries["cu_seqlens_q"][0, : len(lengths)].tolist() == lengths.cumsum(0).tolist()
            padded = boundaries["cu_seqlens_q_padded"][0].tolist()
            assert padded[: len(lengths)] == (lengths + -lengths % 4).cumsum(0).tolist() and padded[-1] == WIDTH
            assert boundaries["padding_mask"][0].tolist() == [token == 0 for token in want_tokens]
            if stage < 2:
                assert tokens[0].tolist() == want_tokens
                assert positions[0, 0] == cp * padded[1] // 4
            if stage > 0:
                assert (labels[0].tolist(), loss_mask[0].tolist()) == (want_labels, want_mask)


class LossIsTheToken(GPTModel):
    def forward(self, input_ids, **arguments):
        return input_ids.float()


def test_context_parallel_ranks_report_their_shares_of_each_source(tmp_path):
    recipe = harness.sources_in(tmp_path, validation=0.2)
    pack = built(provider_of(recipe=recipe, align=4))[1][0]

    def work(rank):
        megatron.core.utils.tex = SimpleNamespace(thd_get_partitioned_indices=partitioned_indices)
        groups = harness.start_megatron(context_parallel_size=2)
        cfg = harness.training_config(None, context_parallel_size=2)
        use_packplan(cfg, recipe=recipe, num_workers=0, pin_memory=False)
        batches, model = harness.iterators_of(cfg, groups)[1], harness.gpt_model(groups, kind=LossIsTheToken)
        with CudaAsCpu():
            losses, loss_function = forward_step(harness.state_of(cfg), batches, model)
            return loss_function(losses)[2]

    first, second = on_ranks(2, work)
    for source, key in enumerate(["lm loss rows", "lm loss other"]):
        samples = [sample for sample, of in zip(pack, pack.sources, strict=True) if of == source]
        tokens = [token for sample in samples for token in sample["input_ids"][:-1][sample["loss_mask"][1:]]]
        assert tokens and (first[key] + second[key]).tolist() == [sum(tokens), len(tokens)]


def test_tensor_parallelism_aligns_for_sequence_parallelism_unless_align_is_given(tmp_path):
    recipe = recipe_in(tmp_path, validation=0.2)

    def work(rank):
        groups = harness.start_megatron(tensor_model_parallel_size=2, context_parallel_size=3)
        with pytest.raises((ValueError, RuntimeError), match="align is 4, and context-parallel size 3"):
            built(provider_of(recipe=recipe, align=4), pg_collection=groups)
        ways = [{"recipe": recipe}, {"recipe": recipe | {"align": 4}}, {"recipe": recipe, "align": 12, "eval_align": 2}]
        return [[split.collate_fn.align for split in built(provider_of(**way))[:2]] for way in ways]

    assert on_ranks(6, work) == [[[6, 6], [12, 12], [12, 2]]] * 6


def run_of(recipe, ranks, folder, *, train_iters, start=0):
    """The rows of each step from `start` on, and the ranks' packs. Leaves a checkpoint's data files after step 4."""
    size = 12

    def work(rank):
        provider = provider_of(recipe=recipe, global_batch_size=size, hidden_size=1, further_passes=True)
        provider.resume_from = folder
        cfg = harness.training_config(provider, train_iters=train_iters, global_batch_size=size)
        state = TrainState(step=start, consumed_train_samples=start * size)
        batches = harness.iterators_of(cfg, harness.start_megatron(), state)[0]
        steps = [[next(batches) for _ in range(size // ranks)] for _ in range(start, train_iters)]
        if rank == 0 and not start:
            harness.save_checkpoint(cfg, folder, 4)
        return [[batch["tokens"][0].tolist() for batch in step] for step in steps]

    return [sorted(pack for share in step for pack in share) for step in zip(*on_ranks(ranks, work), strict=True)]


def test_a_longer_run_resumed_in_a_later_pass_on_other_ranks_has_the_packs_of_an_unbroken_one(tmp_path):
    recipe = recipe_in(tmp_path, rows=90)
    assert len(built(provider_of(recipe=recipe, global_batch_size=2))[0]) < 4 * 12
    unbroken = run_of(recipe, 1, tmp_path / "unbroken", train_iters=8)
    assert run_of(recipe, 2, tmp_path / "broken", train_iters=5) == unbroken[:5]
    assert run_of(recipe, 3, tmp_path / "broken", train_iters=8, start=4) == unbroken[4:]


def test_the_provider_serves_the_balanced_plan_and_ranks_wait_less(tmp_path):
    provider = provider_of(recipe=recipe_in(tmp_path, rows=200), global_batch_size=8, hidden_size=1)
    train = built(provider, pg_collection=SimpleNamespace(dp=SimpleNamespace(size=lambda: 2)))[0]
    plan, shape = train.packs.plan, StepShape.checked(8, 2)
    balanced = plan.balanced(global_batch_size=8, data_parallel_size=2, hidden_size=1)
    assert [plan[train.pack_number(i)] for i in range(len(train))] == list(balanced)
    before, after = (slowest_over_mean(pack_costs(each, hidden_size=1), shape) for each in (plan, balanced))
    assert after < before


def test_balancing_by_forward_pass_is_chosen_for_fsdp(tmp_path):
    cfg = harness.training_config(None, global_batch_size=8)
    cfg.ddp.use_megatron_fsdp = True
    train = built(use_packplan(cfg, recipe=recipe_in(tmp_path, rows=200)), pg_collection=harness.parallel(dp=2))[0]
    plan, shape = train.packs.plan, {"global_batch_size": 8, "data_parallel_size": 2, "hidden_size": 32}
    served = [plan[train.pack_number(i)] for i in range(len(train))]
    assert served == list(plan.balanced(**shape, by_forward_pass=True)) != list(plan.balanced(**shape))


def test_a_global_batch_size_that_is_not_the_runs_is_refused(tmp_path):
    cfg = harness.training_config(provider_of(recipe=recipe_in(tmp_path), global_batch_size=4))
    (failure,) = on_ranks(1, lambda rank: harness.iterators_of(cfg, harness.start_megatron()), failing=True)
    assert "global_batch_size=4, but the run's is 2" in failure.message


@pytest.mark.parametrize(("rows", "told"), [(59, "source 'rows' has 59 samples, not 60"), (0, "rows.jsonl")])
def test_a_rank_with_other_or_unreadable_data_stops_all_with_the_reason(tmp_path, rows, told):
    recipes = [recipe_in(tmp_path / "0"), recipe_in(tmp_path / "1", rows)]
    failures = on_ranks(2, lambda rank: built(provider_of(recipe=recipes[rank])), failing=True)
    assert all(told in failure.message for failure in failures)


@pytest.mark.parametrize(("kind", "step"), [("gpt", forward_step), ("vlm", vlm_step.forward_step)])
def test_a_skipped_iteration_leaves_every_pipeline_stage_on_the_same_pack(tmp_path, kind, step):
    recipe = recipe_in(tmp_path)
    packs = built(provider_of(recipe=recipe))[0]

    def work(rank):
        groups = harness.start_megatron(pipeline_model_parallel_size=3)
        cfg = harness.training_config(provider_of(recipe=recipe, step=kind), pipeline_model_parallel_size=3)
        batches = harness.iterators_of(cfg, groups)[0]
        policy = train._resolve_reads_batch_on_skip(step)
        train._dummy_train_step(harness.state_of(cfg), batches, groups, reads_batch_on_skip=policy)
        return int(next(batches)["tokens"][0, 0])

    assert on_ranks(3, work) == [packs[2][0]["input_ids"][0]] * 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_megatrons_own_packing_gets_each_steps_samples_whole_and_once(tmp_path, monkeypatch, dynamic):
    harness.allow_sequence_packing(monkeypatch)
    recipe = recipe_in(tmp_path)
    packs = built(provider_of(recipe=recipe))[0]

    def work(rank):
        groups = harness.start_megatron(dynamic_context_parallel=dynamic)
        cfg = harness.training_config(None, global_batch_size=4, max_seqlen_per_dp_cp_rank=WIDTH // (1 + dynamic))
        cfg.model.dynamic_context_parallel = dynamic
        fields = {} if dynamic else {"enable_global_batch_packing": True}
        use_packplan(cfg, recipe=recipe, num_workers=0, pin_memory=False, **fields)
        batches = harness.iterators_of(cfg, groups, TrainState(step=1, consumed_train_samples=4))[0]
        with CudaAsCpu():
            bins, count, *_ = wrap_data_iterator_for_global_batch_packing(batches, cfg.model, 2, groups)
        found = []
        for batch in (next(bins) for _ in range(count)):
            spans = zip(batch["cu_seqlens_padded"].tolist(), batch["cu_seqlens"].diff().tolist(), strict=False)
            found += [[tuple(batch[key][at : at + n].tolist()) for key in ("tokens", "labels")] for at, n in spans]
            assert not (batch["cu_seqlens_padded"] % (4 if dynamic else 1)).any()
        return set(map(tuple, found))

    samples = [tuple(sample["input_ids"].tolist()) for number in range(4, 8) for sample in packs[number]]
    first, second = on_ranks(2, work)
    assert first | second == {(ids, (-100, *ids[2:], -100)) for ids in samples}
    assert dynamic or not first & second  # Dynamic context parallelism gives a long sample to both.
