"""Shrinks any transformers architecture's default config, for sweep_architectures.py."""

import inspect

import torch
import transformers

VOCAB = 128
_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab unpadded_vocab_size",
    # Sparse attention keeps more keys than a sample has, and fewer than the pack. Tiny models' scores often tie.
    80: "index_topk keep_window_size",
    64: """hidden_size d_model n_embd n_embed embed_dim dim emb_dim embedding_size embedding_dim word_embed_proj_dim
        lru_width out_hidden_size projection_dim output_dim text_hidden_size attention_hidden_size mm_hidden_size
        input_embedding_size output_embedding_size projector_hidden_size d_embed""",
    32: """intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff d_ff ffn_hidden_size mlp_dim
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp
        expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size
        moe_shared_intermediate_size share_expert_dim dim_ff prefix_dense_intermediate_size""",
    16: """head_dim d_head d_kv kv_channels v_head_dim q_lora_rank kv_lora_rank o_lora_rank qk_head_dim global_head_dim
        swa_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim dim_head mamba_chunk_size
        chunk_size hidden_size_per_layer_input""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window attention_chunk_size window_size mamba_d_state
        attention_window_size sliding_window_size state_size ssm_state_size laurel_rank""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads
        linear_num_value_heads linear_num_heads index_n_heads mamba_n_heads mamba_num_heads n_mamba_heads""",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts moe_top_k",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
NEEDED = {"head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"}
DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "encoder_layers", "depth")
PLACEHOLDERS = {"image": 100, "video": 101, "audio": 102, "vision_start": 103, "vision_end": 104}
VISION = {"image_size": 16, "patch_size": 4, "window_size": 16}
_MAMBA = {"mamba_d_head": 32}
# What the general rules get wrong.
OWN = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "gemma4_text": {"global_head_dim": 16},
    "gemma4_unified_text": {"global_head_dim": 16},
    "marian": {"decoder_vocab_size": VOCAB},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 32}
    | {"layers_block_type": ["mamba", "hybrid"] * 2, "hybrid_layer_ids": [1, 3]},
    "mamba2": {"head_dim": 32},
    "chameleon": {"vocabulary_map": {"<image>": PLACEHOLDERS["image"]}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "ernie4_5_vl_moe_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
    },
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1], "downsample_rate": "1/2"},
    "janus_vqgan": {"base_channels": 32, "latent_channels": 32, "num_embeddings": 32, "image_token_embed_dim": 64},
    "qwen2_5_omni_thinker": {"vision_start_token_id": PLACEHOLDERS["vision_start"]},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": PLACEHOLDERS["vision_start"]},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 80, "indexer_compress_ratio": 4},
    "step3p5": {"sliding_window": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
}


def tiny_config(model_type):
    kind = transformers.CONFIG_MAPPING[model_type]
    settings = _shrunk(kind().to_dict())
    del settings["model_type"]
    return kind(**settings)


def _shrunk(settings, *, is_vision=False):
    depth = next((settings[name] for name in DEPTHS if isinstance(settings.get(name), int)), None)
    layers = _layers_to_keep(settings, depth)
    tiny = {}
    for name, value in settings.items():
        if name in ("transformers_version", "_name_or_path"):
            continue
        if isinstance(value, dict) and name.endswith("config") and name != "per_layer_config":
            value = _shrunk(value, is_vision=is_vision or "vis" in name)
        elif name == "per_layer_config":
            continue
        elif name in DEPTHS and isinstance(value, int):
            value = len(layers)
        elif isinstance(value, list) and len(value) == depth:
            value = [value[layer] for layer in layers]
        elif name.endswith(("token_id", "token_index")) and value is not None:
            value = PLACEHOLDERS.get(name.rpartition("_token")[0], 0 if "pad" in name else 2)
        elif is_vision and name in VISION and isinstance(value, int | list | tuple):
            value = VISION[name] if isinstance(value, int) else [VISION[name]] * 2
        elif name in SIZES and type(value) is int and value > 0:
            value = min(value, SIZES[name]) if SIZES[name] == 2 else SIZES[name]
        elif name in NEEDED and value is None:
            value = SIZES[name]
        elif name in ("mm_tokens_per_image", "image_grid_pinpoints"):
            value = 4 if isinstance(value, int) else [[16, 16]]
        elif name == "vision_feature_layer":
            value = [-1] * len(value) if isinstance(value, list) else -1
        elif name == "is_decoder":
            value = True
        tiny[name] = value
    if "qk_rope_head_dim" in tiny and tiny.get("head_dim") and settings["head_dim"] == settings["qk_rope_head_dim"]:
        tiny["head_dim"] = tiny["qk_rope_head_dim"]
    rope = tiny.get("rope_parameters")
    if isinstance(rope, dict) and not is_vision and "rope_type" in rope:
        pairs = int(8 * (rope.get("partial_rotary_factor") or 1))
        tiny["rope_parameters"] = rope | {"mrope_section": [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]}
    if is_vision:
        tiny |= {name: [0] for name in tiny.keys() & {"deepstack_visual_indexes", "fullatt_block_indexes"}}
    return tiny | OWN.get(settings.get("model_type"), {})


def _layers_to_keep(settings, depth):
    """Four, among them the first of each type."""
    types = settings.get("layer_types") or settings.get("layers_block_type") or []
    firsts = {types.index(each) for each in types}
    return sorted(firsts | set([layer for layer in range(depth or 0) if layer not in firsts][: 4 - len(firsts)]))


def image_samples(model):
    """Guesses at a sample with an image, in each common form. The model refuses those that do not fit."""
    token, arguments = getattr(model.config, "image_token_id", None), inspect.signature(model.forward).parameters
    generator = torch.Generator().manual_seed(0)
    sizes = torch.tensor([[16, 16]])
    forms = [((1, 3, 16, 16), {}), ((1, 1, 3, 16, 16), {}), ((1, 3, 16, 16), {"image_sizes": sizes})]
    forms += [((1, 2, 3, 16, 16), {"image_sizes": sizes})]
    if "image_grid_thw" in arguments:
        forms = [
            (shape, {"image_grid_thw": torch.tensor([[1, 4, 4]])}) for shape in ((16, 96), (16, 48), (16, 3, 4, 4))
        ]
    for shape, others in forms if token is not None else ():
        for count in 4, 16, 1, 17, 15, 36, 20, 64:
            ids = [7, PLACEHOLDERS["vision_start"], *[token] * count, 9, 10, 11]
            sample = {"input_ids": ids, "pixel_values": torch.rand(shape, generator=generator), **others}
            for key in arguments.keys() & {"mm_token_type_ids", "token_type_ids"}:
                sample[key] = [int(each == token) for each in ids]
            yield sample
