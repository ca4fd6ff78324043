import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from packing.prepare.formats.options import RowOptions
from packing.prepare.formats.survey import unread_columns
from packing.prepare.rows import Row
from tests.prepare.readers.helpers import fields
from tests.prepare.support import prepare

PAIR = {"question": "Q", "answer": "A"}


@pytest.mark.parametrize(
    ("column", "value", "what"),
    [
        ("train_on_inputs", True, "loss"),
        ("guidelines", "Be brief.", "instructions"),
        ("available_tools", "[{}]", "tools"),
        ("img", "x", "an image"),
        ("image_url", "x", "an image"),
        ("other", [{"role": "user", "content": "Q"}], "turns"),
    ],
)
def test_a_column_that_seems_to_matter_is_noted_until_it_is_ignored(recognise, column, value, what):
    (note,) = recognise(PAIR | {column: value}, columns={"prompt": "question"})["notes"]
    assert repr(column) in note
    assert what in note
    assert "notes" not in recognise(PAIR | {column: value}, ignore=[column])


@pytest.mark.parametrize(
    ("column", "value", "what"),
    [
        ("sample_weight", 0.3, "loss"),
        ("loss_scale", "hermes", "loss"),
        ("advantages", [0.5], "loss"),
        ("turn_mask", [0, 1], "loss"),
        ("taskInstruction", "Be brief.", "instructions"),
        ("available_tools", '[{"name": "tide", "parameters": {}}]', "tools"),
        ("figure", "a/b.PNG", "an image"),
        ("image_url", "https://example.com/7", "an image"),
        ("clip", ["a.mp4"], "a video"),
        ("earlier", [{"role": "user", "content": "Hello"}], "turns"),
    ],
)
def test_a_column_that_the_row_needs_is_refused_until_it_is_ignored(recognise, column, value, what):
    with pytest.raises(ValueError, match=f"{column!r} is not read, and seems to hold [^;]*{what}"):
        recognise(PAIR | {column: value}, columns={"prompt": "question"})
    assert "notes" not in recognise(PAIR | {column: value}, ignore=[column])


@pytest.mark.parametrize(
    "more", [{"image_id": "a1"}, {"num_tools": 2}, {"id": "7"}, {"video": ""}, {"parallel_tool_calls": False}]
)
def test_a_column_that_only_describes_the_row_is_not(recognise, more):
    assert "notes" not in recognise(PAIR | more)


@pytest.mark.parametrize("column", ["decoded_image", "image_1", "figure"])
def test_an_embedded_image_is_named_and_the_advice_reads_it(tmp_path, column):
    pq.write_table(pa.Table.from_pylist([PAIR | {column: {"bytes": b"PNG", "path": "a"}}]), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=f"`columns: {{images: {column}}}`"):
        fields(tmp_path / "a.parquet")
    assert fields(tmp_path / "a.parquet", columns={"images": column})[0]["images"] == [b"PNG"]


def test_a_key_of_a_part_that_nothing_reads_is_noted(recognise):
    record = {"messages": [{"role": "user", "content": [{"type": "text", "text": "Q", "lang": "en"}]}]}
    assert "'lang'" in recognise(record)["notes"][0]
    assert recognise(record, ignore=["lang"]) == {"messages": [{"role": "user", "content": "Q"}]}


def test_an_ignored_column_is_not_read_even_under_a_known_name(recognise):
    row = recognise(PAIR | {"instructions": ["Chop.", "Fry."], "weight": 0}, ignore=["instructions", "weight"])
    assert (row["prompt"], row["completion"]) == ("Q", "A")


def test_every_unread_column_is_listed_but_for_those_accounted_for():
    rows = [Row("a", 1, {"meta": {"id": 1, "Notes": 2}}), Row("a", 2, {"meta": {"reward": 1, "url": 2, "answers": 3}})]
    options = RowOptions(ignore=["notes"], keep=["reward"], columns={"completion": "answers.0"})
    assert unread_columns(rows, options) == ["id", "url"]


def test_a_truth_value_is_an_answer_and_a_list_is_not(recognise):
    assert recognise(PAIR | {"answer": True})["completion"] == "true"
    with pytest.raises(ValueError, match=r"`columns: \{completion: answer.0\}`"):
        recognise(PAIR | {"answer": ["A", "B"]})
    assert recognise(PAIR | {"answer": ["A", "B"]}, columns={"completion": "answer.0"})["completion"] == "A"


def test_a_flag_that_is_honoured_is_not_listed_as_unread(tmp_path):
    rows = [{"prompt": "Q", "completion": "A", "train": n, "loss": 2.5, "id": n} for n in (0, 1)]
    assert sorted(prepare(tmp_path, rows).unread_columns) == ["id", "loss"]


@pytest.mark.parametrize(
    "more", [{"label_ids": [-100, 2]}, {"output_ids": [3]}, {"prompt_length": 1}, {"answer_start_idx": 1}]
)
def test_targets_beside_token_ids_are_not_passed_over(recognise, more):
    with pytest.raises(ValueError, match="the targets"):
        recognise({"input_ids": [1, 2]} | more)
    assert "notes" not in recognise({"text": "T"} | more)


def test_advice_names_only_a_field_that_the_shape_has(recognise):
    assert "`columns" not in recognise({"text": "T", "system": "S"})["notes"][0]
    pair = {"prompt": "Q", "chosen": "A", "rejected": ["B", "C"]}
    for prompt in "Q", [{"role": "user", "content": "Q"}]:
        with pytest.raises(ValueError, match=r"`columns: \{rejected: rejected.0\}`"):
            recognise(pair | {"prompt": prompt}, task="preference")
    assert recognise(pair, task="preference", columns={"rejected": "rejected.0"})["sequences"][1]["completion"] == "B"


@pytest.mark.parametrize(
    "more", [{}, {"chat_template": "none"}, {"chat_template": "none", "ops": ["document_deduplicator"]}]
)
@pytest.mark.parametrize(
    ("row", "task"),
    [
        (PAIR, None),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "preference"),
        ({"chosen": "Q A", "rejected": "Q B"}, "preference"),
    ],
)
def test_a_row_of_weight_0_has_no_loss_with_or_without_a_template(tmp_path, row, task, more):
    store = prepare(tmp_path, [row | {"weight": 0}, row | {"weight": 1}], task=task, **more)
    assert store.tokens(0)[0].tolist() == store.tokens(1)[0].tolist()
    assert (store.tokens(0)[1].any(), store.tokens(1)[1].any(), store.unread_columns) == (False, True, [])


def test_a_preference_between_chats_may_have_weight_0(tmp_path):
    chats = {side: [{"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
    rows = [{"prompt": "Q", **chats, "weight": weight} for weight in (0, 1)]
    assert (prepare(tmp_path, rows, task="preference").supervised > 0).tolist() == [False, True]


def test_a_kept_number_is_never_rounded(recognise):
    assert recognise(PAIR | {"id": 2**53}, keep=["id"])["keep"] == {"id": 2**53}
    with pytest.raises(ValueError, match="would be rounded"):
        recognise(PAIR | {"id": 2**53 + 1}, keep=["id"])
