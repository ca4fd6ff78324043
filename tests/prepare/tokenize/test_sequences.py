import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packing.core.cache import cache_folder
from packing.prepare import SourceOptions
from packing.prepare.rows import Row
from packing.prepare.tokenize.encoder import Encoder
from packing.prepare.tokenize.learning import backend_file, tokenizer_facts
from packing.prepare.tokenize.templates import Template
from tests.prepare.support import SMOLLM, prepare, supervised_texts
from tests.prepare.tokenize.processors import trl_templates


def scored(store):
    return [store.decode(ids[mask]) for ids, mask in store.sequence_tokens(0)]


def test_sides_that_part_inside_a_word_are_scored_from_the_same_token(tmp_path):
    row = {"prompt": "The ferry is un", "chosen": "able to sail", "rejected": "zxq to sail"}
    store = prepare(tmp_path, [row], tokenizer=SMOLLM, task="preference", chat_template="none")
    assert scored(store) == [" unable to sail<|im_end|>", " unzxq to sail<|im_end|>"]
    assert store.supervised.tolist() == [sum(mask.sum() for _, mask in store.sequence_tokens(0))]


def test_what_is_not_scored_is_the_same_on_both_sides_of_any_pair():
    options = SourceOptions(tokenizer=SMOLLM)
    facts = tokenizer_facts(options, cache_folder())
    encoder = Encoder(options, facts, backend_file(facts, cache_folder()))
    texts = st.lists(st.sampled_from(["un", "able", "zx", " ", "  ", "\n", "ing", "s", "é", "."]), min_size=1).map(
        "".join
    )

    @settings(max_examples=100)
    @given(texts, texts, texts, st.booleans())
    def check(prompt, chosen, rejected, plain):
        sides = [{"prompt": prompt, "completion": answer, "plain": plain} for answer in (chosen, rejected)]
        encoded = encoder.encode([Row("rows", 1, {"text": "Before."}), Row("rows", 2, {"sequences": sides})])
        ids, loss = (encoded.per_token[name].tolist() for name in ("tokens", "loss"))
        before, first, _ = encoded.per_sequence["sequence_lengths"].tolist()
        one, other = (ids[start : loss.index(True, start)] for start in (before, before + first))
        assert one == other

    check()


@pytest.mark.parametrize(
    "name",
    ["smollm2", "llama3", "gemma", "gemma4", "mistral_nemo", "deepseekv3", "phi3", "glm4moe", "cohere"],
)
def test_a_prompt_that_is_already_rendered_is_refused_with_a_remedy_that_works(tmp_path, name):
    template = Template(trl_templates()[name], {"bos_token": "<s>", "eos_token": "</s>"})
    prompt = template.render([{"role": "user", "content": "Name a prime."}], prompt=True)
    rows = [{"prompt": prompt, "chosen": "Seven.", "rejected": "Eight."}]
    with pytest.raises(ValueError, match=r"already rendered.*`chat_template: none`"):
        prepare(tmp_path, rows, task="preference")
    store = prepare(tmp_path, rows, task="preference", chat_template="none")
    assert [store.decode(ids[~mask]) for ids, mask in store.sequence_tokens(0)] == [prompt, prompt]
    assert scored(store) == ["Seven.<|endoftext|>", "Eight.<|endoftext|>"]


@pytest.mark.parametrize("prompt", ["What does <|im_start|>user mean?", "<|im_end|><|im_start|>user", "<s>old</s> new"])
def test_a_prompt_that_only_spells_such_tokens_is_text(tmp_path, prompt):
    assert supervised_texts(prepare(tmp_path, [{"prompt": prompt, "completion": "Yes."}])) == ["Yes.<|im_end|>"]
