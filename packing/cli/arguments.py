"""The command line. It imports nothing heavy, so values are checked by the code that uses them."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from packing.cli import cache
from packing.core.progress import printable

Command = Callable[..., argparse.ArgumentParser]  # Adds one, given its name, purpose, usage and examples.

_PURPOSE = "Mix and pack training data, and look at the plan before you train."
TRAINERS = "trl", "llama-factory", "axolotl", "bridge"
_TARGET = "a recipe (.yaml), a built plan, data files, or files of lengths (.npy, one a line, or length,count)"

_OVERVIEW = """\
examples:
  packplan inspect data.jsonl --max-length 2048       how would this file pack?
  packplan inspect mix.yaml --html report.html        the whole run on one page
  packplan build mix.yaml -o plan                     tokenize, pack and store
  packplan show plan --step 120 --global-batch-size 64 --ranks 8
  packplan diff plan mix.yaml                         what has changed since?
  packplan verify plan
  packplan export plan --to trl -o packs              for another trainer

exit status: 0 fine, 1 a check failed or the plans differ, 2 a mistake in the input
Set PACKPLAN_TRACEBACK=1 to see where an error comes from."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, *texts: Any, **how: Any) -> None:
        super().__init__(*texts, **how)
        self.formatter_class = argparse.RawDescriptionHelpFormatter

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {printable(message)}\nSee `{self.prog} --help`.\n")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"packplan {version('packplan')}")
        parser.exit()


def _whole(text: str) -> int:
    """Also as the reports print it: 2,048."""
    groups = text.split(",")
    try:
        if len(groups) > 1 and (len(groups[0]) > 3 or any(len(group) != 3 for group in groups[1:])):
            raise ValueError
        return int("".join(groups))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None


def _share(text: str) -> float:
    try:
        share = float(text[:-1] + "e-2" if text.endswith("%") else text)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share; give one such as 0.95 or 95%")
    return share


def _count_or_share(text: str) -> int | float:
    if text.replace(",", "").isdigit() and not text.startswith("0,"):
        return _whole(text)
    if (share := _share(text)) == 1 and not text.endswith("%"):  # A threshold that could never be missed.
        raise argparse.ArgumentTypeError(f"{text!r} would allow every sample; write 1 for one sample, or 1%")
    return share


def _destination(text: str) -> str:
    if text in ("", "-"):  # An empty one is most often a shell variable that was not set.
        raise argparse.ArgumentTypeError(f"{text!r} is not a path; name a place")
    return text


def _assignment(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key.strip() and equals and value.strip()):  # An empty one is most often a shell variable that was not set.
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE; give one such as seed=7, or seed=null for none")
    return key.strip(), value


# The recipe keys that have a flag. Their defaults and checks are the recipe's.
PLANNING: dict[str, dict[str, Any]] = {
    "max_length": {"type": _whole, "help": "positions in a pack; files need it"},
    "tokenizer": {"help": "a hub name or a folder (for files, by default, bytes are counted)"},
    "epochs": {"nargs": "+", "type": float, "metavar": "E", "help": "for files: one for all, or one each (default: 1)"},
    "strategy": {"help": "one of steady (default), next_fit, lookahead, best_fit or optimal"},
    "oversize_policy": {"help": "for samples that fit no pack: drop, extend or error"},
    "mixing": {"help": "either exact (default) or bridge"},
    "align": {"type": _whole, "help": "pad each sample to a multiple of this"},
    "multiple_of": {"type": _whole, "help": "make the number of packs a multiple of this, such as the global batch"},
    "seed": {"type": _whole, "help": "decides every shuffle (default: 1234)"},
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = parsers()["packplan"]
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.exit(2, parser.format_help())
    return arguments


def parsers() -> dict[str, argparse.ArgumentParser]:
    """The program's, and then each command's."""
    top = _Parser("packplan", "%(prog)s COMMAND [options]", _PURPOSE, _OVERVIEW)
    top.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = top.add_subparsers(prog="packplan", dest="command", metavar="COMMAND")

    def command(name: str, purpose: str, usage: str, *examples: str) -> argparse.ArgumentParser:
        epilog = "examples:" + "".join(f"\n  packplan {name} {example}".rstrip() for example in examples)
        description = f"{purpose[0].upper()}{purpose[1:]}."
        return commands.add_parser(
            name, help=purpose, usage=f"%(prog)s {usage}", description=description, epilog=epilog
        )

    for add in _inspect, _build, _show, _diff, _verify, _export, _cache, _schema:
        add(command)
    return {"packplan": top, **commands.choices}


def _inspect(command: Command) -> None:
    parser = command(
        "inspect",
        "report packs, fill, mix and steps, and warn of what looks wrong",
        "INPUT... [options]",
        "mix.yaml --global-batch-size 256 --ranks 32",
        "mix.yaml --set total_packs=640",
        "chat.jsonl --max-length 4096 --tokenizer openai-community/gpt2",
        "a.npy b.csv --max-length 2048 --epochs 1 0.5",
        "plan --compare 2048 8192",
        "plan --json --min-fill 98% --max-dropped 1%",
    )
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help=_TARGET)
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")
    parser.add_argument("--html", type=_destination, metavar="OUT", help="also write one self-contained page")
    parser.add_argument(
        "--compare",
        nargs="*",
        type=_whole,
        metavar="N",
        help="set padding and the strategies side by side, also at these lengths (default: half and double)",
    )
    checks = parser.add_argument_group("thresholds (exit 1 when missed)")
    checks.add_argument("--min-fill", type=_share, metavar="SHARE", help="the least fill, such as 0.98 or 98%%")
    checks.add_argument(
        "--max-dropped", type=_count_or_share, metavar="N", help="the most samples dropped, or a share such as 1%%"
    )
    _add_steps(parser)
    _add_planning(parser)


def _build(command: Command) -> None:
    parser = command(
        "build",
        "tokenize and pack, and store the plan in a folder",
        "INPUT... -o PLAN [options]",
        "mix.yaml -o plan",
        "mix.yaml -o s3://bucket/plan --ray",
        "mix.yaml -o second --continue-from first --step 100 --global-batch-size 64",
    )
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a recipe (.yaml), data files, or files of lengths")
    parser.add_argument(
        "-o", "--output", required=True, type=_destination, metavar="PLAN", help="a folder or URL; replaces a plan"
    )
    parser.add_argument("--ray", nargs="?", const=True, default=False, metavar="ADDRESS", help="tokenize on Ray")
    add = parser.add_argument_group("changing a run").add_argument
    add("--continue-from", type=_destination, metavar="PLAN", help="keep the packs that a run has used of this plan")
    add("--step", type=_whole, metavar="N", help="the steps of --global-batch-size that it has finished")
    add("--skip-steps", type=_whole, metavar="N", help="leave out the rows of that plan's next N steps")
    add("--exclude", nargs="+", metavar="ROWS", help="leave out rows, as FILE:LINE or in a file that lists them")
    _add_steps(parser)
    _add_planning(parser, splits=False)


def _show(command: Command) -> None:
    parser = command(
        "show",
        "print the samples of a step or a pack, or find one sample",
        "INPUT... (--step N | --pack N | --sample SOURCE:INDEX) [options]",
        "plan --step 120 --global-batch-size 64 --ranks 8",
        "plan --pack 7",
        "plan --sample maths:42",
    )
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help=_TARGET)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--step", type=_whole, metavar="N", help="a training step, from 0")
    what.add_argument("--pack", type=_whole, metavar="N", help="a pack, from 0")
    what.add_argument("--sample", metavar="SOURCE:INDEX", help="tell where this sample is served")
    parser.add_argument("--rank", type=_whole, metavar="N", help="only this rank's part of the step")
    parser.add_argument("--no-text", action="store_true", help="list the samples without their text")
    _add_steps(parser)
    _add_planning(parser)


def _diff(command: Command) -> None:
    parser = command(
        "diff",
        "say how two plans differ, and from which step on",
        "A B [options]",
        "old-plan new-plan --global-batch-size 64",
        "plan mix.yaml",
    )
    parser.add_argument("a", metavar="A", help="a recipe, a plan's folder, or one file of data or of lengths")
    parser.add_argument("b", metavar="B", help="another")
    _add_steps(parser)
    _add_planning(parser)


def _verify(command: Command) -> None:
    parser = command(
        "verify",
        "check a plan's checksums, guarantees and sources",
        "INPUT... [options]",
        "plan",
        "plan --skip-sources     on a machine without the original files",
    )
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help=_TARGET)
    parser.add_argument("--skip-sources", action="store_true", help="do not look at the original files")
    _add_planning(parser, splits=False)


def _export(command: Command) -> None:
    parser = command(
        "export",
        "write the packs as another trainer reads them, and print its settings",
        "INPUT... --to NAME -o FOLDER [options]",
        "plan --to trl -o packs",
        "mix.yaml --to axolotl -o packs > data.yaml",
    )
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a built plan, a recipe (.yaml), or data files")
    add("--to", required=True, choices=TRAINERS, metavar="NAME", help=f"one of {', '.join(TRAINERS)}")
    add("-o", "--output", required=True, type=_destination, metavar="FOLDER", help="a new folder, or an earlier export")
    _add_planning(parser, splits=False)


def _cache(command: Command) -> None:
    parser = command(
        "cache",
        "list what the cache holds, or remove what has gone unused",
        "[--older-than AGE] [--max-size SIZE] [options]",
        "",
        "--older-than 30d",
        "--max-size 200GB --dry-run",
    )
    cache.add_arguments(parser)


def _schema(command: Command) -> None:
    command("schema", "print a JSON Schema of recipes, for editors", "", "> recipe.schema.json")


def _add_steps(parser: argparse.ArgumentParser) -> None:
    about = "With none given, reports assume a step of `multiple_of` or 64 packs, on up to 8 ranks."
    add = parser.add_argument_group("training steps", about).add_argument
    add("--global-batch-size", type=_whole, metavar="N", help="packs in a step, on all ranks and accumulated")
    add(
        "--ranks",
        "--data-parallel-size",
        dest="data_parallel_size",
        type=_whole,
        metavar="N",
        help="data-parallel ranks (default: 1)",
    )
    add("--micro-batch-size", type=_whole, metavar="N", help="packs that a rank takes at a time (default: 1)")


def _add_planning(parser: argparse.ArgumentParser, splits: bool = True) -> None:
    about = "These override a recipe's keys. A stored plan's samples are packed again, in memory."
    add = parser.add_argument_group("planning", about).add_argument
    for name, how in PLANNING.items():
        placeholder: dict[str, Any] = {"metavar": "N" if "type" in how else "NAME"}
        add(f"--{name.replace('_', '-')}", **placeholder | how)
    add(
        "--set",
        action="append",
        default=[],
        type=_assignment,
        metavar="KEY=VALUE",
        help="any recipe key, as YAML: total_packs=640, sources.maths.weight=3, validation=null; may be repeated",
    )
    if splits:
        add("--split", default="train", metavar="NAME", help="which split: train (default), validation or test")
