"""DeepSpeed's CPU accelerator on two gloo ranks. `make test-deepspeed` installs it."""

import os
import pickle
import subprocess
import sys

import pytest
from torch.testing import assert_close

from tests.collate.tiny_models import llama, loss_alone
from tests.train.trainer_runs import nine_packs, preferring, steps_of, trained_sample_by_sample


@pytest.fixture(scope="module")
def results(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("deepspeed")
    command = [sys.executable, "-m", "tests.deepspeed.runs", str(folder), *os.environ.get("SCENARIOS", "").split()]
    subprocess.run(command, cwd=request.config.rootpath, check=True, timeout=900)

    def of(run):
        by_rank = pickle.loads((folder / f"{run}.pickle").read_bytes())
        assert not any(result is None or isinstance(result, str) for result in by_rank), "\n".join(map(str, by_rank))
        return by_rank

    return of


@pytest.mark.parametrize("run", ["stage_2", "stage_3", "launched"])
def test_it_is_told_the_accumulation_and_reaches_the_weights_of_training_sample_by_sample(results, run):
    model = llama()
    expected = trained_sample_by_sample(steps_of(nine_packs()), model=model)
    for found in results(run):
        assert found["passes"] == 2
        assert_close(found["weights"], expected, atol=2e-5, rtol=1e-4)
        assert found["loss"] == pytest.approx(loss_alone(model, nine_packs().datasets[0]).item(), rel=1e-5)


def test_in_bfloat16_it_learns_and_loss_weights_are_not_rounded(results):
    for weights, losses in results("in_bfloat16"):
        assert sorted(weights) == pytest.approx([0, 1.001], abs=1e-6)
        assert losses[-1] < 0.5 * losses[0]


def test_preferences_reach_the_weights_of_one_process(results, tmp_path):
    assert_close(results("preferences"), [preferring(tmp_path, "dpo").model.state_dict()] * 2, atol=2e-5, rtol=1e-4)
