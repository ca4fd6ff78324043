"""A few architectures of each kind, tiny, with windows and chunks shorter than the samples."""

import pytest
import torch
import transformers
from packaging.version import Version

from packing import MixedPackedDataloader
from tests.collate.tiny_models import IMAGE_TOKEN, TEXT, VISION, VOCAB, build, random_samples, vision_language

# Older releases count chunks from the row's start, and do not misplace Gemma 3's image mask.
recent_masks = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27"), reason="masks differ before 5.27"
)
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
_SETTINGS = {
    "llama": {"num_key_value_heads": 1},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "head_dim": 16, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gpt_oss": {"sliding_window": 4, "head_dim": 16, **_EXPERTS},
    "llama4_text": {"attention_chunk_size": 5, "no_rope_layers": [1, 0], "intermediate_size_mlp": 48, "head_dim": 16}
    | _EXPERTS,
    "mixtral": {"output_router_logits": True, "router_aux_loss_coef": 0.5, **_EXPERTS},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}
    | {f"linear_{part}_head_dim": 8 for part in ("key", "value")},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 4, **_EXPERTS}
    | {"shared_intermediate_size": 16, "mamba_chunk_size": 8},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 32},
}


def causal(model_type, attention=None, **settings):
    settings = TEXT | _SETTINGS.get(model_type, {}) | settings | {"model_type": model_type}
    return build(transformers.AutoConfig.for_model(**settings), attention)


def gemma3(**settings):
    """An image is four tokens."""
    text = TEXT | {"head_dim": 16, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    tokens = {"image_token_index": IMAGE_TOKEN, "boi_token_index": VOCAB - 3, "eoi_token_index": VOCAB - 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=dict(VISION), mm_tokens_per_image=4, **tokens | settings
    )
    model = vision_language(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)  # It starts at zero.
    return model


def llava():
    """An image is four tokens."""
    sizes = {"text_config": dict(TEXT), "vision_config": dict(VISION), "vision_feature_layer": -1}
    model = vision_language(transformers.LlavaConfig(**sizes, image_token_index=IMAGE_TOKEN))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("post_layernorm" not in name)  # Never used, which DDP would object to.
    return model


def qwen2_vl():
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    return vision_language(
        transformers.Qwen2VLConfig(
            text_config=TEXT | {"rope_parameters": rope}, vision_config=vision, image_token_id=IMAGE_TOKEN
        )
    )


def qwen_omni():
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 32, "num_heads": 2}
    audio = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16, "output_dim": 32}
    config = transformers.Qwen2_5OmniThinkerConfig(
        text_config=TEXT | {"rope_parameters": rope},
        vision_config=vision | {"patch_size": 2, "window_size": 8},
        audio_config=audio,
        image_token_index=IMAGE_TOKEN,
        vision_start_token_id=7,
    )
    return vision_language(config)


def image_sample(seed=0, *, grid=False, text=3):
    """Four image tokens, as pixels for LLaVA and Gemma 3 or, with `grid`, as patches for Qwen2-VL."""
    generator = torch.Generator().manual_seed(seed)
    answer = torch.randint(3, 50, (text,), generator=generator).tolist()
    media = {"pixel_values": torch.rand((16, 24) if grid else (1, 3, 8, 8), generator=generator)}
    media |= {"image_grid_thw": torch.tensor([[1, 4, 4]])} if grid else {}
    return {"input_ids": [7, *[IMAGE_TOKEN] * 4, *answer], "labels": [-100] * 5 + answer, **media}


def typed(sample, key):
    return sample | {key: [int(token == IMAGE_TOKEN) for token in sample["input_ids"]]}


def text_and_images():
    """Seven packs of one sample. In their rounds of two, one rank has an image, then none, then the other, then one."""
    texts, images = random_samples([9, 10, 8, 9]), [image_sample(seed) for seed in range(3)]
    samples = [images[0], *texts[:3], texts[3], images[1], images[2]]
    return MixedPackedDataloader([samples], [1], 12, dataset_sampling="sequential")
