"""Losses of preference and reinforcement learning on packs, beside the same on padded rows."""

import copy

import datasets
import pytest
import torch
import trl
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, LlamaConfig, PreTrainedTokenizerFast

from packing import MixedPackedDataloader, PackCollator, sequence_logprobs, unpack
from tests.collate.tiny_models import TEXT, VOCAB, build, gradients, llama, random_samples

PADDINGS = pytest.mark.parametrize("options", [{}, {"align": 8, "width": 64}], ids=str)
TEMPLATE = (
    "{% for turn in messages %}{{ 'w3' if turn.role == 'user' else 'w4' }} {{ turn.content }} w2"
    "{{ '' if loop.last else ' ' }}{% endfor %}{% if add_generation_prompt %} w4{% endif %}"
)


def words(first, count):
    """None begins like the special tokens, w1 and w2."""
    return " ".join(f"w{30 + (first + 3 * i) % 34}" for i in range(count))


@pytest.fixture(scope="module")
def trl_result(tmp_path_factory):
    """The recipe for some pairs, the two models, and the loss and gradients that DPOTrainer gives them."""
    folder = tmp_path_factory.mktemp("pairs")
    backend = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="w2", pad_token="w1", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder / "tokenizer")
    pairs = datasets.Dataset.from_list(
        [
            {
                "prompt": [{"role": "user", "content": words(i, 2 + i % 4)}],
                "chosen": [{"role": "assistant", "content": words(7 * i, 1 + i)}],
                "rejected": [{"role": "assistant", "content": words(11 * i + 1, 9 - i)}],
            }
            for i in range(7)
        ]
    )
    pairs.to_json(folder / "pairs.jsonl")
    model = llama()
    reference = copy.deepcopy(model)
    reference.lm_head.weight.data.mul_(0.5)
    arguments = trl.DPOConfig(folder, beta=0.1, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[])
    trainer = trl.DPOTrainer(
        copy.deepcopy(model), copy.deepcopy(reference), arguments, train_dataset=pairs, processing_class=tokenizer
    )
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    recipe = {"tokenizer": str(folder / "tokenizer"), "task": "preference", "max_length": 64, "num_workers": 0}
    recipe["sources"] = [{"path": str(folder / "pairs.jsonl")}]
    return recipe, model, reference, loss.detach(), gradients(trainer.model, loss)


@PADDINGS
def test_dpo_on_a_recipes_packs_has_the_loss_and_gradients_of_trl(trl_result, options):
    recipe, model, reference, their_loss, their_gradients = trl_result
    dataset = MixedPackedDataloader.from_recipe(recipe | {"align": options.get("align", 1)})
    margins = []
    for pack in dataset:
        batch = PackCollator(**options)([pack])
        ours, theirs = (sequence_logprobs(each(**batch).logits, batch) for each in (model, reference))
        chosen, rejected = (ours - theirs.detach()).view(-1, 2).unbind(dim=1)
        margins.append(chosen - rejected)
    loss = -functional.logsigmoid(0.1 * torch.cat(margins)).mean()
    assert 1 < len(dataset) < 7 and abs(their_loss - 0.693) > 0.005
    torch.testing.assert_close(loss, their_loss)
    torch.testing.assert_close(gradients(model, loss), their_gradients)


@PADDINGS
def test_a_clipped_policy_gradient_with_an_advantage_for_each_token_equals_the_padded_one(options):
    model, generator = llama(), torch.Generator().manual_seed(0)
    rollouts = [
        sample | {key: torch.randn(len(sample["labels"]), generator=generator) - mean for key, mean in means.items()}
        for sample in random_samples([9, 21, 4, 13])
        for means in [{"advantages": 0, "old_logprobs": 4}]
    ]

    def loss_of(logprobs, old_logprobs, advantages, labels):
        ratio = (logprobs - old_logprobs).exp()
        return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)[labels != -100].mean()

    rows = {
        key: pad_sequence([torch.as_tensor(each[key]) for each in rollouts], True, -100 if key == "labels" else 0)
        for key in rollouts[0]
    }
    logprobs = model(rows["input_ids"]).logits[:, :-1].log_softmax(2).gather(2, rows["input_ids"][:, 1:, None])[..., 0]
    padded = loss_of(logprobs, *(rows[key][:, 1:] for key in ("old_logprobs", "advantages", "labels")))
    expected = gradients(model, padded)

    packs = [[{"sequences": rollouts[:2]}, rollouts[2]], [rollouts[3]]]
    batch = PackCollator(**options)(packs)
    logits = model(**batch).logits
    # Megatron's batch has the same tokens in the same places, and every key that describes a target moved by one.
    shifted = PackCollator("megatron", **options)(packs if options else [packs[0] + packs[1]])
    for each in (batch, shifted):
        logprobs = sequence_logprobs(logits.view(*each["labels"].shape, -1), each, per_token=True)
        packed = loss_of(logprobs, each["old_logprobs"], each["advantages"], each["labels"])
        torch.testing.assert_close(packed, padded)
        torch.testing.assert_close(torch.autograd.grad(packed, list(model.parameters()), retain_graph=True), expected)


@PADDINGS
def test_a_reward_model_scores_each_sequence_at_its_last_token(options):
    model = build(LlamaConfig(**TEXT, num_labels=1), kind=AutoModelForSequenceClassification)
    sequences = random_samples([9, 21, 4, 13])
    batch = PackCollator(**options)([[{"sequences": sequences[:2]}, {"sequences": sequences[2:]}]])
    hidden = model.model(**batch).last_hidden_state
    rewards = model.score(torch.stack([each[-1] for each in unpack(hidden, batch)]))
    torch.testing.assert_close(rewards, torch.cat([model(torch.tensor([s["input_ids"]])).logits for s in sequences]))
