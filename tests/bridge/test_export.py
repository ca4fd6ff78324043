"""Bridge's own reader, sampler and step on an export. Nothing of packplan takes part in the run."""

import pytest
from megatron.bridge.training import gpt_step
from megatron.bridge.training.config import TokenizerConfig
from megatron.bridge.training.pretrain import pretrain

from packing.bridge import forward_step, use_packplan
from tests.bridge.whole_runs import losses_of, stock_config
from tests.export.runs import exported, served
from tests.prepare.tokenize.processors import byte_tokenizer


def config(folder):
    cfg = stock_config(folder)
    byte_tokenizer(eos_token="#").save_pretrained(folder)  # Bridge's reader pads with the end token.
    cfg.tokenizer = TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=str(folder))
    cfg.checkpoint.save = cfg.checkpoint.load = None
    cfg.validation.eval_interval, cfg.validation.eval_iters = 2, 1
    return cfg


@pytest.mark.parametrize("align", [1, 4])
def test_a_stock_run_on_an_export_has_the_losses_of_a_run_on_the_plan(tmp_path, align):
    theirs, ours = config(tmp_path / "theirs"), config(tmp_path / "ours")
    exec(exported(tmp_path, "bridge", max_length=48, align=align), {"cfg": theirs})
    theirs.dataset.num_workers, theirs.dataset.pin_memory, theirs.dataset.persistent_workers = 0, False, False
    ours.train.train_iters = len(served(tmp_path)) // 2
    use_packplan(ours, plan=str(tmp_path / "plan"))
    (losses, evaluations), (expected, evaluated) = (
        losses_of(cfg, pretrain, step) for cfg, step in ((theirs, gpt_step.forward_step), (ours, forward_step))
    )
    assert len(losses) >= 4 and losses == pytest.approx(expected, abs=1e-4)
    assert [each["lm loss"] for each in evaluations] == pytest.approx([evaluated[-1]["lm loss"]], abs=1e-4)


def test_the_settings_refuse_a_step_size_that_would_drop_packs(tmp_path):
    cfg = config(tmp_path / "theirs")
    cfg.train.global_batch_size = 3
    with pytest.raises(AssertionError, match="multiple_of"):
        exec(exported(tmp_path, "bridge"), {"cfg": cfg})
