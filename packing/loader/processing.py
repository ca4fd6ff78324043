"""The tokenizer or processor of a dataset's token stores as they used it, for the folder that a run saves."""

import copy
from collections.abc import Sequence
from typing import Any

from packing.core.checks import check_choice
from packing.prepare.tokenize.as_used import as_used
from packing.store.token_store import TokenStore
from packing.store.views import StoreView, store_of

_MUST_AGREE = {"vocabulary": "tokenizers", "chat_template": "chat templates", "processor": "processor settings"}
_MUST_AGREE |= {"video": "`video` settings"}


class Processing:
    """Sources that came tokenized, or that are no token stores, have no say."""

    def __init__(self, datasets: Sequence[object], names: Sequence[str]) -> None:
        stores = {n: store_of(d) for n, d in zip(names, datasets, strict=True) if isinstance(d, TokenStore | StoreView)}
        self._used = {name: used for name, store in stores.items() if (used := as_used(store))}

    @property
    def stop_token_ids(self) -> list[int]:
        return list(dict.fromkeys(token for used in self._used.values() for token in used.stop_token_ids))

    def load(self, source: str | None = None) -> Any:
        """With the template of a source that has chats and the processor of one that has media, `source`'s first."""
        if source is None and (difference := self._difference()):
            raise ValueError(difference)
        if not self._used:
            return None
        first = [] if source is None else [self._used[check_choice("source", source, tuple(self._used))]]
        every = [*first, *self._used.values()]
        every = [used for used in every if used.vocabulary == every[0].vocabulary]
        with_chats = next((used for used in every if used.chat_template), None)
        with_media = (used for part in ("video", "processor") for used in every if getattr(used, part))
        return next(with_media, with_chats or every[0]).load(with_chats)

    def to_save(self, given: Any) -> Any:
        """A user's own is mostly the model's, with another template than training had. It decides only a dispute."""
        if given is not None and (not self._used or self._difference()):
            return given
        own = self.load()
        if given is None or hasattr(own, "tokenizer"):
            return own
        if any(used.chat_template for used in self._used.values()):
            given = copy.deepcopy(given)
            given.chat_template = getattr(given, "tokenizer", given).chat_template = own.chat_template
        return given

    def _difference(self) -> str | None:
        for field, what in _MUST_AGREE.items():
            values = [(name, value) for name, used in self._used.items() if (value := getattr(used, field))]
            if other := next((name for name, value in values if value != values[0][1]), None):
                return (
                    f"the sources {values[0][0]!r} and {other!r} use different {what}, and a saved model holds only "
                    f"one. Choose it: give the trainer processing_class=dataset.processing_class_of({other!r})."
                )
        return None
