"""Planning with share_prefixes, against a plain count of the distinct prefixes in each pack."""

import random
from collections import Counter

import numpy as np
import pytest

from packing import MixedPackedDataloader, pack_for_ranks
from packing.cli import main
from packing.plan import pack_costs, replan
from packing.recipe import Recipe, plan_split
from tests.recipe.conftest import project  # noqa: F401

CHATS = {"chat_template": "chatml", "max_length": 512}


def sequences(samples):
    return [tuple(map(int, each["input_ids"])) for sample in samples for each in sample.get("sequences", [sample])]


def prefixes(samples):
    return {ids[:stop] for ids in sequences(samples) for stop in range(1, len(ids) + 1)}


def sequence(prompt, answer):
    return {"input_ids": prompt + answer, "loss_mask": [0] * len(prompt) + [1] * len(answer)}


def rollouts(seed, prompts=30):
    """Single answers and pairs, of few tokens so that answers begin alike too. No two prompts do."""
    chance, samples = random.Random(seed), []
    for number in range(prompts):
        prompt = [100 + number] * chance.randint(2, 20)
        for _ in range(chance.choice([1, 2, 8])):
            own = [sequence(prompt, chance.choices([1, 2], k=chance.randint(1, 12))) for _ in range(2)]
            samples.append({"sequences": own} if number % 4 == 0 else own[0])
    return chance.sample(samples, len(samples))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"strategy": "steady", "mixing": "exact", "multiple_of": 4},
        {"strategy": "steady", "max_samples": 3, "oversize_policy": "drop"},
        {"strategy": "best_fit", "oversize_policy": "drop"},
    ],
)
@pytest.mark.parametrize("epochs", [[1, 1], [0.4, 2.5], [[0.5, 1], [1, 0.5]]])
@pytest.mark.parametrize("max_length", [24, 64])
def test_every_tree_fits_and_the_draws_are_those_without_sharing(options, epochs, max_length):
    datasets = [rollouts(0), rollouts(1)]
    dataset = MixedPackedDataloader(datasets, epochs, max_length, share_prefixes=True, **options)
    plan, flat = dataset.plan, MixedPackedDataloader(datasets, epochs, max_length, **options).plan
    assert Counter(plan.piece_order) == Counter(flat.piece_order) and len(plan) % options.get("multiple_of", 1) == 0
    assert len(plan.dropped) <= len(flat.dropped)
    for number, pack in enumerate(dataset):
        planned = plan.samples(number, number + 1)
        assert len(prefixes(pack)) <= planned.lengths.sum() and (planned.lengths.sum() <= max_length or len(pack) == 1)
        assert planned.tokens.sum() == sum(map(len, sequences(pack))) and len(pack) <= options.get("max_samples", 99)
    assert plan.lengths.sum() < 0.85 * plan.samples().tokens.sum()
    assert epochs != [1, 1] or replan(plan) == plan


def test_a_prompts_rollouts_stand_together_and_cost_what_their_tree_does():
    samples = [each for each in rollouts(2) if "sequences" not in each]
    dataset = MixedPackedDataloader([samples], [1], 128, share_prefixes=True)
    assert dataset.plan.lengths.sum() == len(prefixes(samples))
    attention = [sum(2 * len(each) - 1 for each in prefixes(pack)) for pack in dataset]
    assert pack_costs(dataset.plan, hidden_size=1) == pytest.approx(
        [len(prefixes(pack)) + each / 6 for pack, each in zip(dataset, attention, strict=True)]
    )


def test_a_system_prompt_gathers_nothing():
    samples = [sequence([7] * 10 + [100 + n], [1]) for n in range(50)]
    shared, flat = (MixedPackedDataloader([samples], [1], 64, share_prefixes=each) for each in (True, False))
    assert list(shared.plan) == list(flat.plan)


def pairs(count):
    return [{"prompt": f"{n}: " + "q" * 60, "chosen": "good", "rejected": "bad"} for n in range(count)]


def test_a_recipe_shares_without_tokenizing_and_can_be_switched_in_a_run(project):  # noqa: F811
    project.write_rows("a", pairs(120))
    source = {"path": "a.jsonl", "task": "preference"}
    flat = project.build("flat", source, **CHATS)
    stores = set((project.root / "cache/stores").iterdir())
    shared = project.build("shared", source, share_prefixes=True, continue_from={"plan": "flat", "packs": 4}, **CHATS)
    assert set((project.root / "cache/stores").iterdir()) == stores
    assert list(shared.plan)[:4] == list(flat.plan)[:4] and sorted(shared.plan.indices) == list(range(120))
    assert len(shared) < 0.7 * len(flat) and all(len(prefixes(pack)) <= pack.max_length == 512 for pack in shared)
    assert main(["verify", str(project.root / "shared")]) == 0
    assert list(shared.lasting(2 * len(shared)).plan)[: len(shared)] == list(shared.plan)
    facts = [each.plan.provenance.sources[0].prefixes for each in (flat, shared)]
    assert (
        facts[0]
        == facts[1]
        == {"flat": flat.plan.totals.tokens, "shared": sum(len(prefixes([s])) for p in flat for s in p)}
    )
    again = project.serve(source, share_prefixes=True, continue_from={"plan": "shared", "packs": 10}, **CHATS)
    assert list(again.plan)[:10] == list(shared.plan)[:10]
    assert len(project.serve(source, share_prefixes=True, total_packs=40, **CHATS)) == 40


def test_what_sharing_would_save_is_estimated_for_a_large_source(project):  # noqa: F811
    project.write_rows("a", pairs(1000) * 3)
    recipes = (
        project.recipe({"path": "a.jsonl", "task": "preference"}, share_prefixes=on, **CHATS) for on in (False, True)
    )
    off, on = (plan_split(Recipe.load(each), insights=True).plan.provenance.sources[0].prefixes for each in recipes)
    assert off == pytest.approx(on, rel=0.02) and on["shared"] < on["flat"] / 3


def test_the_samples_of_one_chat_form_one_tree(project):  # noqa: F811
    template = (
        "{% for m in messages %}<{{ m.role }}>{% if loop.last and m.reasoning_content %}({{ m.reasoning_content }})"
        "{% endif %}{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    answer = {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}
    project.write_rows("a", [{"messages": [{"role": "user", "content": f"{n} is it?"}, answer] * 3} for n in range(20)])
    dataset = project.serve("a", chat_template=template, max_length=256, share_prefixes=True)
    assert len(dataset.plan.indices) == 60 and dataset.plan.lengths.sum() < 0.7 * dataset.plan.samples().tokens.sum()
    assert all(set(Counter(index // 3 for _, index in pack).values()) == {3} for pack in dataset.plan)


def test_sides_with_different_images_share_nothing(project):  # noqa: F811
    from PIL import Image

    for name in "red", "blue":
        Image.new("RGB", (4, 4), name).save(project.root / f"{name}.png")
    rows = [
        {"prompt": "What is it?", "completion": "A square.", "image": f"{name}.png"} for name in ("red", "blue", "red")
    ]
    project.write_rows("a", rows)
    plan = project.serve("a", image_tokens=4, share_prefixes=True, **CHATS).plan
    assert sorted(plan.lengths / plan.samples().tokens) == [0, 1, 1]


@pytest.mark.parametrize("ranks", [1, 2, 8, 40])
def test_pack_for_ranks_counts_trees_and_evens_them_out(ranks):
    samples = rollouts(3)
    result = pack_for_ranks(samples, 96, ranks, share_prefixes=True, hidden_size=10**6)
    assert sorted(result.order) == list(range(len(samples))) and len(set(map(len, result.packs))) == 1
    sizes = np.array([[len(prefixes([samples[i] for i in pack])) for pack in packs] for packs in result.packs])
    assert sizes.min() > 0 and sizes.max() <= 96 and (sizes.sum(axis=1) <= result.costs).all()
    if ranks <= 8:
        assert result.costs.max() < 1.05 * result.costs.mean()
        assert result.costs.sum() < 0.7 * sum(map(len, sequences(samples)))


def test_what_cannot_share_is_refused():
    with pytest.raises(ValueError, match="align=8"):
        MixedPackedDataloader([rollouts(0)], [1], 64, share_prefixes=True, align=8)
    with pytest.raises(ValueError, match="needs each sample's token ids"):
        pack_for_ranks([5, 7], 64, 1, share_prefixes=True)
    with pytest.raises(ValueError, match="only 2 samples"):
        pack_for_ranks([[1, 2], [1, 3]], 64, 4, share_prefixes=True)
