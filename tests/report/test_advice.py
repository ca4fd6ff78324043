import numpy as np
import pytest

from packing import build_plan
from packing.report import describe, summary
from packing.report.text import brief, percent
from tests.report.plans import in_order


def advice(plan, **steps):
    found = {}
    for warning in describe(plan, **steps)["warnings"]:
        found[warning["kind"]] = found.get(warning["kind"], "") + warning["message"]
    return found


def test_a_sound_plan_gets_no_warning():
    assert advice(in_order([5] * 384, [5] * 96), global_batch_size=8, data_parallel_size=4) == {}


def test_a_source_that_loses_samples_is_told_the_length_that_keeps_99_percent():
    message = advice(in_order([5] * 97 + [20, 30, 900], [5] * 99 + [50]).with_metadata(names=["a", "b"]))["dropped"]
    assert "'a' loses 3 of its 100 samples (3.0%) and 66.2% of its tokens" in message
    assert "max_length of 30 would keep 99%" in message
    assert "'b'" not in message


def test_samples_lost_to_another_limit_name_that_limit():
    message = advice(in_order([1, 1, 1], limits={"images": ([[0, 5, 1]], 2)}))["dropped"]
    assert "Raise the limit on 'images'" in message


def test_extended_packs_are_told_with_the_longest():
    assert "2 packs; the longest has 40 positions" in advice(in_order([5, 11, 40], policy="extend"))["extended"]


def test_many_repeats_and_rows_without_loss_are_told():
    found = advice(
        in_order([5, 5], [5] * 4, epochs=[9, 4], limits={"supervised_tokens": ([[1, 1], [0, 2, 2, 2]], None)})
    )
    assert found["repeats"].startswith("'dataset 0' is repeated 9 times over its 2 rows")
    assert "dataset 1" not in found["repeats"]
    assert found["without_loss"].startswith("'dataset 1' serves 4 samples (25.0%) with no token under loss")


def test_a_source_that_rounds_to_nothing_is_told():
    with pytest.warns(UserWarning, match="no draws"):
        plan = in_order([5], [5], epochs=[1, 0.1], mixing="exact")
    assert advice(plan)["not_served"].startswith("'dataset 1' gives no samples")


def test_only_the_worst_sources_are_named():
    message = advice(in_order(*[[5]] * 20, epochs=list(range(5, 25)), mixing="exact"))["repeats"]
    assert message.startswith("'dataset 19'")
    assert message.count("is repeated") == 5
    assert "15 more sources" in message


def test_steps_where_only_some_ranks_see_images_are_named():
    plan = in_order([10] * 8, limits={"images": ([[0, 0, 1, 0, 1, 1, 0, 2]], None)})
    message = advice(plan, global_batch_size=2, data_parallel_size=2)["uneven_images"]
    assert "In 2 of 4 forward passes only some ranks see images." in message
    assert "Some ranks see none for 2 whole steps: 1, 3." in message
    assert "plan.balanced" not in message  # With one pack a rank it would change nothing.
    assert "plan.balanced" in advice(plan, global_batch_size=4, data_parallel_size=2)["uneven_images"]


def test_forward_passes_with_uneven_images_are_counted_where_every_step_is_even():
    plan = in_order([10] * 8, limits={"images": ([[1, 0, 0, 1, 1, 1, 0, 0]], None)})
    assert describe(plan, global_batch_size=4, data_parallel_size=2)["steps"]["uneven_images"] == 0
    assert "In 2 of 4 forward passes" in advice(plan, global_batch_size=4, data_parallel_size=2)["uneven_images"]


def test_packs_after_the_last_step_are_told_with_the_option_that_keeps_them():
    assert "the 3 packs after the last whole step of 8" in advice(in_order([5] * 22), global_batch_size=8)["remainder"]
    assert "remainder" not in advice(in_order([5] * 22, multiple_of=8), global_batch_size=8)


def test_waiting_is_told_with_the_call_that_cures_it():
    plan, shape = in_order([9, 1] * 4, max_samples=1), {"global_batch_size": 4, "data_parallel_size": 2}
    assert "plan.balanced(global_batch_size=4, data_parallel_size=2" in advice(plan, **shape)["waiting"]
    assert "waiting" not in advice(plan.balanced(**shape))


def test_a_sorted_source_read_in_order_drifts():
    lengths = [np.sort(np.random.default_rng(0).integers(1, 100, 3000)), [50] * 3000]
    assert "The mix drifts" in advice(in_order(*lengths, max_length=2000))["drift"]
    assert "drift" not in advice(build_plan(lengths, [1, 1], 2000))


@pytest.mark.parametrize("size", [500, 50_000])
def test_a_source_that_runs_out_before_the_end_drifts(size):
    rng = np.random.default_rng(0)
    lengths = [rng.integers(25, 36, size), rng.integers(200, 471, size)]
    message = advice(build_plan(lengths, [1, 1], 512, mixing="exact", strategy="lookahead"))["drift"]
    assert "'dataset 0' has 0.0% of the samples" in message
    assert 'Strategy "steady"' in message
    assert advice(build_plan(lengths, [1, 1], 512, mixing="exact", strategy="steady")).keys() <= {"strategy"}


def test_the_steps_that_another_strategy_saves_are_exact_for_a_small_plan():
    lengths = [6] * 40 + [4] * 40  # Next fit needs 60 packs, and pairs need 40.
    message = advice(in_order(lengths), global_batch_size=4)["strategy"]
    assert 'Strategy "lookahead" would save 20 packs (33.3%), or 5 steps of 4.' in message
    assert "strategy" not in advice(in_order(lengths, strategy="lookahead"))


def test_the_summary_fits_one_screen_whatever_the_sources():
    text = summary(in_order(*[[5, 5]] * 500), global_batch_size=64, data_parallel_size=8)
    assert len(text.splitlines()) < 30
    assert "7 at 64 packs a step, 52 packs left over" in text
    assert text.splitlines()[-3].split() == [
        "(488",
        "others)",
        "976",
        "1",
        "97.6%",
        "976",
        "97.6%",
        "4,880",
        "97.6%",
        "0",
    ]


def test_rounding_never_hides_a_loss():
    assert [percent(share) for share in (0, 1e-7, 0.5, 0.99999, 1)] == ["0.0%", "<0.1%", "50.0%", ">99.9%", "100.0%"]
    assert [brief(number) for number in (0, 999, 1000, 999_999, 1_250_000_000)] == ["0", "999", "1k", "1M", "1.25B"]
