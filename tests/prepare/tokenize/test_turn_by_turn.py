"""Chats under a template that shows only the latest reasoning."""

import pytest

from tests.prepare.support import picture, prepare, supervised_texts
from tests.prepare.tokenize.processors import trl_templates

END = "<|im_end|>"
QWEN3 = trl_templates()["qwen3"]
CALL = {"role": "assistant", "reasoning_content": "Look", "tool_calls": [{"name": "f", "arguments": {}}]}
RESULT = {"role": "tool", "content": "R"}


def ask(n):
    return {"role": "user", "content": f"Q{n}"}


def answer(n, **more):
    return {"role": "assistant", "content": f"A{n}", "reasoning_content": f"T{n}", **more}


def learnt(n):
    return f"<think>\nT{n}\n</think>\n\nA{n}{END}"


def built(folder, *turns, columns=None, **options):
    return prepare(folder, [{"messages": list(turns)} | (columns or {})], chat_template=QWEN3, **options)


def all_targets(store):
    return [supervised_texts(store, n) for n in range(len(store))]


def test_each_answer_is_learnt_once_after_the_prompt_that_inference_gives(tmp_path):
    from transformers import ByT5Tokenizer

    turns = [ask(0), answer(0), ask(1), answer(1), ask(2), answer(2)]
    store = built(tmp_path, *turns)
    assert all_targets(store) == [[learnt(n)] for n in range(3)]
    for n in range(3):
        how = {"chat_template": QWEN3, "tokenize": False, "add_generation_prompt": True}
        prompt = ByT5Tokenizer().apply_chat_template(turns[: 2 * n + 1], **how)
        assert store.decode(store[n]["input_ids"]) == f"{prompt}{learnt(n)}\n"
    assert len({store.origin(n) for n in range(3)}) == len(set(store.column("row_hash").tolist())) == 1
    assert [note["rows"] for note in store.warnings] == [1]


def test_a_chat_that_loses_nothing_stays_one_sample(tmp_path):
    plain = {"role": "assistant", "content": "A0"}
    for first in (plain, plain | {"reasoning_content": ""}, answer(0, weight=0)):
        assert len(built(tmp_path, ask(0), first, ask(1), answer(1))) == 1
    assert len(built(tmp_path, ask(0), CALL, RESULT, answer(0))) == 1


def test_the_calls_for_one_question_share_a_sample(tmp_path):
    store = built(tmp_path, ask(0), CALL, RESULT, CALL, RESULT, answer(0), ask(1), answer(1))
    call = f'<think>\nLook\n</think>\n\n<tool_call>\n{{"name": "f", "arguments": {{}}}}\n</tool_call>{END}'
    assert all_targets(store) == [[call, call, learnt(0)], [learnt(1)]]


@pytest.mark.parametrize(("loss", "expected"), [("assistant", [0, 2]), ("last_turn", [2])])
def test_answers_without_loss_give_no_sample_and_a_last_question_hides_no_reasoning(tmp_path, loss, expected):
    turns = [ask(0), answer(0), ask(1), answer(1, weight=0), ask(2), answer(2), ask(3), answer(3, content=""), ask(4)]
    store = built(tmp_path, *(turns if loss == "assistant" else turns[:7]), loss=loss)
    assert all_targets(store) == [[learnt(n)] for n in expected]


def test_with_loss_on_all_each_turn_is_still_learnt_once(tmp_path):
    store = built(tmp_path, ask(0), answer(0), ask(1), answer(1), ask(2), loss="all")
    rounds = [f"<|im_start|>user\nQ{n}{END}\n<|im_start|>assistant\n{learnt(n)}" for n in range(2)]
    assert all_targets(store) == [[rounds[0]], ["\n" + rounds[1]], [f"\n<|im_start|>user\nQ2{END}\n"]]


def test_each_sample_has_the_images_of_its_own_turns(tmp_path):
    images = [str(picture(tmp_path / f"{n}.png", seed=n)) for n in range(2)]
    turns = [ask("<image>"), answer(0), ask("<image>"), answer(1)]
    store = built(tmp_path, *turns, columns={"images": images}, image_tokens=2, layout="pack_samples")
    assert [[path for path, _ in store[n]["image_paths"]] for n in range(2)] == [images[:1], images]
    assert store.image_tokens.tolist() == [2, 4]


def test_kept_numbers_go_to_each_sample_and_those_for_each_token_need_last_turn(tmp_path):
    turns = [ask(0), answer(0), ask(1), answer(1)]
    store = built(tmp_path, *turns, columns={"reward": 0.5}, keep=["reward"])
    assert [float(store[n]["reward"]) for n in range(2)] == [0.5, 0.5]
    scores = {"columns": {"scores": [1.0] * int(store.lengths[1])}, "keep": ["scores"]}
    with pytest.raises(ValueError, match="cannot be cut into turns; set `loss: last_turn`"):
        built(tmp_path, *turns, **scores)
    assert len(built(tmp_path, *turns, **scores, loss="last_turn")) == 1


def test_a_pair_is_never_cut(tmp_path):
    def pairs(**options):
        return prepare(tmp_path, rows, chat_template=QWEN3, task="preference", **options)

    shared = [ask(0), answer(0), ask(1)]
    rows = [{"chosen": [*shared, answer(1)], "rejected": [*shared, answer(2)]}]
    assert all_targets(pairs()) == [[learnt(1), learnt(2)]]
    rows = [{"chosen": [*shared, answer(1)], "rejected": [ask(0), answer(2), ask(1), answer(3)]}]
    with pytest.raises(ValueError, match="a pair cannot be cut into turns; set `loss: last_turn`"):
        pairs()
    assert all_targets(pairs(loss="last_turn")) == [[learnt(1), learnt(3)]]


def test_a_row_with_a_fault_in_one_sample_gives_none(tmp_path):
    turns = [ask(0), answer(0), ask(1), answer(1)]
    rows = [{"messages": turns, "n": 1}, {"messages": [ask(0), answer("\ud83d"), ask(1), answer(1)], "n": 2}]
    store = prepare(
        tmp_path, [*rows, {"messages": turns[2:], "n": 3}], chat_template=QWEN3, keep=["n"], on_error="skip"
    )
    assert [(store.origin(n)[1], float(store[n]["n"])) for n in range(len(store))] == [(1, 1), (1, 1), (3, 3)]
