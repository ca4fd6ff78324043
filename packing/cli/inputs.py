"""From what the command line names to a plan."""

import argparse
import glob
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packing.cli.arguments import PLANNING
from packing.cli.length_files import holds_lengths, length_files_in, read_lengths
from packing.core.checks import check_positive
from packing.core.paths import absolute, is_file, is_url, join
from packing.core.published import local_folder
from packing.plan import MANIFEST, PackPlan, Settings, is_plan, make_plan, past_of, replan

if TYPE_CHECKING:
    from packing.recipe import Recipe

PLAN, RECIPE, LENGTHS, DATA = "a stored plan", "a recipe", "a file of lengths", "data"
_REPACKING = "max_length", "strategy", "oversize_policy", "align", "multiple_of"


class Inputs:
    """Paths of one `kind`, with the planning options that were given."""

    def __init__(self, paths: Sequence[str], arguments: argparse.Namespace) -> None:
        self.paths = [path for given in paths for path in _found(given)]
        self._changes: dict[str, Any] = {}
        self.options = _options(arguments)
        kinds = [_kind(path) for path in self.paths]
        self.kind = kinds[0]
        for path, kind in zip(self.paths[1:], kinds[1:], strict=True):
            if kind != self.kind or kind in (PLAN, RECIPE):
                raise ValueError(
                    f"{self.paths[0]} is {self.kind} and {path} is {kind}; give one recipe, one plan, "
                    "or files that all hold data or all hold lengths."
                )
        if twice := [path for path, count in Counter(self.paths).items() if count > 1]:
            raise ValueError(f"{twice[0]} is given twice; give it once, and repeat it with --epochs.")
        if self.kind in (LENGTHS, DATA) and "max_length" not in self.options:
            raise ValueError("files do not say how long a pack is; give --max-length, such as --max-length 2048.")

    def plan(self, split: str = "train", insights: bool = False) -> PackPlan:
        if self.kind == PLAN:
            return self._stored(split)
        if self.kind == LENGTHS:
            return self._of_lengths(split)
        from packing.recipe import plan_split

        return plan_split(self.recipe(), split, cache_plan=False, insights=insights, for_training=False)[1]

    def change_run(self, continue_from: dict[str, Any] | None, exclude: list[str] | None) -> None:
        """Rows to `exclude` are added to those that a recipe names."""
        if self.kind == LENGTHS and (exclude or "skip" in (continue_from or ())):
            raise ValueError("files of lengths have no rows to leave out; drop --exclude and --skip-steps.")
        self._changes = {"continue_from": continue_from} if continue_from else {}
        if exclude:
            # A file is looked for from here, not from the recipe's folder.
            given = [absolute(each) if Path(each).is_file() else each for each in exclude]
            own = self.recipe().as_mapping().get("exclude", [])
            self._changes["exclude"] = [*([own] if isinstance(own, str) else own), *given]

    def held_out(self, train: PackPlan) -> list[str]:
        """The splits beside the training plan."""
        return self.recipe().splits[1:] if self.kind == RECIPE else list(train.provenance.splits or ())

    def has_all_splits(self, train: PackPlan) -> bool:
        """Not so after `plan.save`, which writes one."""
        if self.kind != PLAN:
            return True
        splits = train.provenance.splits
        return splits is not None and all(Path(self.paths[0], split).is_dir() for split in splits)

    def recipe(self) -> "Recipe":
        from packing.recipe import Recipe

        keys = {name: value for name, value in self.options.items() if name != "epochs"} | self._changes
        if (
            isinstance(keys.get("tokenizer"), str) and Path(keys["tokenizer"]).exists()
        ):  # From here, not from the recipe's folder.
            keys["tokenizer"] = str(Path(keys["tokenizer"]).absolute())
        if self.kind == RECIPE:
            self._refuse(["epochs"], "a recipe gives each source its own; change them there")
            return Recipe.load(self.paths[0], **keys)
        recipe = Recipe.for_files(self.paths, **keys)
        epochs = zip(recipe.names, self._epochs(), strict=True) if "epochs" in self.options else ()
        return Recipe.load(recipe, **{f"sources.{name}.epochs": number for name, number in epochs})

    def _stored(self, split: str) -> PackPlan:
        fixed = [name for name in self.options if name not in _REPACKING]
        self._refuse(fixed, "a stored plan has drawn its samples already; give its recipe instead")
        if split == "train":
            plan = PackPlan.load(self.paths[0])
        else:
            from packing.recipe import load_split

            plan = load_split(Path(self.paths[0]), split)
        if all(getattr(plan.settings, name) == value for name, value in self.options.items()):
            return plan
        other = replan(plan, **self.options)
        # What was recorded about the stored packing does not hold for this one.
        reports = [source.ops for source in other.provenance.sources]
        return other.with_source_facts(
            ops=[each and each | {"steps": [s for s in each["steps"] if s["kind"] != "oversize"]} for each in reports]
        )

    def _of_lengths(self, split: str) -> PackPlan:
        from packing.recipe.keys import PlanKeys
        from packing.select.oversize import refusal_to_drop

        others = [name for name in self.options if name not in (*PlanKeys.model_fields, "epochs") or name == "limits"]
        self._refuse(others, "files of lengths are counted already, and take only the keys for packing; leave it out")
        if split != "train":
            raise ValueError(f"files of lengths have no {split} split; leave --split out.")
        options = PlanKeys(**{name: value for name, value in self.options.items() if name != "epochs"}).plan_options()
        epochs = self._epochs()
        files = list(map(Path, self.paths))
        stems = [file.name.partition(".")[0] or file.name for file in files]
        names = [stem if stems.count(stem) == 1 else str(path) for stem, path in zip(stems, self.paths, strict=True)]
        lengths = [read_lengths(file) for file in files]
        sizes, earlier = [len(each) for each in lengths], self._changes.get("continue_from")
        past = past_of(earlier and (earlier["plan"], earlier["packs"]), sizes, names)
        settings = Settings.of(options, sizes, epochs, "random", names, past.packs if past else 0)
        plan = make_plan(lengths, settings, {}, names, past=past)
        if self.options.get("oversize_policy"):
            return plan
        kept = [~mask for mask in options.dropped(lengths, {})]
        return plan.with_provenance(refusal=refusal_to_drop(names, lengths, {}, kept, options))

    def _epochs(self) -> list[float]:
        epochs = [check_positive("--epochs", value) for value in self.options.get("epochs", [1])]
        if len(epochs) not in (1, len(self.paths)):
            raise ValueError(f"--epochs has {len(epochs)} numbers; give one, or one for each file ({len(self.paths)}).")
        return epochs * (len(self.paths) // len(epochs))

    def _refuse(self, options: Sequence[str], reason: str) -> None:
        for name in options:
            if name in self.options:
                given = f"--{name.replace('_', '-')}" if name in PLANNING else f"--set {name}"
                raise ValueError(f"{given} does not apply here: {reason}.")


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The recipe's keys that are given by a flag of their own, or by --set."""
    options = {name: value for name in PLANNING if (value := getattr(arguments, name)) is not None}
    for key, text in arguments.set:
        from packing.core.validation import located, read_number
        from packing.recipe.document import parse_yaml

        if key in options:
            raise ValueError(f"{key} is given twice; give it once.")
        if key == "epochs":
            raise ValueError("epochs belong to a source; give --set sources.NAME.epochs=2, or for files --epochs 2.")
        with located(f"--set {key}"):
            options[key] = read_number(parse_yaml(text)) if key in PLANNING else parse_yaml(text)
    return options


def _found(given: str) -> list[str]:
    """A plan at a URL is given as its local copy, and a folder or pattern of files of lengths as those files."""
    if is_url(given):
        url = absolute(given)
        return [str(local_folder(url)) if not glob.has_magic(url) and is_file(join(url, MANIFEST)) else url]
    path = Path(given).expanduser()
    if path.name == MANIFEST and is_plan(path.parent):
        return [str(path.parent)]
    # A quoted pattern, a range in braces and the prefix of a .bin/.idx pair are left to the readers.
    if not (given and (path.exists() or glob.has_magic(given) or "{" in given or Path(f"{path}.idx").exists())):
        from packing.prepare.readers.file_names import looks_like_hub

        hub = f" For a dataset on the hub, write a recipe with the source {{hub: {given}}}." * looks_like_hub(given)
        raise FileNotFoundError(f"there is no file or folder {given!r}; check the path.{hub}")
    of_lengths = not path.is_file() and _kind(str(path)) == DATA and length_files_in(path)
    return list(map(str, of_lengths or [path]))


def _kind(given: str) -> str:
    path = Path(given)
    is_recipe = path.suffix.lower() in (".yaml", ".yml")
    if is_url(given):
        if is_recipe:
            raise ValueError(f"{given} is a recipe at a URL; copy it to this machine. Its sources may be URLs.")
        return DATA
    if path.is_dir():
        # Without its manifest it is still a plan, and opening it says what is missing.
        return PLAN if is_plan(path) or any(path.glob("offsets.*.npy")) else DATA
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a pipe or a device, which cannot be read twice; save it to a file first.")
    if is_recipe:
        return RECIPE
    return LENGTHS if path.is_file() and holds_lengths(path) else DATA
