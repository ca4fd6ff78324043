"""Small runs of a Trainer, and the same steps taken sample by sample."""

from functools import partial

from transformers import AutoModelForSequenceClassification, LlamaConfig, Trainer, TrainingArguments

from packing import MixedPackedDataloader, PackCollator, PreferenceTrainer, trainer_arguments
from tests.collate.tiny_models import TEXT, build, llama, loss_alone, random_samples

LEARNING_RATE = 0.1
STEP = 4
# Plain gradient descent, so that the weights show any fault in the order or the scale.
DESCENT = {
    "optim": "sgd",
    "learning_rate": LEARNING_RATE,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "save_strategy": "no",
    "use_cpu": True,
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}


def arguments(folder, **options):
    return TrainingArguments(str(folder), **DESCENT | options)


def nine_packs(**options):
    samples = random_samples([16, 3, 4, 9, 14, 2, 6, 5, 5, 15, 8, 8, 3, 3, 10, 16, 12])
    return MixedPackedDataloader([samples], [1], 16, dataset_sampling="sequential", **options)


def two_sources(max_length=24, epochs=(1, 1), **options):
    sources = [random_samples([4, 9, 3, 6, 5, 7, 8, 4]), random_samples([16, 12, 14, 11, 15], seed=1)]
    return MixedPackedDataloader(sources, list(epochs), max_length, **options)


def some_pairs(seed=0):
    """The two answers of a pair have one prompt."""
    sides = [random_samples([9, 12, 6, 10, 8, 11, 7], seed), random_samples([7, 6, 12, 9, 10, 5, 8], seed + 1)]

    def after_prompt(number, sample):
        return {"input_ids": [3 + number] * 2 + sample["input_ids"][1:], "labels": [-100, *sample["labels"]]}

    return [{"sequences": [after_prompt(n, each) for each in pair]} for n, pair in enumerate(zip(*sides, strict=True))]


def labelled_rows():
    return [row | {"label": number % 3 > 0} for number, row in enumerate(random_samples([9, 12, 6, 10, 8, 11, 7]))]


def preferring(folder, loss, model=None, **settings):
    """Seven packs in two steps, so that on two ranks the last pass has a stand-in."""
    args = arguments(folder, logging_steps=2, **settings)
    if loss == "reward":
        model = partial(build, LlamaConfig(**TEXT, num_labels=1), kind=AutoModelForSequenceClassification)
    dataset = MixedPackedDataloader([labelled_rows() if loss == "kto" else some_pairs()], [1], 26, max_samples=1)
    trainer = PreferenceTrainer((model or llama)(), args, None, dataset, loss=loss, global_batch_size=STEP)
    trainer.train()
    return trainer


def train(folder, dataset):
    args = arguments(folder, **trainer_arguments(dataset, global_batch_size=STEP))
    trainer = Trainer(llama(), args, PackCollator(), dataset)
    trainer.train()
    return trainer


def steps_of(packs, size=STEP):
    packs = list(packs)
    return [[sample for pack in packs[start : start + size] for sample in pack] for start in range(0, len(packs), size)]


def trained_sample_by_sample(steps, per_sample=False, model=None):
    model = model or llama()
    for samples in steps:
        loss_alone(model, samples, per_sample).backward()
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.data -= LEARNING_RATE * parameter.grad
        model.zero_grad()
    return model.state_dict()
