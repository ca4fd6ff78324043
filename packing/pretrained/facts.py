"""What is known of a tokenizer and its processor without loading either."""

from dataclasses import dataclass, field
from typing import Any

from packing.pretrained.tokenizers import BYTE_SPECIALS, BYTES, FIXED_IMAGE_TOKENS, vocabulary_digest

CHATML = r"""
{%- if tools %}{{ '<|im_start|>tools\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message['role'] + '\n' }}
    {%- if 'reasoning_content' in message %}{{ '<think>' + message['reasoning_content'] + '</think>\n' }}{% endif %}
    {{- message['content'] }}
    {%- if 'tool_calls' in message %}
        {%- for call in message['tool_calls'] %}
            {{- '<tool_call>' + call['function'] | tojson + '</tool_call>' }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()


@dataclass(frozen=True, kw_only=True)
class TokenizerFacts:
    """All that tokenizing needs to know, as JSON, so that neither a warm start nor a worker imports transformers."""

    backend: str  # "bytes", "tokenizers" (a tokenizer.json does it all) or "transformers"
    backend_digest: str
    vocab_size: int
    vocab_digest: str
    pad_token_id: int
    special_tokens: list[str]
    named_tokens: dict[str, Any]  # `bos_token` and the like, which templates read.
    document_start: list[int]
    document_end: list[int]
    templates: dict[str, str]  # "default", and for some models "tool_use".
    fixed_image_ids: list[int]  # Of FIXED_IMAGE_TOKENS; empty where one is missing.
    processor: dict[str, Any] = field(default_factory=dict)
    stop_tokens: list[str] = field(default_factory=list)  # At which generation ends.
    sanitized_tokens: list[str] = field(default_factory=list)  # That may be plain text when a chat spells them out.
    image_ids: list[int] = field(default_factory=list)  # In whose place a processor's model puts an image's features.
    clip_tokens: dict[str, str] = field(default_factory=dict)  # A processor's placeholders for video and audio.
    processor_file: str = ""  # The saved processor, which lies beside the tokenizer's file.
    processor_advice: str = ""  # What to do where the processor does not load.


def bytes_facts() -> TokenizerFacts:
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    vocabulary |= {token: 256 + n for n, token in enumerate(BYTE_SPECIALS)}
    return TokenizerFacts(
        backend=BYTES,
        backend_digest="",
        vocab_size=len(vocabulary),
        vocab_digest=vocabulary_digest(vocabulary),
        pad_token_id=vocabulary["<|pad|>"],
        special_tokens=list(BYTE_SPECIALS),
        named_tokens={"eos_token": "<|endoftext|>", "pad_token": "<|pad|>"},
        document_start=[],
        document_end=[vocabulary["<|endoftext|>"]],
        templates={"default": CHATML},
        fixed_image_ids=[vocabulary[token] for token in FIXED_IMAGE_TOKENS],
        stop_tokens=["<|endoftext|>", "<|im_end|>"],
    )
