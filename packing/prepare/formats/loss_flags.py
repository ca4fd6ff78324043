"""The ways in which rows, turns and parts say what is not to be learnt: flags, weights and verdicts."""

from collections.abc import Mapping

from packing.core.checks import shown
from packing.prepare.formats.columns import Context, plain
from packing.prepare.formats.values import as_list, as_number, as_object, as_string
from packing.prepare.rows import Record, Turn

FLAGS = ("weight", "loss", "loss_mask", "train", "training", "masked", "loss_weight", "loss_scale", "trainable")
RANGES = ("train_detail", "training_detail")
# Plain names of columns.
WEIGHTS = frozenset(
    f"{of}weight{s}" for of in ("", "loss", "sample", "example", "row", "doc", "train") for s in ("", "s")
) | {"lossscale", "lossmask", "advantage", "advantages"}
ROW_FLAGS = WEIGHTS - {"advantage", "advantages"} | {*map(plain, FLAGS), "mask"}
VERDICTS = frozenset(
    start + word
    for start in ("", "is")
    for word in ("correct", "correctness", "good", "desirable", "preferred", "passed", "success", "resolved")
) | {"ischosen", "label", "labels", "ktotag", "ktolabel", "answercorrect", "thumbsup", "liked"}
# The others judge a whole run, as a reward does.
_ON_THE_LAST_ANSWER = {name for name in VERDICTS if not name.endswith(("passed", "success", "resolved"))}
_BAD = ("bad", "wrong", "incorrect", "undesirable", "rejected", "fail", "failed")


def take_weight(item: Record, context: Context) -> int | None:
    """Removes the flags of a turn or a part, and gives what they say."""
    flags = {key: item.pop(key) for key in FLAGS if key in item}
    weights = {}
    for key, value in flags.items():
        if (number := as_number(value)) in (0, 1):
            weights[key] = int(number != (key == "masked"))  # torchtune's is the opposite of a weight.
        elif not context.ignores(key):
            raise ValueError(
                f"{key} is {shown(value)}; use 1 to learn from it or 0 not to, or set `ignore: [{key}]` to learn "
                "fully from all that is not 0"
            )
    if len(set(weights.values())) > 1:
        raise ValueError(f"the turn gives its weight twice, as {' and '.join(map(repr, weights))}; keep one")
    return next(iter(weights.values()), None)


def ranges_as_parts(name: str, ranges: object, content: object) -> list[Record]:
    """Axolotl's ranges of characters, with both ends included. What no range covers is not learnt."""
    text, parts, done = as_string(f"the content beside {name}", content), [], 0
    for entry in as_list(name, ranges):
        given = as_object(f"an entry of {name}", entry)
        first, last = (_offset(given.get(key)) for key in ("begin_offset", "end_offset"))
        if not done <= first <= last or "train" not in given:
            raise ValueError(f"{name} has {shown(entry)}; give begin_offset, end_offset and train, in order")
        parts += [{"text": text[done:first], "train": False}, {"text": text[first : last + 1], "train": given["train"]}]
        done = last + 1
    return [part for part in (*parts, {"text": text[done:], "train": False}) if part["text"]]


def _offset(value: object) -> int:
    number = as_number(value)
    return -1 if number is None or number % 1 else int(number)


def is_row_flag(column: str, value: object, fields: Mapping[str, object]) -> bool:
    """Whether a column is a flag, with a value that can be honoured on a row of this shape."""
    name = plain(column)
    if name == "mask":  # NeMo names the roles that have no loss.
        return _roles(value) <= {"user", "system"}
    if name == "lossscale" and value in ("default", "last_round"):  # ms-swift.
        return True
    if name not in ROW_FLAGS or (number := as_number(value)) not in (0, 1):
        return False
    return name != "masked" or not number or "text" not in fields  # A document may be "masked" in other ways.


def _roles(value: object) -> set[str]:
    return set(value.lower().replace(",", " ").split()) if isinstance(value, str) else {""}


def apply_row_flag(column: str, value: object, fields: Record) -> bool:
    """Masks what a column of the row masks. False if its value is none that we know."""
    name = plain(column)
    shapes = fields.get("sequences", [fields])
    if name == "mask" and "assistant" in _roles(value) and "messages" in shapes[0]:
        raise ValueError(
            f"{column} is {shown(value)}, so the user's turns are to be learnt, which only an assistant's can be; "
            f"swap the roles with `convert`, or set `ignore: [{column}]` to learn the assistant's"
        )
    if not is_row_flag(column, value, fields):
        return False
    for shape in shapes:
        turns = shape.get("messages", [])
        if value == "last_round":
            _mask(turns[: last_answer(turns)])
        elif as_number(value) == (name == "masked"):
            shape["unlearnt"] = True
            _mask(turns)
            if "input_ids" in shape:
                shape["loss_mask"] = [0] * len(shape["input_ids"])
    return True


def last_answer(turns: list[Turn]) -> int:
    """Where it begins: after the last question that has one. Its calls and their results are part of it."""
    roles = [turn["role"] for turn in turns]
    while roles and roles[-1] != "assistant":
        roles.pop()
    return max((number + 1 for number, role in enumerate(roles) if role == "user"), default=0)


def apply_kept_verdicts(fields: Record) -> None:
    """A label such as KTO's is about the last answer, so the earlier ones must not share its reward or its blame."""
    names = (plain(name.rpartition(".")[2]) for name, kept in fields["keep"].items() if not isinstance(kept, list))
    if not _ON_THE_LAST_ANSWER.isdisjoint(names):
        turns = fields.get("messages", [])
        _mask([turn for turn in turns[: last_answer(turns)] if "weight" not in turn])


def _mask(turns: list[Turn]) -> None:
    for turn in turns:
        if turn["role"] == "assistant":
            turn["weight"] = 0


def is_bad(verdict: object) -> bool:
    """Whether the value of a column such as `label` marks the answer as a bad one."""
    return as_number(verdict) in (0, -1) or (isinstance(verdict, str) and verdict.strip().lower() in _BAD)
