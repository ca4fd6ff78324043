"""Bridge's pretrain() and finetune(), from its stock config and one call."""

import shutil

import numpy as np
import pytest
from megatron.bridge.recipes.common import _peft_common, _sft_common
from megatron.bridge.training import gpt_step
from megatron.bridge.training.finetune import finetune

from packing.bridge import forward_step, use_packplan
from tests.bridge.harness import allow_sequence_packing, built, provider_of, recipe_in, sources_in
from tests.bridge.whole_runs import losses_of, stock_config


def config_of(recipe, checkpoints, stop_at=None, pretrained=None, base=_sft_common, **fields):
    cfg = stock_config(checkpoints, stop_at, base)
    cfg.checkpoint.pretrained_checkpoint = pretrained and str(pretrained)
    use_packplan(cfg, recipe=recipe, **fields)
    return cfg


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """An unbroken run: its recipe, its checkpoints and its losses."""
    folder = tmp_path_factory.mktemp("pretrained")
    recipe = sources_in(folder, validation=0.2)
    return recipe, folder / "checkpoints", losses_of(config_of(recipe, folder / "checkpoints"))


def test_pretrain_stops_and_resumes_to_every_digit_with_bridges_own_step_too(pretrained, tmp_path):
    recipe, _, (unbroken, evaluations) = pretrained
    first, _ = losses_of(config_of(recipe, tmp_path, stop_at=3), step=gpt_step.forward_step)
    rest, later_evaluations = losses_of(config_of(recipe, tmp_path))
    assert (first, rest) == (unbroken[:3], unbroken[3:])
    assert later_evaluations == evaluations[1:]
    assert len(unbroken) == 6 and unbroken[-1] < unbroken[0]


def test_a_steps_gradient_does_not_depend_on_how_its_samples_fall_into_packs(tmp_path):
    def one_step(name, size, by_hand=False, **keys):
        recipe = recipe_in(tmp_path, rows=12, **keys)
        cfg = stock_config(tmp_path / name)
        cfg.train.train_iters, cfg.train.global_batch_size, cfg.validation.eval_iters = 1, size, 0
        cfg.checkpoint.save, cfg.optimizer.clip_grad = None, 0.0
        if by_hand:
            cfg.dataset = provider_of(recipe=recipe)
        else:
            use_packplan(cfg, recipe=recipe)
        (loss,), (gradient,) = losses_of(cfg, step=gpt_step.forward_step if by_hand else forward_step, gradients=True)
        return np.append(gradient, loss)

    packs = len(built(provider_of(recipe=recipe_in(tmp_path, rows=12)), 1)[0])
    alone = one_step("alone", 12, max_samples=1)
    assert packs < 6 and np.abs(alone[:-1]).max() > 1e-2
    np.testing.assert_allclose(one_step("packed", packs), alone, atol=1e-5)
    np.testing.assert_allclose(one_step("with stand-ins", packs + 2, by_hand=True), alone, atol=1e-5)


def test_validation_reports_each_source(pretrained):
    for losses in pretrained[2][1]:
        assert list(losses) == ["lm loss", "lm loss rows", "lm loss other"]
        low, high = sorted([losses["lm loss rows"], losses["lm loss other"]])
        assert 0 < low < losses["lm loss"] < high


def test_finetune_starts_on_other_data_resumes_and_refuses_a_change(pretrained, tmp_path):
    _, weights, (from_scratch, _) = pretrained
    recipe = sources_in(tmp_path, seed=5)

    def run(name, failing=False, **options):
        return losses_of(config_of(recipe, tmp_path / name, pretrained=weights, **options), finetune, failing=failing)

    unbroken, _ = run("run", fit_train_iters=True)
    assert unbroken[0] < from_scratch[0] - 0.3 and len(unbroken) > 6
    for name in ("resumed", "changed"):
        shutil.copytree(tmp_path / "run" / "iter_0000003", tmp_path / name / "iter_0000003")
        shutil.copy(tmp_path / name / "iter_0000003" / "train_state.pt", tmp_path / name / "latest_train_state.pt")
    assert run("resumed", fit_train_iters=True)[0] == unbroken[3:]

    rows = tmp_path / "rows.jsonl"
    rows.write_text(rows.read_text().replace("102", "202"))
    assert "source 'rows' differs in its data" in run("changed", failing=True, fit_train_iters=True).message


def test_finetune_trains_lora_from_the_peft_config_and_resumes(pretrained, tmp_path):
    _, weights, _ = pretrained
    recipe = sources_in(tmp_path, seed=5)

    def run(name, base, **options):
        return losses_of(config_of(recipe, tmp_path / name, pretrained=weights, base=base, **options), finetune)[0]

    whole, adapted = run("whole", _sft_common, stop_at=2), run("lora", _peft_common)
    assert adapted[0] == whole[0] and adapted[1] != whole[1]  # An adapter starts at zero.
    assert run("resumed", _peft_common, stop_at=3) + run("resumed", _peft_common) == adapted


def test_under_megatrons_own_packing_a_run_has_the_same_losses_and_resumes(pretrained, tmp_path, monkeypatch):
    allow_sequence_packing(monkeypatch)
    recipe, _, (packed_by_us, _) = pretrained

    def run(stop_at=None):
        cfg = stock_config(tmp_path, stop_at)
        cfg.dataset.enable_global_batch_packing, cfg.model.max_seqlen_per_dp_cp_rank = True, 64
        use_packplan(cfg, recipe=recipe)
        return losses_of(cfg)[0]

    assert run(stop_at=3) + run() == pytest.approx(packed_by_us, rel=1e-4)
