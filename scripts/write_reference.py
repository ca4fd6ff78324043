"""Writes the manual's tables of recipe keys and of the command's flags, from the code.

Run it after changing a key or a flag: python scripts/write_reference.py
"""

import argparse
import json
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from packing.cli.arguments import parsers
from packing.prepare import SourceOptions
from packing.prepare.formats.options import RowOptions
from packing.prepare.readers import ReadOptions
from packing.recipe.keys import DataKeys, PlanKeys, RecipeKeys, ShareKeys

REFERENCE = Path(__file__).parents[1] / "docs/reference"
NOTICE = "<!-- Written by scripts/write_reference.py. Change the code, and run that. -->"
KEYS_OPENING = """\
Only `max_length` and `sources` are required. [Recipes](../guides/recipes.md) has the keys that most people need.
*Where* says whether a key stands at the top of the recipe, in an entry of `sources`, or in either. In a source it
overrides the top. Paths are relative to the recipe.

Fractions, epochs and weights may be percentages (`10%`). Budgets and `rows` take `5e8`, `500M` or `1,000,000`."""
COMMAND_OPENING = "[Inspecting a run](../guides/inspecting.md) shows the commands at work."
TYPES = {"string": "text", "integer": "whole number", "boolean": "true or false", "array": "list", "object": "mapping"}
Schema = dict[str, Any]

# A key is listed in the first group that has it, and any other in the last.
GROUPS: dict[str, Iterable[str]] = {
    "Sources": ["sources", "name", *DataKeys.model_fields, "rows"],
    "The mix": ["epochs", "weight", *ShareKeys.model_fields, "total_packs", "max_epochs", "stages", "sampling"],
    "Packing": [*PlanKeys.model_fields, "oversize"],
    "Held-out data": ["validation", "test", "split_by", "split_seed", "ops_on_held_out"],
    "Cleaning": ["ops", "exclude", "decontaminate", "on_error"],
    "Rows": RowOptions.model_fields,
    "Files": ReadOptions.model_fields,
    "Tokens and media": SourceOptions.model_fields,
    "The run": RecipeKeys.model_fields,
}
INNER = {"An entry of `stages`": "StageKeys", "`continue_from`": "ContinueKeys"}


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in (header, *rows)]
    return "\n".join([f"| {lines[0]} |", "|---" * len(header) + "|", *(f"| {line} |" for line in lines[1:])])


def kinds(key: Schema) -> Iterator[str]:
    if "$ref" in key:
        yield "mapping"
    elif "anyOf" in key:
        yield from (kind for each in key["anyOf"] for kind in kinds(each))
    elif "enum" in key or "const" in key:
        yield from map(literal, key.get("enum") or [key["const"]])
    elif "pattern" in key:  # A number, which may be written as text.
        yield TYPES.get(key["type"][0], "number")
    elif key["type"] != "null":
        yield from (TYPES.get(each, each) for each in ([key["type"]] if isinstance(key["type"], str) else key["type"]))


def literal(value: object) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def cells(name: str, model: Schema) -> list[str]:
    """The key's type, default and meaning."""
    key = model["properties"][name]
    default = "" if key.get("default") in (None, [], {}) else literal(key["default"])
    required = name in model.get("required", ())
    return [", ".join(dict.fromkeys(kinds(key))), "required" if required else default, key["description"]]


def keys_page() -> Iterator[str]:
    top = RecipeKeys.model_json_schema()
    models = top["$defs"]
    source = models["SourceKeys"]
    left = top["properties"].keys() | source["properties"].keys()
    yield from ("# Recipe keys", NOTICE, KEYS_OPENING)
    for title, names in GROUPS.items():
        rows = []
        for name in [name for name in names if name in left]:
            left.remove(name)
            places = {"top": top, "source": source}
            found = {where: cells(name, model) for where, model in places.items() if name in model["properties"]}
            if found.get("top") == found.get("source"):
                found = {"either": found["top"]}
            rows += [[f"`{name}`", where, *rest] for where, rest in found.items()]
        yield from (f"## {title}", table(["Key", "Where", "Type", "Default", "Meaning"], rows))
    if left:
        raise ValueError(f"give {sorted(left)} a place in GROUPS.")
    for title, model in INNER.items():
        rows = [[f"`{name}`", *cells(name, models[model])] for name in models[model]["properties"]]
        yield from (f"## {title}", table(["Key", "Type", "Default", "Meaning"], rows))


def flag(action: argparse.Action) -> list[str]:
    value = {None: "{}", "+": "{}...", "*": "[{}...]", "?": "[{}]", 0: ""}[action.nargs].format(action.metavar)
    written = f"{', '.join(action.option_strings)} {value}".strip()
    meaning = str(action.help).replace("%%", "%")
    return [f"`{written}`", meaning[0].upper() + meaning[1:]]


def command_page() -> Iterator[str]:
    """The groups of flags that have a description are shared by several commands, and stand once, at the end."""
    shared: dict[str, argparse._ArgumentGroup] = {}
    yield from ("# The command", NOTICE, COMMAND_OPENING)
    for name, parser in list(parsers().items())[1:]:
        common = {str(group.title): group for group in parser._action_groups if group.description}
        actions = [
            action for group in parser._action_groups if not group.description for action in group._group_actions
        ]
        examples = textwrap.indent(str(parser.epilog).partition("\n")[2], "  ")
        yield from (f"## {name}", str(parser.description), examples)
        if own := [flag(action) for action in actions if action.dest != "help"]:
            yield table(["Argument", "Meaning"], own)
        if links := [f"[{title}](#{title.replace(' ', '-')})" for title in common]:
            yield f"It also takes the flags for {' and '.join(links)}."
        shared = common | shared
    for title, group in shared.items():
        flags = table(["Flag", "Meaning"], map(flag, group._group_actions))
        yield from (f"## {title.capitalize()}", " ".join(str(group.description).split()), flags)


def pages() -> dict[Path, str]:
    written = {"recipe-keys.md": keys_page(), "command.md": command_page()}
    return {REFERENCE / name: "\n\n".join(blocks) + "\n" for name, blocks in written.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
