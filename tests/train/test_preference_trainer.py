"""PreferenceTrainer takes the steps that TRL's trainers take on the same samples, however they are packed."""

import copy
import gc
import json
import runpy
import sys
import weakref

import datasets
import peft
import pytest
import torch
import trl
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, LlamaConfig
from trl.experimental import cpo, orpo

from packing import MixedPackedDataloader, PackCollator, PreferenceTrainer
from tests.collate.tiny_models import TEXT, build
from tests.train.architectures import causal, image_sample, llava
from tests.train.trainer_runs import DESCENT, arguments, labelled_rows, some_pairs

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
WORDS = [("Sky?", " blue", " a cat"), ("One and one?", " two", " eleven or so"), ("Hi", " hello there", " no")]
PAIRS = [{"prompt": prompt, "chosen": good, "rejected": bad} for prompt, good, bad in WORDS]


def model_of(seed=0):
    """Models of other seeds are near each other, as a policy and its reference are."""
    model, generator = causal("llama", vocab_size=300), torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn(weight.shape, generator=generator)
    return model


def scorer():
    config = LlamaConfig(**TEXT | {"vocab_size": 300, "num_labels": 1})
    return build(config, kind=AutoModelForSequenceClassification)


@pytest.fixture(scope="module")
def tokenizer(request):
    found = MixedPackedDataloader.from_recipe(request.config.rootpath / "examples/preferences.yaml").processing_class
    found.pad_token, found.bos_token = "<|im_start|>", None
    return found


def sequence(tokenizer, prompt, answer):
    prompt, answer = tokenizer.encode(prompt), [*tokenizer.encode(answer), tokenizer.eos_token_id]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def pairs_for(tokenizer, rows=PAIRS):
    sides = ("chosen", "rejected")
    return [row | {"sequences": [sequence(tokenizer, row["prompt"], row[side]) for side in sides]} for row in rows]


def step_of(trainer):
    """The loss of a run of one step, and the weights after it."""
    return trainer.train().training_loss, trainer.model.state_dict()


def ours(folder, model, samples, max_length=48, **options):
    dataset = MixedPackedDataloader([samples], [1], max_length)
    return PreferenceTrainer(model, arguments(folder), None, dataset, global_batch_size=len(dataset), **options)


def theirs(kind, config, folder, tokenizer, model, rows=PAIRS, models=None, **settings):
    settings |= {"bf16": False, "gradient_checkpointing": False, "max_steps": 1, "report_to": []}
    args = config(str(folder), **DESCENT, per_device_train_batch_size=len(rows), **settings)
    data = datasets.Dataset.from_list(rows)
    return kind(model=model, args=args, train_dataset=data, processing_class=tokenizer, **models or {})


@pytest.mark.parametrize(("loss", "name"), [("dpo", "sigmoid"), ("ipo", "ipo")])
def test_dpo_and_ipo_are_trls(tmp_path, tokenizer, loss, name):
    settings = {"models": {"ref_model": model_of(1)}, "loss_type": [name], "beta": 0.3}
    expected = step_of(theirs(trl.DPOTrainer, trl.DPOConfig, tmp_path, tokenizer, model_of(), **settings))
    trainer = ours(tmp_path, model_of(), pairs_for(tokenizer), loss=loss, beta=0.3, reference=model_of(1))
    assert_close(step_of(trainer), expected, **CLOSE)


def test_simpo_is_trls(tmp_path, tokenizer):
    settings = {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 2.0, "remove_unused_columns": False}
    expected = step_of(theirs(cpo.CPOTrainer, cpo.CPOConfig, tmp_path, tokenizer, model_of(), **settings))
    assert_close(step_of(ours(tmp_path, model_of(), pairs_for(tokenizer), loss="simpo", beta=2)), expected, **CLOSE)


def test_orpo_is_trls_but_learns_no_prompt(tmp_path, tokenizer):
    class AnswersOnly(orpo.ORPOTrainer):
        def concatenated_forward(self, model, batch):
            chosen, *others, _ = super().concatenated_forward(model, batch)
            return chosen, *others, -chosen.mean()

    expected = step_of(
        theirs(AnswersOnly, orpo.ORPOConfig, tmp_path, tokenizer, model_of(), remove_unused_columns=False)
    )
    assert_close(step_of(ours(tmp_path, model_of(), pairs_for(tokenizer), loss="orpo")), expected, **CLOSE)


def test_kto_is_trls(tmp_path, tokenizer):
    rows = [{"prompt": prompt, "completion": good, "label": prompt == "Sky?"} for prompt, good, _ in WORDS[:2]]
    samples, divergences = [row | sequence(tokenizer, row["prompt"], row["completion"]) for row in rows], []
    for policy, reference in (0, 1), (1, 0):  # The estimate is cut off at 0 one way round.
        models = {"ref_model": model_of(reference)}
        expected = step_of(theirs(trl.KTOTrainer, trl.KTOConfig, tmp_path, tokenizer, model_of(policy), rows, models))
        trainer = ours(tmp_path, model_of(policy), samples, 20, loss="kto", reference=model_of(reference))
        assert_close(step_of(trainer), expected, **CLOSE)
        divergences.append(trainer._divergence)
    assert min(divergences) == 0 < max(divergences)


def test_a_reward_model_with_margins_is_trls(tmp_path, tokenizer):
    rows = [row | {"margin": 0.5 * number} for number, row in enumerate(PAIRS)]
    expected = step_of(theirs(trl.RewardTrainer, trl.RewardConfig, tmp_path, tokenizer, scorer(), rows))
    assert_close(step_of(ours(tmp_path, scorer(), pairs_for(tokenizer, rows), loss="reward")), expected, **CLOSE)


def test_a_saved_reward_model_scores_a_chat_as_it_was_trained_to(tmp_path):
    row = {"prompt": [{"role": "user", "content": "Hi"}]}
    row |= {side: [{"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    recipe = {"tokenizer": "bytes", "max_length": 128, "task": "preference", "sources": [str(tmp_path / "a.jsonl")]}
    dataset = MixedPackedDataloader.from_recipe(recipe)
    trainer = PreferenceTrainer(scorer(), arguments(tmp_path), None, dataset, loss="reward")
    trainer.train()
    trainer.save_model(tmp_path / "model")
    saved, render = (
        type(trainer.model).from_pretrained(tmp_path / "model"),
        trainer.processing_class.apply_chat_template,
    )
    chosen, rejected = (
        saved(**render(row["prompt"] + row[side], return_tensors="pt")).logits.item() for side in ("chosen", "rejected")
    )
    assert trainer.evaluate(dataset)["eval_margin_a"] == pytest.approx(chosen - rejected, rel=1e-4)


@pytest.mark.parametrize(("loss", "samples"), [("dpo", some_pairs()), ("kto", labelled_rows())])
def test_packing_changes_nothing(tmp_path, loss, samples):
    one, other = (ours(tmp_path, model_of(1), samples, length, loss=loss, reference=model_of()) for length in (26, 200))
    assert len(one.train_dataset) > len(other.train_dataset) == 1
    assert_close(step_of(one), step_of(other), **CLOSE)


@pytest.mark.filterwarnings("error:a pack does not say")
@pytest.mark.parametrize("loss", ["dpo", "orpo", "kto", "reward"])
def test_a_plan_that_shares_prefixes_takes_the_same_step_in_fewer_packs(tmp_path, tokenizer, loss):
    samples = pairs_for(tokenizer, [row | {"prompt": 4 * row["prompt"]} for row in PAIRS])
    if loss == "kto":
        samples = [side | {"label": n == 0} for pair in samples for n, side in enumerate(pair["sequences"])]

    def trainer(**options):
        dataset = MixedPackedDataloader([samples], [1], 128, **options)
        model, more = (scorer(), {}) if loss == "reward" else (model_of(1), {"reference": model_of()})
        options = {"loss": loss, "global_batch_size": len(dataset), **(more if loss != "orpo" else {})}
        return PreferenceTrainer(model, arguments(tmp_path), None, dataset, **options)

    shared, flat = trainer(share_prefixes=True), trainer()
    assert len(shared.train_dataset) < len(flat.train_dataset)
    assert_close(step_of(shared), step_of(flat), **CLOSE)


def run(folder, model, resume=None, samples=None, epochs=(2,), **settings):
    options = {name: settings.pop(name) for name in ("reference", "loss") if name in settings}
    dataset = MixedPackedDataloader([samples or some_pairs()], list(epochs), 48)
    args = arguments(folder, save_strategy="steps", save_steps=2, **settings)
    trainer = PreferenceTrainer(model, args, None, dataset, **options)
    trainer.train(resume and str(folder / resume))
    return trainer


def test_the_reference_is_the_model_as_training_starts_and_no_copy_stays(tmp_path):
    reference = model_of()
    alive, trainer = weakref.ref(reference), run(tmp_path, model_of(), reference=reference)
    del reference
    gc.collect()
    assert alive() is None
    assert_close(run(tmp_path, model_of()).model.state_dict(), trainer.model.state_dict())
    with pytest.raises(ValueError, match="no longer the reference"):
        trainer.evaluate([some_pairs(seed=50)])


def test_with_lora_the_reference_is_the_model_without_its_adapter(tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, lora_dropout=0.5)
    adapted = peft.get_peft_model(model_of(), config)
    expected = run(tmp_path, copy.deepcopy(adapted), reference=model_of()).model.state_dict()
    assert_close(run(tmp_path, adapted, seed=1).model.state_dict(), expected)


def test_a_resumed_run_has_the_true_reference(tmp_path):
    expected = run(tmp_path, model_of()).model.state_dict()
    from_checkpoint = type(model_of()).from_pretrained(tmp_path / "checkpoint-2")
    assert_close(run(tmp_path, from_checkpoint, "checkpoint-2").model.state_dict(), expected)


def test_new_samples_on_a_resume_need_the_model_that_the_run_started_from(tmp_path):
    expected = run(tmp_path / "whole", model_of()).model.state_dict()
    run(tmp_path, model_of(), max_steps=2)
    with pytest.raises(ValueError, match=r"reference=\(the model that the run started from\)"):
        run(tmp_path, model_of(1), "checkpoint-2")
    assert_close(run(tmp_path, model_of(1), "checkpoint-2", reference=model_of()).model.state_dict(), expected)
    assert_close(run(tmp_path, model_of(), "checkpoint-2").model.state_dict(), expected)


def test_the_same_words_about_other_images_have_their_own_reference(tmp_path):
    answers = [image_sample(seed) for seed in (0, 1)]
    pixels = [image_sample(seed)["pixel_values"] for seed in (2, 3)]
    samples = [{"sequences": [answer | {"pixel_values": each} for answer in answers]} for each in pixels]
    trainer = ours(tmp_path, llava(), samples, 16)
    assert trainer.evaluate(trainer.train_dataset)["eval_margin"] == pytest.approx(0, abs=1e-6)


def test_a_loss_of_ones_own_and_the_figures_of_each_source(tmp_path):
    def by_length(scores):
        return scores.policy[:, 0] * 0 + scores.tokens[:, 0] * scores.kept["gain"]

    sources = [[pair | {"gain": gain} for pair in some_pairs(seed=gain)] for gain in (1, 3)]
    dataset = MixedPackedDataloader(sources, [1, 1], 48, names=["a", "b"])
    args = arguments(tmp_path, logging_steps=1, learning_rate=0)
    options = {"loss": by_length, "reference": model_of(1), "global_batch_size": len(dataset)}
    trainer = PreferenceTrainer(model_of(), args, None, dataset, dataset, **options)
    trainer.train()
    logged, metrics = trainer.state.log_history[0], trainer.evaluate()

    def ratio(sequence):
        inputs = {key: torch.tensor([value]) for key, value in sequence.items()}
        return (model_of(1)(**inputs).loss - model_of()(**inputs).loss).item() * (inputs["labels"] != -100).sum().item()

    for name, source in zip("ab", sources, strict=True):
        leads = torch.tensor([ratio(pair["sequences"][0]) - ratio(pair["sequences"][1]) for pair in source])
        tokens = [sum(label != -100 for label in pair["sequences"][0]["labels"]) * pair["gain"] for pair in source]
        expected = {
            "loss": sum(tokens) / len(tokens),
            "margin": 0.1 * leads.mean(),
            "accuracy": (leads > 0).float().mean(),
        }
        for figure, value in expected.items():
            assert (
                logged[f"{figure}_{name}"] == metrics[f"eval_{figure}_{name}"] == pytest.approx(float(value), abs=1e-4)
            )


@pytest.mark.parametrize(
    ("model", "samples", "options", "told"),
    [
        (model_of, labelled_rows(), {}, "one has 1. For pairs, give every source `task: preference`"),
        (model_of, some_pairs(), {"loss": "kto"}, "takes samples of 1 sequence, and one has 2"),
        (model_of, [pair["sequences"][0] for pair in some_pairs()], {"loss": "kto"}, "keep: .label"),
        (model_of, some_pairs(), {"loss": "reward"}, "needs a score head"),
        (scorer, some_pairs(), {}, 'set loss="reward"'),
        (model_of, some_pairs(), {"loss": "simpo", "reference": model_of()}, "has no reference"),
        (model_of, some_pairs(), {"loss": "dop"}, "dpo"),
        (model_of, some_pairs(), {"loss": lambda scores: scores.policy.mean()}, "one loss for each"),
    ],
)
def test_mistakes_are_named(tmp_path, model, samples, options, told):
    with pytest.raises(ValueError, match=told):
        ours(tmp_path, model(), samples, **options).train()


def test_loss_weights_are_not_ignored(tmp_path):
    dataset = MixedPackedDataloader([some_pairs()], [1], 48)
    with pytest.raises(ValueError, match="has loss weights"):
        PreferenceTrainer(model_of(), arguments(tmp_path), PackCollator(loss_weighting="sample"), dataset)


def test_the_example_learns_from_a_recipe_that_holds_pairs_out(tmp_path, request, monkeypatch, capsys):
    examples = request.config.rootpath / "examples"
    recipe = (examples / "preferences.yaml").read_text().replace("data/", f"{examples}/data/")
    (tmp_path / "mix.yaml").write_text(f"{recipe}validation: 0.5\n")
    monkeypatch.setattr(sys, "argv", ["dpo.py", str(tmp_path / "mix.yaml")])
    runpy.run_path(str(examples / "dpo.py"), run_name="__main__")
    assert float(capsys.readouterr().out.partition("loss 0.693 -> ")[2].split()[0]) < 0.69
