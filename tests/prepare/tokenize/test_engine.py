import functools
import json
import logging
import random
import shutil
from importlib import resources

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from packing.prepare import SourceOptions, prepare_source
from packing.prepare.tokenize import drafts as pieces
from packing.prepare.tokenize import engine
from packing.prepare.tokenize.drafts import Draft
from packing.prepare.tokenize.engine import FastTokenizer
from packing.prepare.tokenize.spellings import Spellings
from packing.pretrained.tokenizers import FileTokenizer
from tests.prepare.support import SMOLLM, chat, contents, write_rows

WORDS = "the The a don't it's 12 2024 café cafe\u0301 日本語 🙂 ﬁne Å \n \n\n \t , . ... <a> <b> <plain> ▁".split(" ")  # noqa: SIM905
QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False)
SPLIT = pre_tokenizers.Sequence(
    [pre_tokenizers.Split(Regex(QWEN), "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
)
SPACES = normalizers.Replace(" ", "▁")


def metaspace(scheme):
    return pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


# The model, its normalizer and pre-tokenizer, how its added tokens behave, and whether the engine must take it.
KINDS = {
    "byte-level": ("bytes", None, BYTE_LEVEL, {}, True),
    "NFC": ("bytes", normalizers.NFC(), SPLIT, {}, True),
    "stripping tokens": ("bytes", None, SPLIT, {"lstrip": True, "rstrip": True}, None),
    "whole-word tokens": ("bytes", None, BYTE_LEVEL, {"single_word": True}, None),
    "lower case": ("bytes", normalizers.Lowercase(), BYTE_LEVEL, {}, False),
    "SentencePiece": ("pieces", SPACES, pre_tokenizers.Split(" ", "merged_with_previous"), {}, True),
    "prepended space": ("pieces", normalizers.Sequence([normalizers.Prepend("▁"), SPACES]), None, {}, True),
    "no space": ("pieces", None, metaspace("never"), {}, True),
    "first space": ("pieces", None, metaspace("first"), {}, True),
    "every space": ("pieces", None, metaspace("always"), {}, True),
    "spaces and stripping": ("pieces", None, metaspace("always"), {"lstrip": True, "rstrip": True}, True),
    "spaces and whole words": ("pieces", None, metaspace("first"), {"single_word": True}, False),
    "spaces and normalized tokens": ("pieces", None, metaspace("first"), {"normalized": True}, False),
    "Unigram": ("unigram", normalizers.NFKC(), pre_tokenizers.Metaspace(), {}, False),
    "WordPiece": ("wordpiece", normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer(), {}, False),
}
TEXTS = st.lists(st.one_of(st.sampled_from([*WORDS, " ", "  "]), st.text(max_size=3)), max_size=8).map("".join)


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def trained(kind):
    model, normalizer, pre_tokenizer, flags, _ = KINDS[kind]
    tokenizer = Tokenizer(
        {
            "bytes": models.BPE(),
            "pieces": models.BPE(byte_fallback=True, unk_token="<unk>", fuse_unk=True),
            "unigram": models.Unigram(),
            "wordpiece": models.WordPiece(unk_token="<unk>"),
        }[model]
    )
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    quiet = {"vocab_size": 400, "show_progress": False}
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = {
        "bytes": trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **quiet),
        "pieces": trainers.BpeTrainer(special_tokens=["<unk>", *fallback], **quiet),
        "unigram": trainers.UnigramTrainer(unk_token="<unk>", special_tokens=["<unk>"], **quiet),
        "wordpiece": trainers.WordPieceTrainer(special_tokens=["<unk>"], **quiet),
    }[model]
    tokenizer.train_from_iterator([words(9, seed) for seed in range(200)], trainer)
    tokenizer = Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []}))
    tokenizer.add_special_tokens([AddedToken(token, special=True, **flags) for token in ("<a>", "<b>")])
    tokenizer.add_tokens([AddedToken("<plain>", normalized="space" not in kind)])
    return tokenizer


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    @functools.cache
    def made(kind):
        file = tmp_path_factory.mktemp("engine") / "tokenizer.json"
        trained(kind).save(str(file))
        reference = FileTokenizer(file)
        fast = FastTokenizer(reference, file)
        fast._characters = engine._WORTH_LOADING
        return reference, fast

    return made


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(st.lists(st.tuples(TEXTS, TEXTS, TEXTS), min_size=1, max_size=4))
def test_ids_and_spans_are_those_of_transformers(pair, kind, thirds):
    reference, fast = pair(kind)
    texts = ["".join(each) for each in thirds]
    spans = [[(len(before), len(before + inside))] if inside else [] for before, inside, _ in thirds]
    for ours, theirs in zip(fast.encode(texts, spans), reference.encode(texts, spans), strict=True):
        assert ours.tolist() == theirs.tolist()
    assert KINDS[kind][-1] in (None, fast.engine is not None)


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_text_is_cut_only_where_no_token_changes(pair, kind, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 700)
    reference, text = pair(kind)[0], words(1500)
    cut = list(pieces.pieces_of(Draft(text), reference))
    assert (
        reference.encode([piece.text for piece in cut], [()] * len(cut)).ids.tolist()
        == reference.encode([text], [()]).ids.tolist()
    )
    assert len(cut) > 3 or kind == "prepended space"


def test_a_token_that_differs_in_any_byte_is_found():
    long = "abcdefghijklmnopqrs"
    spellings = Spellings({"a": 0, long: 1, "Ġb": 2}, {3: "<é>"}, is_byte_level=True)
    ids, edges, text = np.array([0, 2, 1, 3]), np.array([0, 1, 4]), f" b{long}<é>".encode()
    assert not len(spellings.spell([b"a", text], ids, edges)[1])
    for at in range(len(text)):
        assert spellings.spell([b"a", text[:at] + b"?" + text[at + 1 :]], ids, edges)[1].tolist() == [1]
    assert spellings.spell([b"a ", text[1:]], ids, edges)[1].tolist() == [0, 1]


@pytest.fixture
def rows(tmp_path):
    """SmolLM2 has no token for the byte 4, and the engine refuses a text with it."""
    chats = [chat(words(30, n), " " + words(40, -n) + "\x04" * (n % 50 == 0)) for n in range(400)]
    return write_rows(tmp_path / "rows.jsonl", [*chats, {"text": words(3000)}, {"text": " "}])


def built(rows, cache, **options):
    return prepare_source(rows, SourceOptions(tokenizer=SMOLLM, **options), cache_dir=cache, num_workers=1)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.mark.filterwarnings("ignore:.*nothing to learn")
def test_the_store_is_the_same_whichever_engine_made_it(rows, cache, monkeypatch):
    spelt, real = [], engine.overlapping
    monkeypatch.setattr(engine, "overlapping", lambda *given: spelt.append(len(given[0]) - 1) or real(*given))
    slow = built(rows, cache, fast_tokenizer=False)
    assert not spelt
    fast = built(rows, cache)
    assert sum(spelt) > 0.9 * fast.lengths.sum()
    assert fast.folder != slow.folder
    assert (contents(fast), fast.fingerprint) == (contents(slow), slow.fingerprint)

    monkeypatch.setattr(pieces, "PIECE", 3000)
    assert contents(built(rows, cache, on_error="skip")) == contents(slow)


@pytest.mark.filterwarnings("ignore:.*nothing to learn")
def test_an_engine_that_splits_a_word_otherwise_is_caught_and_its_work_redone(rows, cache, monkeypatch, caplog):
    slow = built(rows, cache, loss="all", fast_tokenizer=False)
    real = engine.Engine._ids

    def letter_by_letter(self, texts):  # It still spells the text, and passes the trial.
        if not texts[0].startswith("<|im_start|>system"):
            return real(self, texts)
        each = [real(self, list(text))[0] for text in texts]
        return np.concatenate(each), np.cumsum([0, *map(len, each)])

    monkeypatch.setattr(engine.Engine, "_ids", letter_by_letter)
    assert contents(built(rows, cache, loss="all")) == contents(slow)
    assert [record.levelno for record in caplog.records if "disagree" in record.getMessage()] == [logging.WARNING]


def test_a_long_texts_ids_are_checked_as_they_are_stored(pair, monkeypatch):
    reference, fast = pair("byte-level")
    texts, spans = [words(30_000)], [[(5, 9)]]
    assert engine._same(fast.encode(texts, spans), reference.encode(texts, spans))
    real = engine.Engine._ids

    def wrong_when_long(self, texts):
        if len(texts[0]) < 2000:
            return real(self, texts)
        ids = real(self, list(texts[0]))[0]
        return ids, np.array([0, len(ids)])

    monkeypatch.setattr(engine.Engine, "_ids", wrong_when_long)
    with pytest.raises(engine.EngineMismatch):
        fast.encode([words(150_000)], spans)


@pytest.mark.slow
def test_the_engine_takes_mistrals_sentencepiece_model(rows, tmp_path, monkeypatch):
    from transformers import LlamaTokenizer

    shutil.copy(str(resources.files("mistral_common") / "data" / "tokenizer.model.v1"), tmp_path / "tokenizer.model")
    template = (
        "{% for m in messages %}{{ m.content + (eos_token if m.role == 'assistant' else ' [/INST]') }}{% endfor %}"
    )
    given = {"tokenizer": LlamaTokenizer.from_pretrained(tmp_path), "chat_template": template}
    write_rows(rows, [row.replace("\\u2581", "") for row in rows.read_text().splitlines()[:-1]])
    spelt, real = [], engine.overlapping
    monkeypatch.setattr(engine, "overlapping", lambda *given: spelt.append(len(given[0]) - 1) or real(*given))
    slow, fast = (
        prepare_source(rows, SourceOptions(**given, fast_tokenizer=each), num_workers=1) for each in (False, True)
    )
    assert contents(fast) == contents(slow)
    assert sum(spelt) > 0.9 * fast.lengths.sum()


def test_an_engine_that_fails_its_trial_is_not_used(tmp_path, monkeypatch, caplog):
    import fastokens

    other = trained("byte-level")
    other.save(str(file := tmp_path / "tokenizer.json"))
    other.pre_tokenizer = SPLIT  # The same vocabulary, but each digit stands alone.
    loaded = fastokens.Tokenizer.from_json_str(other.to_str())
    monkeypatch.setattr(fastokens, "Tokenizer", type("Other", (), {"from_json_str": lambda _: loaded}))
    with caplog.at_level(logging.INFO, "packplan"):
        assert FastTokenizer(FileTokenizer(file), file).engine is None
    assert len(caplog.records) == 1
    assert "disagree on a trial text" in caplog.text
