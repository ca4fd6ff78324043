"""Real transformers architectures, tiny and randomly initialised."""

import torch
import transformers

VOCAB = 64
IMAGE_TOKEN = 63
TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}


def build(config, attention="sdpa", kind=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    return kind.from_config(config, attn_implementation=attention).eval()


def llama(attention="sdpa"):
    return build(transformers.LlamaConfig(**TEXT), attention)


def gpt2(attention="sdpa", positions=64):
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": positions, "initializer_range": 0.2}
    return build(transformers.GPT2Config(vocab_size=VOCAB, bos_token_id=1, eos_token_id=2, **sizes), attention)


def vision_language(config):
    return build(config, kind=transformers.AutoModelForImageTextToText)


def random_samples(lengths, seed=0):
    """Each has a prompt of a third of its tokens, and unshifted labels."""
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randint(3, 50, (length,), generator=generator).tolist() for length in lengths]
    return [{"input_ids": ids, "labels": [-100] * (len(ids) // 3) + ids[len(ids) // 3 :]} for ids in rows]


def run_alone(model, sample):
    """The model on one sample, with nothing of ours in between."""
    return model(**{key: torch.tensor([value]) if isinstance(value, list) else value for key, value in sample.items()})


def loss_alone(model, samples, per_sample=False):
    counts = [1 if per_sample else sum(label != -100 for label in sample["labels"][1:]) for sample in samples]
    return sum(run_alone(model, sample).loss * count for sample, count in zip(samples, counts, strict=True)) / sum(
        counts
    )


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))
