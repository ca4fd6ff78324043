"""Real processor classes, built from parts around a tiny tokenizer, so that no model has to be downloaded.

All but those in `WITHOUT_TORCHVISION` hold a video processor, which needs torchvision.
"""

import json
from importlib.util import find_spec
from pathlib import Path

FAMILIES = ("qwen2_5_vl", "qwen3_vl", "gemma3", "internvl", "llava_onevision", "llava_next")
WITHOUT_TORCHVISION = ("gemma3", "llava_next")

_CHATML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_CHATML_NAMES = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}


def trl_templates():
    """The real chat templates that the installed trl ships, by name."""
    folder = Path(find_spec("trl").origin).parent / "chat_templates"
    return {file.stem: file.read_text(encoding="utf-8") for file in sorted(folder.glob("*.jinja"))}


def byte_tokenizer(special_tokens=(), extra=None, **named):
    """One token for each byte, then the special tokens. `named` are `eos_token` and the like; `extra` a model's own."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(special_tokens))
    return PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=extra or {}, **named)


def make_processor(family, real_size=False):
    """With tiles of 32 pixels and patches of 8 (Qwen: patches of 4, merged two by two), or of the published sizes."""
    return globals()[f"_{family}"](real_size)


def saved_processor(family, folder, real_size=False):
    """A folder to name as a recipe's `tokenizer`."""
    processor = make_processor(family, real_size)
    processor.save_pretrained(Path(folder, family))
    if family == "gemma3":  # As in the real model, the end of a turn is not the tokenizer's end token.
        stop = processor.tokenizer.convert_tokens_to_ids("<end_of_turn>")
        Path(folder, family, "generation_config.json").write_text(json.dumps({"eos_token_id": [stop]}))
    return Path(folder, family)


def _chatml_with(**tokens):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ " + repr(tokens) + "[part.type] + '\n' if part.type != 'text' else part.text }}{% endfor %}{% endif %}"
        "{{ '<|im_end|>\n' }}{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )


def _qwen(processor_class, video_class, template, patch, real_size):
    from transformers import Qwen2VLImageProcessor

    vision = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer = byte_tokenizer(_CHATML_TOKENS + vision, **_CHATML_NAMES)
    small = {"patch_size": 4, "size": {"shortest_edge": 16 * 16, "longest_edge": 48 * 48}}
    images = Qwen2VLImageProcessor(**({"patch_size": patch} if real_size else small))
    # Qwen3-VL's limit is for all frames together.
    few = {"shortest_edge": 16 * 16, "longest_edge": 24 * 24 * (6 if template == "qwen3_vl" else 1)}
    videos = video_class(cap_pixels_per_frame=False, **({} if real_size else {"patch_size": 4, "size": few}))
    return processor_class(images, tokenizer, videos, chat_template=trl_templates()[template])


def _qwen2_5_vl(real_size):
    from transformers import Qwen2_5_VLProcessor, Qwen2VLVideoProcessor

    return _qwen(Qwen2_5_VLProcessor, Qwen2VLVideoProcessor, "qwen2_5_vl", 14, real_size)


def _qwen3_vl(real_size):
    from transformers import Qwen3VLProcessor, Qwen3VLVideoProcessor

    return _qwen(Qwen3VLProcessor, Qwen3VLVideoProcessor, "qwen3_vl", 16, real_size)


def _gemma3(real_size):
    from transformers import Gemma3ImageProcessorPil, Gemma3Processor

    extra = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokens = ["<pad>", "<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>", *extra.values()]
    tokenizer = byte_tokenizer(tokens, extra, bos_token="<bos>", eos_token="<eos>", pad_token="<pad>")
    side, length = (896, 256) if real_size else (32, 4)
    images = Gemma3ImageProcessorPil(size={"height": side, "width": side})
    return Gemma3Processor(images, tokenizer, chat_template=trl_templates()["gemma3"], image_seq_length=length)


def _internvl(real_size):
    from transformers import GotOcr2ImageProcessor, InternVLProcessor, InternVLVideoProcessor

    extra = {
        "start_image_token": "<img>",
        "end_image_token": "</img>",
        "context_image_token": "<IMG_CONTEXT>",
        "video_token": "<video>",
    }
    tokenizer = byte_tokenizer([*_CHATML_TOKENS, *extra.values()], extra, **_CHATML_NAMES)
    side, length, tiles = (448, 256, 12) if real_size else (32, 4, 4)
    images = GotOcr2ImageProcessor(size={"height": side, "width": side}, max_patches=tiles)
    template = _chatml_with(image="<IMG_CONTEXT>", video="<video>")
    videos = InternVLVideoProcessor(size={"height": side, "width": side})
    return InternVLProcessor(images, tokenizer, videos, length, template)


def _grids(side):
    return [[side * rows, side * columns] for rows, columns in ((1, 2), (2, 1), (2, 2), (3, 1), (1, 3))]


def _llava_onevision(real_size):
    from transformers import LlavaOnevisionImageProcessor, LlavaOnevisionProcessor, LlavaOnevisionVideoProcessor

    tokenizer = byte_tokenizer([*_CHATML_TOKENS, "<image>", "<video>"], **_CHATML_NAMES)
    side, length = (384, 729) if real_size else (32, 16)
    images = LlavaOnevisionImageProcessor(size={"height": side, "width": side}, image_grid_pinpoints=_grids(side))
    videos = LlavaOnevisionVideoProcessor(size={"height": side, "width": side})
    return LlavaOnevisionProcessor(
        images, tokenizer, videos, length, "full", _chatml_with(image="<image>", video="<video>")
    )


def _llava_next(real_size):
    from transformers import LlavaNextImageProcessorPil, LlavaNextProcessor

    tokenizer = byte_tokenizer(
        ["<pad>", "<s>", "</s>", "<image>"], bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )
    side, patch = (336, 14) if real_size else (32, 8)
    images = LlavaNextImageProcessorPil(
        size={"shortest_edge": side}, crop_size={"height": side, "width": side}, image_grid_pinpoints=_grids(side)
    )
    template = trl_templates()["llava_next"]
    return LlavaNextProcessor(images, tokenizer, patch, "default", template, num_additional_image_tokens=1)


def _qwen2_audio(real_size):
    from transformers import Qwen2AudioProcessor

    tokenizer = byte_tokenizer([*_CHATML_TOKENS, "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"], **_CHATML_NAMES)
    return Qwen2AudioProcessor(_whisper(real_size), tokenizer)


def _audioflamingo3(real_size):
    from transformers import AudioFlamingo3Processor

    tokenizer = byte_tokenizer([*_CHATML_TOKENS, "<sound>"], **_CHATML_NAMES)
    template, longest = _chatml_with(audio="<sound>"), 600 if real_size else 6
    return AudioFlamingo3Processor(_whisper(real_size), tokenizer, template, max_audio_len=longest)


def _whisper(real_size):
    """With windows of 30 seconds, or of 2."""
    from transformers import WhisperFeatureExtractor

    return WhisperFeatureExtractor(128) if real_size else WhisperFeatureExtractor(16, chunk_length=2)
