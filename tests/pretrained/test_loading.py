import base64
import json
from importlib.metadata import version

import pytest
from packaging.version import Version
from tokenizers import normalizers

from packing.prepare import SourceOptions
from tests.prepare.support import SMOLLM, chat, contents, prepare, supervised_texts
from tests.prepare.tokenize.processors import byte_tokenizer

BEFORE_TEKKEN = Version(version("transformers")) < Version("5.15")


def test_a_tokenizer_object_gives_the_store_that_its_name_gives(tmp_path):
    from transformers import AutoTokenizer

    tokenizer, rows = AutoTokenizer.from_pretrained(SMOLLM), [chat("Is 2024 a Year?", "Yes."), {"text": "A <new>"}]
    named, given = (prepare(tmp_path, rows, tokenizer=each) for each in (SMOLLM, tokenizer))
    assert (given.fingerprint, contents(given)) == (named.fingerprint, contents(named))

    tokenizer.add_tokens(["<new>"])
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()  # Its class would not load this again.
    changed = prepare(tmp_path, rows, tokenizer=tokenizer)
    assert changed[0]["input_ids"].tolist() == tokenizer.apply_chat_template(rows[0]["messages"])["input_ids"]
    assert changed[1]["input_ids"].tolist() == [*tokenizer("A <new>")["input_ids"], tokenizer.eos_token_id]


def test_the_same_object_gives_the_same_options():
    assert SourceOptions(tokenizer=byte_tokenizer(["<a>"])) == SourceOptions(tokenizer=byte_tokenizer(["<a>"]))
    assert SourceOptions(tokenizer=byte_tokenizer(["<a>"])) != SourceOptions(tokenizer=byte_tokenizer(["<b>"]))


@pytest.mark.parametrize("has_tokenizer_json", [False, True])
@pytest.mark.skipif(BEFORE_TEKKEN, reason="needs transformers 5.15")
def test_a_folder_with_tekken_json_works_though_mistral_common_is_installed(tmp_path, has_tokenizer_json):
    from mistral_common.tokens.tokenizers.base import SpecialTokens
    from transformers import AutoTokenizer

    folder = tmp_path / "mistral"
    folder.mkdir()
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab"]
    specials = [token.value for token in SpecialTokens]
    sizes = {"num_vocab_tokens": len(pieces), "default_vocab_size": len(pieces) + 99, "default_num_special_tokens": 99}
    tekken = {
        "config": {"pattern": r"\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+", "version": "v13", **sizes},
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(b).decode(), "token_str": None} for n, b in enumerate(pieces)
        ],
        "special_tokens": [{"rank": n, "token_str": token, "is_control": True} for n, token in enumerate(specials)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    if has_tokenizer_json:
        AutoTokenizer.from_pretrained(folder, mistral_format=False).save_pretrained(folder)
    own = AutoTokenizer.from_pretrained(folder)
    assert type(own).__name__ == "MistralCommonBackend"
    store = prepare(tmp_path, [{"text": "ab c1"}, chat("q", "ab")], tokenizer=folder)
    assert store[0]["input_ids"].tolist() == [*own.encode("ab c1"), own.eos_token_id]
    prompt = own.apply_chat_template(chat("q")["messages"])["input_ids"]
    assert store[1]["input_ids"][~store[1]["loss_mask"]].tolist() == prompt
    assert supervised_texts(store, 1) == ["ab</s>"]


@pytest.mark.skipif(not BEFORE_TEKKEN, reason="for transformers before 5.15")
def test_older_releases_read_the_tokenizer_json_beside_a_tekken_json_or_name_the_version(tmp_path):
    folder, own = tmp_path / "mistral", byte_tokenizer(["</s>"], eos_token="</s>")
    folder.mkdir()
    (folder / "tekken.json").write_text("{}")
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    with pytest.raises(ValueError, match=r"needs transformers 5\.15 or later"):
        prepare(tmp_path, [{"text": "ab"}], tokenizer=folder)
    own.save_pretrained(folder)
    store = prepare(tmp_path, [{"text": "ab"}], tokenizer=folder)
    assert store[0]["input_ids"].tolist() == own.encode("ab</s>")
