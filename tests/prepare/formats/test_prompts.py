import pytest

from tests.prepare.support import prepare, supervised_texts

ASK = "Name a prime."
SAID = f"\n\nHuman: {ASK}\n\nAssistant:"


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def sides(row):
    """Each side's turns, whichever shape it has."""
    return [each.get("messages") or [user(each["prompt"]), answer(each["completion"])] for each in row["sequences"]]


@pytest.mark.parametrize(
    ("prompt", "spelled"),
    [
        (ASK, lambda text: f"{ASK} {text}"),
        (ASK, lambda text: f"\n{ASK}\n\n{text}"),
        (ASK, lambda text: f"{SAID} {text}"),
        (ASK, lambda text: [answer(f"{ASK} {text}")]),
        (SAID, lambda text: f"{SAID} {text}"),
        (SAID, lambda text: [user(ASK), answer(text)]),
        (SAID.removesuffix("\n\nAssistant:"), lambda text: f"{SAID} {text}"),
        (SAID.removesuffix("\n\nAssistant:"), lambda text: text),
        (f"Human: {ASK}\nAssistant:", lambda text: f" {text}"),
        ([user(ASK)], lambda text: f"{ASK} {text}"),
        ([user(ASK)], lambda text: f"{SAID} {text}"),
        (f"User: {ASK}\nAssistant:", lambda text: [user(ASK), answer(text)]),
        (f"<|im_start|>user\n{ASK}<|im_end|>\n<|im_start|>assistant\n", lambda text: [user(ASK), answer(text)]),
        ([user(ASK), answer("An old one.")], lambda text: [user(ASK), answer(text)]),
        ([user(ASK), answer("Seven.")], lambda text: text),
        ([user(ASK), answer("")], lambda text: [answer(text)]),
    ],
)
def test_the_prompt_stands_once(recognise, prompt, spelled):
    row = recognise({"prompt": prompt, "chosen": spelled("Seven."), "rejected": spelled("Eight.")}, task="preference")
    assert sides(row) == [[user(ASK), answer("Seven.")], [user(ASK), answer("Eight.")]]


def test_a_flattened_prompt_beside_whole_chats_is_left_out_unless_it_says_more(recognise):
    start = [{"role": "system", "content": "Be brief."}, user("Hi."), answer("Hello."), user(ASK)]
    record = {"chosen": [*start, answer("Seven.")], "rejected": [*start, answer("Eight.")]}
    expected = recognise(record, task="preference")
    for flat in (f"Hi.\nHello.\n{ASK}", f"user: Hi.\nassistant: Hello.\nuser: {ASK}"):
        assert recognise(record | {"prompt": flat}, task="preference") == expected
        alone = recognise(record | {"prompt": flat}, columns={"completion": "chosen"}, ignore="rejected")
        assert alone["messages"] == expected["sequences"][0]["messages"]
    record["prompt"] = f"Primes are below ten here. {ASK}"
    with pytest.raises(ValueError, match=r"`columns: \{prompt: null\}`"):
        recognise(record, task="preference")
    assert recognise(record, task="preference", columns={"prompt": None})["sequences"] == expected["sequences"]


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [("2", "24", "25"), ("Good morning", "Good morning to you!", "Good morning."), (ASK, "Seven.", f"{ASK} No.")],
)
def test_answers_that_happen_to_begin_with_the_prompt_stay_whole(recognise, prompt, chosen, rejected):
    row = recognise({"prompt": prompt, "chosen": chosen, "rejected": rejected}, task="preference")
    assert [side["completion"] for side in row["sequences"]] == [chosen, rejected]


def test_answers_that_are_whole_rendered_texts_are_taken_as_they_are(recognise):
    start = f"Question: {ASK}\nAnswer:"
    row = recognise({"prompt": ASK, "chosen": start + " 7", "rejected": start + " 8"}, task="preference")
    assert row["sequences"] == [{"prompt": start, "completion": text, "plain": True} for text in (" 7", " 8")]


def test_the_chosen_answer_alone_loses_its_prompt_too_and_keeps_the_space(recognise):
    record = {"prompt": ASK, "chosen": f"{ASK} Seven."}
    expected = {"prompt": ASK, "completion": "Seven.", "gap": " "}
    assert recognise(record, record, columns={"completion": "chosen"}) == expected
    for chosen in ("Seven.", f"{SAID} Seven."):
        row = recognise({"prompt": SAID, "chosen": chosen}, columns={"completion": "chosen"})
        assert row == {"messages": [user(ASK), answer("Seven.")]}


def test_a_turn_that_the_prompt_begins_is_finished_by_the_answer(tmp_path):
    prompt = [user(ASK), answer("A prime is")]
    store = prepare(tmp_path, [{"prompt": prompt, "completion": [answer(" seven.")]}])
    assert "assistant\nA prime is seven.<|im_end|>" in store.decode(store.tokens(0)[0])
    assert supervised_texts(store) == [" seven.<|im_end|>"]
    pairs = prepare(tmp_path, [{"prompt": prompt, "chosen": " seven.", "rejected": " eight."}], task="preference")
    assert supervised_texts(pairs) == [" seven.<|im_end|>", " eight.<|im_end|>"]


@pytest.mark.parametrize(
    ("column", "learnt"), [("label", ["Eight."]), ("kto_tag", ["Eight."]), ("reward", ["Seven.", "Eight."])]
)
def test_a_label_is_about_the_last_answer_and_a_reward_about_all(tmp_path, column, learnt):
    chat = {"messages": [user(ASK), answer("Seven."), user("Another?"), answer("Eight.")], column: False}
    alpaca = {"history": [[ASK, "Seven."]], "instruction": "Another?", "output": "Eight.", column: True}
    store = prepare(tmp_path, [chat, alpaca], keep=[column])
    assert supervised_texts(store, 0) == supervised_texts(store, 1) == [f"{text}<|im_end|>" for text in learnt]


@pytest.mark.parametrize("more", [{"rejected_response": "A dog."}, {}])
def test_the_rejected_side_has_its_own_images(recognise, tmp_path, more):
    record = {"messages": [user("<image>What?"), answer("A cat.")], "images": ["a.png"], "rejected_images": ["b.png"]}
    row = recognise(record | more, task="preference")
    assert [side["images"] for side in row["sequences"]] == [[str(tmp_path / name)] for name in ("a.png", "b.png")]
    assert row["sequences"][1]["messages"][-1] == answer(more.get("rejected_response", "A cat."))
    assert row.keys() == {"sequences"}
