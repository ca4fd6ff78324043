"""A store's tokenizer or processor as it was used, so that a saved model is asked as it was trained."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from packing.core.imports import require
from packing.prepare.tokenize.answer_spans import TurnFinder
from packing.prepare.tokenize.templates import Template
from packing.pretrained.loading import PROCESSOR_FILE, choose_frames, load_saved_processor, load_tokenizer
from packing.pretrained.tokenizers import BYTE_SPECIALS, BYTES, TOKENIZER_FILE, byte_level_characters, open_tokenizer
from packing.store.token_store import TokenStore

# For a template that takes only text: each part becomes its text or its placeholder, as in training.
_JOIN_PARTS = """
{%- set joined = namespace(turns=[], text='') %}
{%- for turn in messages %}
    {%- if turn['content'] is string or not turn['content'] %}{% set joined.turns = joined.turns + [turn] %}
    {%- else %}
        {%- set joined.text = '' %}
        {%- for part in turn['content'] %}
            {%- set joined.text = joined.text + (part['text'] if 'text' in part else placeholders[part['type']]) %}
        {%- endfor %}
        {%- set joined.turns = joined.turns + [dict(turn, content=joined.text)] %}
    {%- endif %}
{%- endfor %}
{%- set messages = joined.turns %}
"""
_AFTER_AN_ANSWER = "{%% if not add_generation_prompt and messages[-1]['role'] == 'assistant' %%}{{ %r }}{%% endif %%}"


@dataclass(frozen=True)
class AsUsed:
    """Sources agree where these fields do. One that is None had no part in this source's samples."""

    vocabulary: str
    chat_template: dict[str, str] | None  # By name, with the source's `template_args` written in.
    processor: str | None  # Its settings.
    video: dict[str, float | None] | None  # The option that chose its videos' frames.
    stop_token_ids: list[int]  # All that end a learnt answer or document.
    store: TokenStore = field(repr=False, compare=False)

    def load(self, template_of: "AsUsed | None" = None) -> Any:
        """The transformers object, perhaps with another source's template. `save_pretrained` keeps all of it."""
        used = _Used(self.store)
        loaded = used.processor() if "settings" in used.facts["processor"] else used.tokenizer()
        templates = (template_of or self).chat_template or used.templates
        for each in (loaded, getattr(loaded, "tokenizer", loaded)):
            each.chat_template = templates if len(templates) > 1 else templates.get("default")
        return loaded


def as_used(store: TokenStore) -> AsUsed | None:
    """None where the store does not say: its rows came tokenized, or an early release built it."""
    if not (store.manifest.tokenized_here and store.made_from and store.vocab_digest):
        return None
    used = _Used(store)
    is_document = store.column("is_document")
    has_chats = bool(used.templates) and not is_document.all()
    stops = used.turn_ends() if has_chats else []
    if is_document.any() or not has_chats:
        stops += used.facts["document_end"][-1:]
    settings = [used.facts["processor"].get("settings"), used.facts["processor_args"]]
    return AsUsed(
        vocabulary=store.vocab_digest,
        chat_template=used.templates if has_chats else None,
        processor=json.dumps(settings, sort_keys=True) if store.column("media").any() else None,
        video=(store.manifest.tokenizer.processor or {})["video"] if store.column("videos").any() else None,
        stop_token_ids=list(dict.fromkeys(stops)),
        store=store,
    )


class _Used:
    """What a store records of its tokenizer and options."""

    def __init__(self, store: TokenStore) -> None:
        made_from = store.made_from or {}
        self._store = store
        self.facts, self._options = made_from["tokenizer"], made_from["options"]
        self._settings = store.manifest.tokenizer.processor or {}
        given = self._options.get("stop_tokens") or self.facts.get("stop_tokens", [])
        self._stops = [store.decode([each]) if isinstance(each, int) else each for each in given]

    @cached_property
    def templates(self) -> dict[str, str]:
        return {name: self._standing_alone(source) for name, source in self.facts["templates"].items()}

    def turn_ends(self) -> list[int]:
        """A template's own end of a turn is learnt too, though the model that came before may not stop at it."""
        store, enders = self._store, self._finder(self.facts["templates"]["default"]).enders
        file, name = store.side_file(TOKENIZER_FILE), store.tokenizer_name
        tokenizer = open_tokenizer(self.facts["backend"], file, name, store.trust_remote_code)
        tokens = [*(ender for ender in enders if ender in self.facts["special_tokens"]), *self._stops]
        encoded = (tokenizer.encode([token], [()]).ids for token in tokens)
        return [ids.item() for ids in encoded if len(ids) == 1]

    def tokenizer(self) -> Any:
        if self.facts["backend"] == "transformers":
            return load_tokenizer(self._store.tokenizer_name, self._store.trust_remote_code)
        library = require("tokenizers", "A saved tokenizer")
        if self.facts["backend"] == BYTES:
            backend = library.Tokenizer(library.models.BPE({c: n for n, c in enumerate(byte_level_characters())}, []))
            backend.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder = library.decoders.ByteLevel()
            backend.add_special_tokens(list(BYTE_SPECIALS))
        else:
            backend = library.Tokenizer.from_file(str(self._store.side_file(TOKENIZER_FILE)))
        wrapper = require("transformers", "A saved tokenizer").PreTrainedTokenizerFast
        return wrapper(tokenizer_object=backend, clean_up_tokenization_spaces=False, **self.facts["named_tokens"])

    def processor(self) -> Any:
        store, arguments = self._store, self.facts["processor_args"]
        file = store.side_file(PROCESSOR_FILE)
        processor = load_saved_processor(file, store.tokenizer_name, store.trust_remote_code, arguments)
        if (video := self._settings.get("video")) and hasattr(processor, "video_processor"):
            choose_frames(processor, video)
        return processor

    def _finder(self, source: str) -> TurnFinder:
        named, arguments = self.facts["named_tokens"], self.facts["template_args"]
        eos = arguments.get("eos_token", named.get("eos_token"))
        return TurnFinder(Template(source, named, arguments), self.facts["special_tokens"], eos, self._stops)

    def _standing_alone(self, source: str) -> str:
        """The template with all written in that the build did around it."""
        finder, before, after = self._finder(source), "", ""
        for name, value in self.facts["template_args"].items():
            if name in self.facts["named_tokens"]:  # transformers always passes these.
                before += f"{{% set {name} = {value!r} %}}\n"
            elif name not in finder.template.unread:
                before += f"{{% set {name} = {name} if {name} is defined else {value!r} %}}\n"
        if "settings" in self.facts["processor"] and not finder.takes_parts:
            placeholders = {"image": self.facts["processor"]["placeholder"]} | self._settings.get("clip_tokens", {})
            before += f"{{% set placeholders = {placeholders!r} %}}{_JOIN_PARTS}"
        if self._options.get("append_stop_token", True) and (stop := finder.missing_stop()):
            after = _AFTER_AN_ANSWER % stop
        return before + (source.removesuffix("\n") + after if after else source)
