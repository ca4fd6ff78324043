"""Two ranks reach the weights that one process does, sample by sample.

Beside `-k`, name the scenarios that those tests need in SCENARIOS, and no others are run.
"""

import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from tests.collate.tiny_models import llama, loss_alone
from tests.train.architectures import causal, llava, text_and_images
from tests.train.trainer_runs import (
    LEARNING_RATE,
    nine_packs,
    preferring,
    steps_of,
    trained_sample_by_sample,
    two_sources,
)

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
fsdp_on_cpu = pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 in this torch does not run on a CPU")


@pytest.fixture(scope="module")
def results(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.train.two_ranks", str(folder), *os.environ.get("SCENARIOS", "").split()]
    subprocess.run(command, cwd=request.config.rootpath, check=True, timeout=900)

    def of(scenario):
        by_rank = pickle.loads((folder / f"{scenario}.pickle").read_bytes())
        assert not any(result is None or isinstance(result, str) for result in by_rank), "\n".join(map(str, by_rank))
        return by_rank

    return of


def test_a_plain_trainer_loses_no_pack_once_the_ranks_can_share_them(results):
    assert_close(results("plain_trainer"), [trained_sample_by_sample(steps_of(nine_packs(multiple_of=2)))] * 2)


def test_a_stand_in_adds_nothing_to_a_models_own_loss(results):
    model, packs, expected = llama(), list(nine_packs()), []
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for start in range(0, 9, 2):
        losses = [loss_alone(model, pack) for pack in packs[start : start + 2]]
        (sum(losses) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected += [loss.item() for loss in losses]
    for rank, (weights, losses) in enumerate(results("plain_loop")):
        assert losses == pytest.approx([*expected, 0][rank::2], rel=1e-4)
        assert_close(weights, model.state_dict(), **CLOSE)


def test_the_pack_trainer_trains_on_every_pack_once_and_resumes(results):
    for weights, resumed, *_, logged in results("pack_trainer"):
        assert_close(weights, trained_sample_by_sample(steps_of(nine_packs()), per_sample=True))
        assert_close(resumed, weights, atol=0, rtol=0)
        assert logged["loss_dataset 0"] > 0


def test_evaluation_counts_each_sample_once_even_with_fewer_packs_than_ranks(results):
    dataset = two_sources(32)
    assert len(dataset) % 2
    short, long = dataset.datasets
    for _, _, whole, one_pack, _ in results("pack_trainer"):
        found = [whole["eval_loss"], whole["eval_loss_dataset 0"], whole["eval_loss_dataset 1"], one_pack["eval_loss"]]
        expected = [loss_alone(llama(), samples).item() for samples in (short + long, short, long, dataset[0])]
        assert found == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "scenario", ["images_under_trainer", pytest.param("images_under_trainer_with_fsdp", marks=fsdp_on_cpu)]
)
def test_a_rank_without_an_image_keeps_in_step_under_the_trainer(results, scenario):
    model, dataset = llava(), text_and_images()
    expected = trained_sample_by_sample(steps_of(dataset, 2), model=model)
    for weights, loss in results(scenario):
        assert_close(weights, expected, **CLOSE)
        assert loss == pytest.approx(loss_alone(model, dataset.datasets[0]).item(), rel=1e-5)


@fsdp_on_cpu
def test_a_rank_without_an_image_keeps_in_step_under_fsdp_in_a_plain_loop(results):
    expected = trained_sample_by_sample(steps_of(text_and_images(), 2), model=llava())
    assert_close(results("images_under_fsdp"), [expected] * 2, **CLOSE)


@pytest.mark.parametrize("scenario", ["accumulating_loop", "with_accelerate", "with_accelerate_dealing"])
def test_a_loop_learns_the_short_last_step(results, scenario):
    assert_close(results(scenario), [trained_sample_by_sample(steps_of(nine_packs()))] * 2)


def test_lightning_resumes_exactly_up_to_the_end(results):
    for weights, *resumed in results("with_lightning"):
        assert_close(weights, trained_sample_by_sample(steps_of(nine_packs(), 2)))
        assert_close(resumed, [weights] * 3, atol=0, rtol=0)


@fsdp_on_cpu
def test_the_loss_without_logits_is_right_wherever_the_head_lies(results):
    untied, tied = (
        trained_sample_by_sample(steps_of(nine_packs(), 2), model=causal("gemma2", "eager", tie_word_embeddings=tie))
        for tie in (False, True)
    )
    assert_close(results("without_logits"), [[untied] * 6 + [tied] * 2] * 2, **CLOSE)


@pytest.mark.parametrize("scenario", ["preferences", pytest.param("preferences_with_fsdp", marks=fsdp_on_cpu)])
def test_each_preference_counts_the_same_on_two_ranks(results, scenario, tmp_path):
    trainers = [preferring(tmp_path, loss) for loss in ("dpo", "kto", "reward")]
    expected = [(trainer.model.state_dict(), trainer.state.log_history[0]["margin"]) for trainer in trainers]
    assert_close(results(scenario), [expected] * 2, **CLOSE)


@fsdp_on_cpu
def test_small_updates_to_a_bfloat16_model_add_up_under_fsdp(results):
    start = llama().bfloat16().state_dict()
    for weights in results("bfloat16_with_fsdp"):
        assert all((weights[name] != start[name]).float().mean() > 0.9 for name in start if "layers" in name)
