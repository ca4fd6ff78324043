import copy
import dataclasses
import json

import pytest
import torch
from accelerate import ParallelismConfig
from accelerate.state import AcceleratorState
from torch.testing import assert_close
from transformers import DataCollatorWithFlattening, HfArgumentParser, Trainer, TrainingArguments, default_data_collator
from trl import SFTConfig

from packing import (
    MixedPackedDataloader,
    PackCollator,
    PackTrainer,
    packed_loss,
    sequence_logprobs,
    trainer_arguments,
)
from tests.collate.tiny_models import VOCAB, llama, loss_alone, random_samples
from tests.train.architectures import causal, gemma3, image_sample, qwen2_vl, typed
from tests.train.trainer_runs import (
    DESCENT,
    STEP,
    arguments,
    nine_packs,
    steps_of,
    trained_sample_by_sample,
    two_sources,
)


@pytest.mark.parametrize("weighting", ["token", "sample"])
@pytest.mark.parametrize("micro", [8, 2], ids=["default", "two packs a pass"])
def test_it_gives_the_weights_of_training_sample_by_sample(tmp_path, weighting, micro):
    args, collator = arguments(tmp_path, per_device_train_batch_size=micro), PackCollator(loss_weighting=weighting)
    trainer = PackTrainer(llama(), args, collator, nine_packs(), global_batch_size=STEP)
    assert trainer.train().global_step == 3
    assert trainer.model.config._attn_implementation == "packed_sdpa"
    assert_close(trainer.model.state_dict(), trained_sample_by_sample(steps_of(nine_packs()), weighting == "sample"))
    assert (args.num_train_epochs, args.gradient_accumulation_steps) == (3, 1)


@pytest.mark.parametrize(("make", "key"), [(gemma3, "token_type_ids"), (qwen2_vl, "mm_token_type_ids")])
def test_it_trains_a_vision_language_model(tmp_path, make, key):
    images = [image_sample(seed, grid=make is qwen2_vl) for seed in range(3)]
    dataset = MixedPackedDataloader([random_samples([9, 12, 5, 14]), images], [1, 1], 24)
    trainer = PackTrainer(make(), arguments(tmp_path, gradient_checkpointing=True), train_dataset=dataset)
    trainer.train()
    steps = [[typed(sample, key) for sample in pack] for pack in dataset]
    assert_close(trainer.model.state_dict(), trained_sample_by_sample(steps, model=make()), atol=1e-4, rtol=1e-4)


def test_a_mixture_of_experts_keeps_its_balancing_loss(tmp_path):
    dataset, model = nine_packs(), causal("mixtral")
    outputs = model(**PackCollator()([dataset[0]]))
    assert outputs.aux_loss > 0.1
    trainer = PackTrainer(model, arguments(tmp_path, max_steps=1), train_dataset=dataset)
    assert trainer.train().training_loss == pytest.approx(outputs.loss.item(), rel=1e-5)


@pytest.mark.parametrize("max_length", [16, 40])
def test_eval_loss_is_the_mean_over_tokens_however_they_are_packed(tmp_path, max_length):
    dataset, model = two_sources(max_length), llama()
    args = arguments(tmp_path, dataloader_drop_last=True, per_device_eval_batch_size=16)
    trainer = PackTrainer(model, args, eval_dataset={"held": dataset})
    sources = {"": [*dataset.datasets[0], *dataset.datasets[1]]}
    sources |= {f"_{name}": source for name, source in zip(dataset.source_names, dataset.datasets, strict=True)}
    metrics = trainer.evaluate()
    for name, samples in sources.items():
        assert metrics[f"eval_held_loss{name}"] == pytest.approx(loss_alone(model, samples).item(), rel=1e-5)
    assert trainer.evaluate(list(map(list, dataset)))["eval_loss"] == pytest.approx(metrics["eval_held_loss"])


def test_persistent_workers_evaluate_the_dataset_that_is_given(tmp_path):
    args = arguments(tmp_path, dataloader_num_workers=1, dataloader_persistent_workers=True)
    trainer = PackTrainer(llama(), args, eval_dataset=two_sources())
    for given in None, nine_packs(), None:
        samples = [sample for pack in given or two_sources() for sample in pack]
        assert trainer.evaluate(given)["eval_loss"] == pytest.approx(loss_alone(llama(), samples).item(), rel=1e-5)


def test_each_sources_training_loss_is_logged_without_that_of_evaluation(tmp_path):
    dataset = two_sources()
    args = arguments(tmp_path, learning_rate=0, logging_steps=2, eval_strategy="steps", eval_steps=1)
    trainer = PackTrainer(llama(), args, train_dataset=dataset, eval_dataset=nine_packs())
    trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert len(logs) == len(dataset) // 2
    for step, entry in enumerate(logs):
        pairs = dataset.plan[2 * step] + dataset.plan[2 * step + 1]
        for number, name in enumerate(dataset.source_names):
            samples = [dataset.datasets[number][index] for source, index in pairs if source == number]
            expected = pytest.approx(loss_alone(llama(), samples).item(), rel=1e-5) if samples else None
            assert entry.get(f"loss_{name}") == expected


def run(folder, dataset, size, resume=None, *, allow_changed_data=False, **options):
    args = arguments(folder, save_strategy="steps", save_steps=1, **options)
    trainer = PackTrainer(llama(), args, None, dataset, global_batch_size=size, allow_changed_data=allow_changed_data)
    trainer.train(resume)
    return trainer.model.state_dict()


@pytest.mark.parametrize("size", [2, 3, 1])
def test_a_resume_goes_on_at_the_next_pack_whatever_the_batch_size(tmp_path, size):
    packs = list(nine_packs())
    run(tmp_path, nine_packs(), 2, max_steps=2)
    expected = trained_sample_by_sample(steps_of(packs[:4], 2) + steps_of(packs[4:], size))
    assert_close(run(tmp_path, nine_packs(), size, True), expected)


def test_a_finished_run_goes_on_with_a_stage_appended(tmp_path):
    first, longer = two_sources(), two_sources(epochs=[[1, 1], [1, 1]])
    assert len(first) % 4
    run(tmp_path, first, 4)
    expected = trained_sample_by_sample(steps_of(first) + steps_of(list(longer)[len(first) :]))
    assert_close(run(tmp_path, longer, 4, True), expected)
    last = max(tmp_path.glob("checkpoint-*"))
    assert json.loads((last / "packplan.json").read_text())["consumed_packs"] == len(longer)


def test_a_resume_on_a_continued_plan_trains_on_every_sample_once(tmp_path):
    samples = random_samples([5 + number % 7 for number in range(24)])
    before = MixedPackedDataloader([samples[:20]], [1], 24)
    run(tmp_path, before, 2, max_steps=2)
    after = MixedPackedDataloader([samples], [1], 24, continue_from=(before.plan, 4))
    assert sorted(after.plan.indices) == list(range(24))
    expected = trained_sample_by_sample(steps_of(list(before)[:4] + list(after)[4:], 2))
    assert_close(run(tmp_path, after, 2, True), expected)


def test_a_resume_on_changed_data_is_refused_unless_allowed(tmp_path):
    samples = random_samples([5 + number % 7 for number in range(21)])
    before, after = (MixedPackedDataloader([rows], [1], 24) for rows in (samples[:20], samples))
    run(tmp_path, before, 2, max_steps=2)
    checkpoint = tmp_path / "checkpoint-2"
    with pytest.raises(ValueError, match=r"21 samples, not 20.*allow_changed_data"):
        run(tmp_path, after, 2, str(checkpoint))
    expected = trained_sample_by_sample(steps_of(list(before)[:4] + list(after)[4:], 2))
    assert_close(run(tmp_path, after, 2, str(checkpoint), allow_changed_data=True), expected)
    (checkpoint / "packplan.json").unlink()
    with pytest.raises(ValueError, match="nothing says which data"):
        run(tmp_path, before, 2, str(checkpoint))


def test_a_model_that_leaks_is_refused_unless_told_otherwise(tmp_path):
    with pytest.warns(UserWarning, match="keeps its eager"), pytest.raises(ValueError, match="does not keep packed"):
        PackTrainer(causal("bloom"), arguments(tmp_path), train_dataset=nine_packs())
    with pytest.raises(ValueError, match="does not keep packed"):
        PackTrainer(llama(), arguments(tmp_path), leaking, nine_packs(), packed_attention=False)
    trainer = PackTrainer(
        llama(), arguments(tmp_path), leaking, nine_packs(), packed_attention=False, check_isolation=False
    )
    assert trainer.model.config._attn_implementation == "sdpa"


def test_a_model_that_leaks_trains_on_a_plan_of_single_samples(tmp_path):
    dataset = two_sources(max_samples=1)
    trainer = PackTrainer(causal("bloom"), arguments(tmp_path), train_dataset=dataset, global_batch_size=STEP)
    trainer.train()
    assert_close(trainer.model.state_dict(), trained_sample_by_sample(steps_of(dataset), model=causal("bloom")))


def test_preference_pairs_need_a_loss_of_ones_own(tmp_path):
    class Preferring(PackTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            chosen, rejected = sequence_logprobs(model(**inputs).logits, inputs).view(-1, 2).T
            return -torch.nn.functional.logsigmoid(chosen - rejected).sum() / kwargs["num_items_in_batch"]

    pairs = [{"sequences": random_samples([length, 7], seed=length)} for length in (5, 3, 14, 4, 12)]
    dataset = MixedPackedDataloader([pairs], [1], 24)
    with pytest.raises(ValueError, match=r"the rejected too.*override compute_loss"):
        PackTrainer(llama(), arguments(tmp_path), train_dataset=dataset).train()
    collator = PackCollator(loss_weighting="sample")
    trainer = Preferring(llama(), arguments(tmp_path), collator, dataset, global_batch_size=len(dataset))
    trainer.train()
    model, batch = llama(), collator([pairs])
    trainer.compute_loss(model, batch, num_items_in_batch=len(pairs)).backward()
    stepped = [each - trainer.args.learning_rate * each.grad for each in model.parameters()]
    torch.testing.assert_close(list(trainer.model.parameters()), stepped, atol=2e-5, rtol=1e-4)


def leaking(packs):
    return PackCollator()(packs) | {"use_cache": True}


def test_a_model_from_model_init_is_switched_too(tmp_path):
    trainer = PackTrainer(args=arguments(tmp_path, max_steps=1), train_dataset=nine_packs(), model_init=lambda: llama())
    trainer.train()
    assert trainer.model.config._attn_implementation == "packed_sdpa"


@pytest.mark.parametrize(
    ("settings", "options", "told"),
    [
        ({"num_train_epochs": 2}, {}, "set the epochs in the plan"),
        ({"label_smoothing_factor": 0.1}, {}, "does not smooth labels"),
        ({"max_steps": 10}, {}, "the plan lasts 9 steps"),
        ({"ignore_data_skip": True}, {}, "ignore_data_skip would change"),
        ({"accelerator_config": {"split_batches": True}}, {}, "split_batches would cut"),
        ({"gradient_accumulation_steps": 2}, {"global_batch_size": 3}, "only one of the two"),
        ({"per_device_train_batch_size": 2}, {"global_batch_size": 3}, "give a multiple of 2"),
        ({}, {"train_dataset": [[{"input_ids": [1]}]]}, "give a MixedPackedDataloader"),
        ({}, {"compute_loss_func": print}, "override compute_loss"),
    ],
)
def test_mistakes_are_named(tmp_path, settings, options, told):
    with pytest.raises(ValueError, match=told):
        PackTrainer(llama(), arguments(tmp_path, **settings), **{"train_dataset": nine_packs()} | options).train()


def test_rows_cut_among_ranks_are_refused(tmp_path):
    for parallelism, told in [
        (ParallelismConfig(cp_size=2), "context parallelism drops the attention mask"),
        (ParallelismConfig(sp_size=2), "computes a loss of its own"),
    ]:
        with pytest.raises(ValueError, match=told):
            PackTrainer(llama(), arguments(tmp_path, parallelism_config=parallelism))


def test_a_plain_trainer_is_refused_under_context_parallelism(tmp_path, monkeypatch):
    trainer = Trainer(llama(), arguments(tmp_path), PackCollator(), nine_packs())
    loader = trainer.get_train_dataloader()
    assert AcceleratorState().parallelism_config is None  # Fails if accelerate renames it.
    monkeypatch.setitem(AcceleratorState._shared_state, "parallelism_config", ParallelismConfig(cp_size=2))
    with pytest.raises(ValueError, match="context parallelism drops"):
        next(iter(loader))
    monkeypatch.setenv("PARALLELISM_CONFIG_CP_SIZE", "2")
    assert ParallelismConfig().cp_size == 2
    with pytest.raises(ValueError, match="context parallelism drops"):
        trainer_arguments(nine_packs())


@pytest.mark.parametrize("kind", [TrainingArguments, SFTConfig])
def test_three_epochs_written_out_are_told_from_the_default(tmp_path, kind):
    def parsed(*flags):
        return HfArgumentParser(kind).parse_args_into_dataclasses(["--use_cpu", "--bf16", "false", *flags])[0]

    def made(**options):
        return kind(str(tmp_path), **DESCENT, bf16=False, **options)

    for written in made(num_train_epochs=3), made(num_train_epochs=3.0), parsed("--num_train_epochs", "3"):
        with pytest.raises(ValueError, match=r"num_train_epochs is 3,.*set it to 1"):
            PackTrainer(llama(), written, train_dataset=nine_packs())
    for unset in parsed(), copy.deepcopy(made()), dataclasses.replace(made(), seed=1):
        assert PackTrainer(llama(), unset, train_dataset=nine_packs()).args.num_train_epochs == 1
    thrice = two_sources(epochs=[3, 3])
    trainer = PackTrainer(llama(), made(num_train_epochs=1), train_dataset=thrice, global_batch_size=len(thrice))
    assert trainer.train().global_step == 1
    assert PackTrainer(llama(), made(num_train_epochs=3, max_steps=2), None, thrice).train().global_step == 2


def test_under_autocast_the_check_allows_for_its_rounding(tmp_path):
    trainer = PackTrainer(llama(), arguments(tmp_path, bf16=True, max_steps=1), train_dataset=nine_packs())
    assert torch.isfinite(torch.tensor(trainer.train().training_loss))


def test_the_step_that_runs_is_told_at_the_start(tmp_path, capsys):
    PackTrainer(llama(), arguments(tmp_path, per_device_train_batch_size=8, max_steps=1), None, nine_packs()).train()
    told = capsys.readouterr().err
    assert "9 packs, 139 tokens, 9 steps of 1 pack of 16 positions. max_steps ends the run after 1." in told
    assert "per_device_train_batch_size of 8 is read as 1" in told
    args = arguments(tmp_path, per_device_train_batch_size=8, max_steps=1)
    PackTrainer(llama(), args, None, nine_packs(), global_batch_size=1).train()
    assert "is read as 1" not in capsys.readouterr().err


def test_the_best_checkpoint_is_chosen_among_those_evaluated_on_the_same_data(tmp_path):
    def best_after(folder, evaluated, **options):
        settings = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
        args = arguments(folder, **settings, load_best_model_at_end=True, learning_rate=0, **options)
        trainer = PackTrainer(llama(), args, None, nine_packs(), evaluated, global_batch_size=STEP)
        trainer.train(None if options else str(tmp_path / "checkpoint-1"))
        return trainer.state.best_global_step, trainer.state.best_metric

    easy, hard = sorted([two_sources(), nine_packs()], key=lambda each: loss_alone(llama(), steps_of(each, 99)[0]))
    step, loss = best_after(tmp_path, easy, max_steps=1)
    assert best_after(tmp_path / "same", easy) == (step, loss)
    step, higher = best_after(tmp_path / "other", hard)
    assert step == 2 and higher > loss


def test_the_training_split_is_no_evaluation_data(tmp_path, request):
    recipe = request.config.rootpath / "examples/tutorial.yaml"
    train, forgotten = (MixedPackedDataloader.from_recipe(recipe) for _ in range(2))
    model = causal("llama", vocab_size=512)
    for evaluated in forgotten, {"held": forgotten}:
        with pytest.raises(ValueError, match=r'training split.*split="validation"'):
            PackTrainer(model, arguments(tmp_path), None, train, evaluated)
    PackTrainer(model, arguments(tmp_path), None, train, MixedPackedDataloader.from_recipe(recipe, "validation"))


@pytest.mark.parametrize(
    ("collator", "told"),
    [
        (default_data_collator, "default_data_collator .*Leave data_collator out"),
        (DataCollatorWithFlattening(), "DataCollatorWithFlattening cannot collate packs"),
        (PackCollator("megatron"), "PackCollator for transformers"),
        (nine_packs(), "the third argument, is a MixedPackedDataloader"),
    ],
)
def test_a_wrong_collator_is_named(tmp_path, collator, told):
    with pytest.raises(ValueError, match=told):
        PackTrainer(llama(), arguments(tmp_path), collator, nine_packs())


def test_only_those_who_ask_for_logits_get_them(tmp_path):
    class Asking(PackTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            assert outputs.logits.shape == (*inputs["input_ids"].shape, VOCAB)
            return (loss, outputs) if return_outputs else loss

    def width(prediction):
        return {"width": prediction.predictions.shape[-1]}

    model, dataset, widths = llama(), nine_packs(), []
    trainer = PackTrainer(model, arguments(tmp_path, learning_rate=0), None, dataset, dataset)
    packed_loss(model, PackCollator()([dataset[0]]))
    model.lm_head.register_forward_hook(lambda module, inputs, output: widths.append(output.shape[-1]))
    trainer.train()
    loss = pytest.approx(trainer.evaluate()["eval_loss"])
    assert set(widths) == {1}
    assert trainer.predict(dataset).predictions.shape[::2] == (9, VOCAB)
    metrics = PackTrainer(model, arguments(tmp_path), None, None, dataset, compute_metrics=width).evaluate()
    assert (metrics["eval_width"], metrics["eval_loss"]) == (VOCAB, loss)
    assert Asking(model, arguments(tmp_path), None, None, dataset).evaluate()["eval_loss"] == loss


def test_a_model_is_checked_again_once_liger_has_changed_it(tmp_path, monkeypatch):
    """Liger's kernels need a GPU, so this stands in for them with a change that leaks."""

    def patch(model, config):
        model.model.norm.register_forward_hook(lambda module, inputs, output: output.cumsum(dim=1))

    if "apply_liger_kernel" not in Trainer.train.__code__.co_names:
        pytest.skip("this release applies Liger before any check")
    monkeypatch.setattr("transformers.trainer.apply_liger_kernel", patch)
    trainer = PackTrainer(llama(), arguments(tmp_path, use_liger_kernel=True), None, nine_packs(), two_sources())
    assert trainer.evaluate()["eval_loss"] > 0
    with pytest.raises(ValueError, match="does not keep packed"):
        trainer.train()
