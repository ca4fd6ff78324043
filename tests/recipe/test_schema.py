import codecs

import pytest

from packing.recipe import Recipe

TEXT = "# A mix\nmax_length: 64\ntotal_tokens: 1e6\nsources:\n  - {name: 2026-01-02, path: données.jsonl}\n"


@pytest.mark.parametrize(
    "content",
    [TEXT.encode(), codecs.BOM_UTF8 + TEXT.encode(), TEXT.encode("utf-16"), TEXT.replace("\n", "\r\n\r\n").encode()],
)
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "mix.yaml").write_bytes(content)
    recipe = Recipe.load(tmp_path / "mix.yaml")
    assert (recipe.names, recipe.sources[0].paths) == (["2026-01-02"], [str(tmp_path / "données.jsonl")])
    assert recipe.stages[0].shares["total_tokens"] == 1_000_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "expected `key: value` lines"),
        (b"max_length: 8\nmax_length: 9\n", "line 2.*'max_length' is given twice"),
        (b"sources:\n\t- a.jsonl\n", "line 2: not valid YAML.*Indent with spaces"),
        (b"max_length: !!python/name:os.getcwd\n", "not valid YAML"),
        (b"seed: !!bool x\n", "not valid YAML"),
        (TEXT.encode("latin-1"), "save it as UTF-8"),
        (b"ops: " + b"[" * 5000 + b"]" * 5000, "32 levels"),
        (b"ops: &self [*self]", "32 levels"),
    ],
)
def test_a_broken_file_is_named_with_the_cause(tmp_path, content, message):
    (tmp_path / "mix.yaml").write_bytes(content)
    with pytest.raises(ValueError, match=f"mix.yaml: .*{message}"):
        Recipe.load(tmp_path / "mix.yaml")


def test_a_recipe_means_the_same_from_any_folder_and_after_a_round_trip(write_recipe, tmp_path, monkeypatch):
    write_recipe(a={"image_root": "pictures"}, chat_template="chat.jinja")
    monkeypatch.chdir(tmp_path)
    recipe = Recipe.load("mix.yaml", max_length=32, align=None)
    monkeypatch.chdir(tmp_path.parent)
    again = Recipe.load(recipe.as_mapping())
    assert (again.sources, again.options, again.cache_dir) == (recipe.sources, recipe.options, tmp_path / "cache")
    options = again.sources[0].options
    assert (options.image_root, options.chat_template) == (str(tmp_path / "pictures"), str(tmp_path / "chat.jinja"))
    assert (again.options.max_length, again.options.align) == (32, 1)


def test_sources_inherit_options_and_add_their_operators_to_the_shared_ones(write_recipe):
    shared, own = {"text_length_filter": {"min_len": 1}}, {"text_length_filter": {"min_len": 2}}
    a, b = Recipe.load(write_recipe(b={"loss": "last_turn", "ops": [own]}, loss="all", ops=[shared])).sources
    assert (a.options.loss, a.options.ops, b.options.loss, b.options.ops) == (
        "all",
        [shared],
        "last_turn",
        [shared, own],
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_lenght": 8}, "unknown key 'max_lenght'. Did you mean 'max_length'"),
        ({"a": {"epoch": 2}}, r"sources\[0\]: unknown key 'epoch'. Did you mean 'epochs'"),
        ({"a": {"strategy": "best_fit"}}, "'strategy' belongs at the top"),
        ({"epochs": 2}, "'epochs' belongs to an entry of `sources`"),
        ({"max_length": None}, "'max_length' is missing"),
        ({"max_length": "2k"}, "max_length is '2k'"),
        ({"sources": "a.jsonl"}, "give a list"),
        ({"a": {"path": None}}, "'path' is missing"),
        ({"a": {"name": "b"}}, "two sources are named 'b'"),
        ({"a": {"epochs": -1}}, r"sources\[0\]: epochs is -1"),
        ({"a": {"epochs": "1,500"}}, "epochs is '1,500'"),
        ({"a": {"epochs": 0}, "b": {"weight": 0}}, "every source is switched off"),
        ({"a": {"epochs": 0}, "mixing": "bridge"}, "needs `mixing: exact`"),
        ({"a": {"max_samples": 9}}, "use `rows`"),
        ({"version": 1}, "`version: 1` is no longer read.*remove the line.*packplan build"),
        ({"split_by": "position"}, "`split_by: position` is no longer read.*remove the line.*packplan build"),
        ({"split_by": 3}, "split_by is 3"),
        ({"version": 3}, "upgrade packplan"),
        ({"a": {"hub": "some/name"}}, "`path` and `hub` are both given"),
        ({"a": {"split": "train"}}, "`split` chooses part of a `hub` dataset"),
        ({"a": {"path": None, "dataset": "some/name"}}, "as `hub`"),
        ({"a": {"path": None, "hub": "some/name", "validation": "test"}}, "{split: test}"),
        ({"a": {"oversize": "drop"}}, "oversize_policy: drop"),
        ({"a": {"exclude": [17]}}, "data.jsonl:17"),
        ({"decontaminate": True}, "benchmarks' files"),
        ({"a": {"epochs": 2}, "b": {"weight": 1}}, "`epochs` and `weights` are both given"),
        ({"a": {"epochs": 2}, "total_tokens": 9}, "`epochs` and `total_tokens` are both given"),
        ({"a": {"weight": 2}}, "source 'b' has no `weight`"),
        ({"a": {"epochs": 2}, "stages": [{"epochs": {"a": 1}}]}, "`epochs` outside it would be ignored"),
        ({"stages": [{"epochs": {"aa": 1}}]}, r"stages\[0\].*unknown key 'aa'. Did you mean 'a'"),
        ({"stages": [{"epochs": {"a": 1}}], "mixing": "bridge"}, "needs `mixing: exact`"),
        ({"stages": [{}]}, "give `epochs` or `weights`"),
        ({"limits": {"image": 2}}, "limits: unknown key 'image'. Did you mean 'images'"),
        ({"limits": {"images": 2}, "strategy": "best_fit"}, "lookahead"),
        ({"validation": "150%"}, "give a fraction below 1"),
        ({"validation": 0.5, "test": 0.5}, "take every row"),
        ({"ops": "text_length_filter"}, "a dash before each operator"),
        (
            {"a": {"validation": {"spilt": "dev"}}},
            r"sources\[0\]: validation: unknown key 'spilt'. Did you mean 'split'",
        ),
        ({"stages": [{"epochs": {"a": -1}}]}, r"stages\[0\]: epochs of 'a' is -1"),
        ({"continue_from": {"plan": "first"}}, "optimizer steps times the global batch size"),
        ({"seed": True}, "seed is True; give a whole number"),
        ({"ops": ["text_lenght_filter"]}, "text_length_filter"),
    ],
)
def test_mistakes_are_found_before_anything_is_tokenized(write_recipe, keys, message):
    with pytest.raises(ValueError, match=message):
        Recipe.load(write_recipe(**keys))


def test_numbers_are_read_as_people_mean_them(tmp_path):
    def load(text):
        (tmp_path / "mix.yaml").write_text(text)
        return Recipe.load(tmp_path / "mix.yaml")

    recipe = load(
        "max_length: 0512\nseed: 089\nwindow: '2048'\nvalidation: 7%\ntotal_tokens: 1.5B\n"
        "sources:\n- {path: a, weight: 10%, rows: '1,200', test: '0.1'}\n- {path: b, weight: '0.9', rows: 50k}"
    )
    assert (recipe.options.max_length, recipe.options.seed, recipe.options.window) == (512, 89, 2048)
    assert recipe.stages[0].shares == {"total_tokens": 1_500_000_000, "weights": [0.1, 0.9], "unit": "samples"}
    assert [(source.rows, source.fractions) for source in recipe.sources] == [
        (1200, {"validation": 0.07, "test": 0.1}),
        (50_000, {"validation": 0.07}),
    ]
    for clock in "1:30", "1:30.5":
        with pytest.raises(ValueError, match=f"epochs is '{clock}'"):
            load(f"max_length: 8\nsources:\n- path: a\n  epochs: {clock}")


def test_a_seed_with_a_leading_zero_is_decimal(tmp_path):
    (tmp_path / "mix.yaml").write_text("max_length: 010\nseed: 010\nsplit_seed: 010\nsources: [a]")
    recipe = Recipe.load(tmp_path / "mix.yaml")
    assert (recipe.options.max_length, recipe.options.seed, recipe.split_seed) == (10, 10, 10)


@pytest.mark.parametrize("where", ["path", "image_root", "validation", "exclude"])
def test_a_credential_in_a_url_is_refused_and_not_repeated(where):
    with pytest.raises(ValueError, match=r"sources\[0\]") as refusal:
        Recipe.load({"max_length": 8, "sources": [{"path": "a.jsonl", where: "s3://key:secret@bucket/a.jsonl"}]})
    assert "secret@" not in str(refusal.value)


def test_a_source_is_named_after_its_file_or_folder():
    paths = ["data/llama-3.1-chat.jsonl", "maths.csv.xz", "chats/*.json", "v1.5", ".hidden"]
    assert Recipe.for_files(paths, max_length=8).names == ["llama-3.1-chat", "maths", "chats", "v1.5", ".hidden"]


def test_changes_are_read_as_if_they_were_written_in_the_file(write_recipe):
    path = write_recipe(a={"name": "v1.5", "weight": 1}, b={"weight": 1}, total_tokens=900, validation=0.1)
    changes = {"total_samples": "2k", "validation": None, "sources.v1.5.weight": 3, "limits.images": 4}
    recipe = Recipe.load(path, **changes)
    assert recipe.stages[0].shares == {"total_samples": 2000, "weights": [3, 1], "unit": "samples"}
    assert (recipe.splits, recipe.options.limits) == (["train"], {"images": 4})
    assert Recipe.load(recipe.as_mapping()).stages == recipe.stages


def test_a_change_reaches_a_bare_path_and_a_stage_and_leaves_the_mapping_as_it_was():
    mapping = {"max_length": 8, "sources": ["a.jsonl", "b.jsonl"], "stages": [{"epochs": {"a": 1}}]}
    recipe = Recipe.load(mapping, **{"sources.b.rows": 5, "stages.0.epochs.b": 2})
    assert (recipe.sources[1].rows, recipe.stages[0].epochs) == (5, [1, 2])
    assert mapping == {"max_length": 8, "sources": ["a.jsonl", "b.jsonl"], "stages": [{"epochs": {"a": 1}}]}


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("sed", "unknown key 'sed'. Did you mean 'seed'"),
        ("sources.aa.rows", "no entry 'aa'; use a, b. Did you mean 'a'"),
        ("sources.a.row", "unknown key 'row'"),
        ("max_length.a", "`max_length` is 64, which has no keys"),
        (".", "unknown key '.'"),
    ],
)
def test_a_wrong_change_is_named(write_recipe, key, message):
    with pytest.raises(ValueError, match=message):
        Recipe.load(write_recipe(), **{key: 1})


def shouted(record):
    return {"text": record["text"].upper()}


def test_convert_may_be_a_function(project):
    project.write(a=["one", "two"])
    assert sorted(project.texts(project.serve({"path": "a.jsonl", "convert": shouted}))) == ["ONE", "TWO"]
    assert sorted(project.texts(project.build("plan", "a", convert=shouted))) == ["ONE", "TWO"]
    with pytest.raises(ValueError, match="defined at the top of a module"):
        project.serve("a", convert=lambda record: record)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "b"}\n'),
        ("a.json", '[{"text": "a", "sources": []}]'),
        ("a.json", '{"text": "a"}'),
        ("a.txt", "Once upon a time"),
        ("a.csv.gz", ""),
        ("a.parquet", "PAR1\0"),
    ],
)
def test_data_that_is_given_as_a_recipe_is_told_how_to_become_one(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match="a file of data, not a recipe") as refusal:
        Recipe.load(tmp_path / name)
    (tmp_path / "mix.json").write_text(str(refusal.value).partition("as in ")[2][:-1])
    assert Recipe.load(tmp_path / "mix.json").sources[0].paths == [str(tmp_path / name)]
