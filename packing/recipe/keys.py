"""Every key that a recipe may have, with its type, its default and its meaning."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    StrictInt,
    Tag,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from packing.core.checks import shown
from packing.core.validation import (
    PERCENT,
    THOUSANDS,
    Count,
    Flag,
    Keys,
    Text,
    Word,
    Words,
    fix,
    number,
    one_of,
    positive,
    read_number,
    whole,
)
from packing.media.kinds import COSTS
from packing.plan import MIXINGS, POLICIES, SAMPLINGS, SHUFFLES, PlanOptions
from packing.prepare import SourceOptions
from packing.select import SPLIT_SEED
from samplers.epochs import UNITS

_SAME_FOR_ALL = ("tokenizer", "trust_remote_code", "layout")

_Path = Annotated[Word, fix("give a path, in quotes if need be")]
_Paths = Annotated[Words, Field(min_length=1), fix("give a path or a list of them, in quotes if need be")]
_Seed = Annotated[int, whole(0, 2**63 - 1)]
_Amount = Annotated[float, positive(or_zero=True)]
_Budget = Annotated[float, positive(THOUSANDS)]
_BySource = Annotated[dict[str, _Amount | None], fix("map the names of sources to numbers")]
_Rows = Annotated[Words, fix('give rows such as "data.jsonl:17", or text files with one of those a line')]
_HOLD_OUT = "give a fraction below 1, such as 0.02, or, in an entry of `sources`, files"
_Fraction = Annotated[float, number(float, PERCENT, _HOLD_OUT, ge=0, lt=1)]


def _options(*names: str) -> Any:
    """These fields of `SourceOptions`. What they mean together is checked once a source has all of its own."""
    fields: dict[str, Any] = {name: (each.annotation, each) for name, each in SourceOptions.model_fields.items()}
    return pydantic.create_model("Options", __base__=Keys, **{name: fields[name] for name in names})


_RunOptions = _options(*_SAME_FOR_ALL)
_SharedOptions = _options(*(name for name in SourceOptions.model_fields if name not in (*_SAME_FOR_ALL, "ops_folder")))
_limits: dict[str, Any] = dict.fromkeys(COSTS, (Count | None, None))
Limits = pydantic.create_model("Limits", __base__=Keys, **_limits)


class DataKeys(Keys):
    """Where rows are."""

    path: _Paths | None = None
    """A file, folder, glob or URL, or a list of them."""
    hub: Text | None = None
    """The name of a dataset on the Hugging Face hub, in place of `path`."""
    subset: Text | None = None
    """Which of the `hub` dataset's subsets."""
    split: Text | None = None
    """Which of the `hub` dataset's splits; by default `train`."""
    revision: Text | None = None
    """A branch, tag or commit of the `hub` dataset; the plan records the commit that was read."""
    dataset: Annotated[object, WithJsonSchema({"type": "array"})] = None
    """From Python, a `datasets.Dataset` or a list of rows, in place of `path`."""


class SharedKeys(_SharedOptions):  # type: ignore[misc, valid-type]
    """Those that stand at the top for all sources, or in one."""

    sampling: Annotated[str, one_of(*SAMPLINGS)] = "random"
    """`sequential` draws a source's rows in the order of its files."""
    max_epochs: Annotated[float, positive()] | None = None
    """The most times that a source may be repeated over the whole run."""
    validation: _Fraction | None = None
    """The fraction of every source's rows to hold out for validation, such as `2%`."""
    test: _Fraction | None = None
    """The fraction of every source's rows to hold out for the test split."""
    ops_on_held_out: Flag = False
    """Whether held-out files also go through the `ops` at the top."""
    oversize: Annotated[str, one_of("split", "keep")] | None = None
    """Whether a document longer than a pack is cut into pieces; by default it is, unless `oversize_policy` is given."""
    exclude: _Rows = Field(default=[])
    """Rows to leave out, as `file:line` or in text files that list them; a source's add to those at the top."""
    decontaminate: Annotated[
        Literal[False] | dict[str, Any] | Word | list[Word],
        fix("give the benchmarks' files, as in {against: [test.jsonl]}"),
    ] = False
    """Benchmark files, or `{against: FILES, ngram: 13}`: rows that share text with them are not trained on."""

    @field_validator("oversize", mode="before")
    @staticmethod
    def _no_policy(value: object) -> object:
        if value in POLICIES:
            raise ValueError(
                f"oversize is {value!r}, which is for all sources; write `oversize_policy: {value}` at the top."
            )
        return value


def _kind_of_held_out(value: object) -> str:
    """Text is a file, unless it is a number."""
    is_number = not isinstance(read_number(value), str | list) or str(value).endswith("%")
    return "data" if isinstance(value, dict | DataKeys) else "fraction" if is_number else "files"


_HeldOut = Annotated[
    Annotated[_Fraction, Tag("fraction")] | Annotated[_Paths, Tag("files")] | Annotated[DataKeys, Tag("data")],
    Discriminator(_kind_of_held_out),
    fix(_HOLD_OUT),
    WithJsonSchema({"type": ["number", "string", "array", "object"]}),
]


class SourceKeys(DataKeys, SharedKeys):
    """An entry of `sources`."""

    name: Annotated[Word | StrictInt, fix("give it as text, in quotes if need be")] | None = None
    """For reports, stages, shuffles and continuing; by default the file's name without its ending."""
    epochs: _Amount | None = None
    """How many times its rows are served, 1 unless the mix is by weights; 0 switches the source off."""
    weight: _Amount | None = None
    """Its share of the mix, counted in `unit`; if one source has a weight, all need one."""
    rows: Annotated[int, whole(endings=THOUSANDS)] | None = None
    """Takes only so many of its rows, chosen by `split_seed` and their content."""
    validation: _HeldOut | None = None  # type: ignore[assignment]
    """Its rows for validation: a fraction, files, or `{split: NAME}` for another split of its `hub`."""
    test: _HeldOut | None = None  # type: ignore[assignment]
    """Its rows for the test split, given as for `validation`."""


class ShareKeys(Keys):
    """How shares become epochs, for the whole run or in a stage."""

    unit: Annotated[str, one_of(*UNITS)] = "samples"
    """What weights and `temperature` share out."""
    temperature: Annotated[float, positive()] | None = None
    """In place of weights: 1 keeps the sources' natural shares, and more evens them out."""
    total_samples: _Budget | None = None
    """A budget in samples, such as `2M`."""
    total_tokens: _Budget | None = None
    """A budget in tokens, such as `500M`."""
    total_supervised_tokens: _Budget | None = None
    """A budget in tokens under loss."""


class StageKeys(ShareKeys):
    """An entry of `stages`."""

    epochs: _BySource | None = None
    """Each source's epochs in this stage, by name; one that is not named sits it out."""
    weights: _BySource | None = None
    """Each source's share in this stage, by name; one that is not named sits it out."""


class ContinueKeys(Keys):
    """The value of `continue_from`."""

    plan: _Path
    """The built plan that the run has used."""
    packs: Annotated[int, whole(0)]
    """The packs that it has trained on: its optimizer steps times the global batch size."""
    skip: Annotated[int, whole(0)] = 0
    """Leaves out the rows of so many of that plan's next packs."""


def _with_strategies(schema: dict[str, Any]) -> None:
    from packing.algorithms import STRATEGIES  # Only now, as it loads the compiler.

    schema["enum"] = list(STRATEGIES)


class PlanKeys(Keys):
    """`PlanOptions`, with the defaults of a recipe."""

    max_length: Count = Field(examples=[2048])
    """The positions in a pack."""
    strategy: Text = Field("steady", json_schema_extra=_with_strategies)
    """How samples are put into packs; `steady` fills them and holds each source at its share."""
    oversize_policy: Annotated[str, one_of(*POLICIES)] | None = None
    """What becomes of a sample that fits no pack; by default it is dropped, up to 1% of a source's tokens."""
    multiple_of: Count = PlanOptions.multiple_of
    """Makes the number of packs a multiple of this; give your global batch size, and no step is short."""
    limits: Limits | None = None  # type: ignore[valid-type]
    """The most of each cost that one pack may hold, such as `{images: 8}`."""
    max_samples: Count | None = None
    """The most samples in one pack."""
    align: Count = PlanOptions.align
    """Each sample is padded to a multiple of this."""
    window: Annotated[int, whole(0)] = PlanOptions.window
    """How many samples ahead `steady` and `lookahead` may look for one that fits."""
    seed: _Seed = PlanOptions.seed
    """Decides every shuffle."""
    mixing: Annotated[str, one_of(*MIXINGS)] = "exact"
    """`exact` gives each source exactly its epochs, and `bridge` draws as Megatron-Bridge does."""
    shuffle_by: Annotated[str, one_of(*SHUFFLES)] = "name"
    """Whether a source's shuffle follows from its name, or from its position among the sources."""
    share_prefixes: Flag = False
    """Computes once what sequences begin with in common, such as the prompt of a pair or of several rollouts."""

    def plan_options(self) -> PlanOptions:
        given = {name: getattr(self, name) for name in PlanKeys.model_fields}
        given["limits"] = given["limits"].given() if self.limits else {}
        given["oversize_policy"] = self.oversize_policy or "drop"
        return PlanOptions(**given).checked()


_Source = Annotated[
    SourceKeys,
    BeforeValidator(lambda x: {"path": x} if isinstance(x, str) else x, json_schema_input_type=str | SourceKeys),
]


class RecipeKeys(PlanKeys, _RunOptions, ShareKeys, SharedKeys):  # type: ignore[misc, valid-type]
    """A recipe names the data of a run, and says how to mix and pack it."""

    model_config = pydantic.ConfigDict(title="packplan recipe")

    sources: Annotated[list[_Source], Field(min_length=1), fix("give a list, such as [{path: data.jsonl}]")] = Field(
        examples=[["data.jsonl"]]
    )
    """The data: each source is a path, or a mapping with keys of its own."""
    stages: (
        Annotated[list[StageKeys], Field(min_length=1), fix("give a list, with a dash before each stage")] | None
    ) = None
    """Mixes that follow each other, each with its own `epochs`, or its own shares and budget."""
    total_packs: Annotated[int, whole(endings=THOUSANDS)] | None = None
    """The run has exactly this many packs, and the mix is scaled to it."""
    split_seed: _Seed = SPLIT_SEED
    """Decides which rows are held out, and which `rows` takes."""
    continue_from: ContinueKeys | None = None
    """Keeps the packs that a run has trained on, and plans the rest anew."""
    root: _Path | None = None
    """The folder that paths are relative to; by default the recipe's."""
    cache_dir: _Path | None = None
    """The folder for token stores and plans; by default `$PACKPLAN_CACHE`, or `~/.cache/packplan`."""
    num_workers: Annotated[int, whole(0, 1024)] | None = None
    """The processes that tokenize; by default one a core."""
    version: Count = 2
    """Chooses nothing: 2 is the only version that is read."""

    @model_validator(mode="before")
    @staticmethod
    def _of_this_release(keys: dict[str, object]) -> dict[str, object]:
        for key, value in ("version", 1), ("split_by", "position"):
            if str(keys.get(key)) == str(value):
                raise ValueError(
                    f"`{key}: {value}` is no longer read, as it let copies of held-out rows be trained on. For a new "
                    "run, remove the line. To go on with a run, build its folder with the release that began it "
                    "(`packplan build RECIPE -o FOLDER`), then serve that or `continue_from` it."
                )
        # At the top, `split_by: content` names no column. It is how recipes asked for what is now the default.
        return {key: value for key, value in keys.items() if (key, value) != ("split_by", "content")}

    @field_validator("continue_from", mode="before")
    @staticmethod
    def _in_packs(value: object) -> object:
        if not (isinstance(value, dict) and value.keys() >= {"plan", "packs"}):
            raise ValueError(
                f"continue_from is {shown(value)}; give the built plan that the run has used, and its optimizer steps "
                "times the global batch size, as in {plan: first-plan, packs: 6400}."
            )
        return value

    @model_validator(mode="after")
    def _known_version(self) -> Self:
        if self.version > 2:
            raise ValueError(f"version is {self.version}, which this packplan does not know; upgrade packplan.")
        return self


RecipeKeys.misplaced = dict.fromkeys(SourceKeys.model_fields, "to an entry of `sources`")
SourceKeys.misplaced = dict.fromkeys(RecipeKeys.model_fields, "at the top of the recipe") | {
    "max_samples": "at the top of the recipe, where it limits the samples in one pack; "
    "to take only so many rows of a source, use `rows`"
}
