import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from packing import PackBatchSampler, PackPlan, build_plan


def edit(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


def report_of(packplan, line):
    return json.loads(packplan(f"inspect {line} --json").out)


@pytest.fixture
def lengths(packplan):
    Path("a.txt").write_text("6\n4\n6\n4\n5\n11\n")  # Three packs of 10, fill 5/6, and one of six dropped.


def test_lengths_are_planned_with_the_commands_defaults(packplan, lengths):
    np.save("b.npy", [3, 3, 3])
    report = json.loads(packplan("inspect a.txt b.npy --max-length 10 --epochs 1 2 --json").out)
    defaults = {"mixing": "exact", "strategy": "steady", "shuffle_by": "name", "names": ["a", "b"]}
    plan = build_plan([[6, 4, 6, 4, 5, 11], [3, 3, 3]], [1, 2], 10, "drop", **defaults)
    assert report["fingerprint"] == plan.fingerprint
    assert [(source["name"], source["samples"]) for source in report["sources"]] == [("a", 5), ("b", 6)]


@pytest.mark.parametrize("given", ["lengths", "lengths/*.*"])
def test_a_folder_or_pattern_of_lengths_is_not_taken_for_text(packplan, given):
    Path("lengths").mkdir()
    Path("lengths/README.md").write_text("Measured on Monday.")
    Path("lengths/a.txt").write_text("100\n200\n")
    np.save("lengths/b.npy", [50])
    report = json.loads(packplan(f"inspect {given} --max-length 400 --json").out)
    assert [(source["name"], source["tokens"]) for source in report["sources"]] == [("a", 300), ("b", 50)]


def test_a_folder_of_text_with_one_file_of_numbers_is_data(packplan):
    Path("texts").mkdir()
    Path("texts/a.txt").write_text("100\n")
    Path("texts/b.txt").write_text("some words\n")
    assert json.loads(packplan("inspect texts --max-length 400 --json").out)["tokenizer"] == "bytes"


def test_results_go_to_standard_output_and_warnings_to_standard_error(packplan, lengths):
    status, out, err = packplan("inspect a.txt --max-length 10 --global-batch-size 2 --oversize-policy drop")
    assert status == 0
    assert "83.33%" in out
    assert "1 at 2 packs a step, 1 pack left over" in out
    assert "warning" not in out
    assert err.startswith("warning: 'a' loses 1 of its 6 samples")


def test_a_recipe_and_its_stored_plan_give_the_same_report(packplan, built):
    report = json.loads(packplan("inspect plan --json").out)
    assert report == json.loads(packplan("inspect mix.yaml --json").out)
    assert report == json.loads(packplan("inspect plan/manifest.json --json").out)
    sums, notes = report["sources"]
    assert [sums[name] for name in ("name", "rows", "samples", "dropped", "repeats")] == ["sums", 8, 14, 2, 8]
    assert sums["supervised_tokens"] == 2 * sum(len(str(2 * n)) + 1 for n in range(7))
    assert notes["ops"][0]["examples"][0]["line"] == 2


def test_what_each_operator_removed_is_in_the_text_and_on_the_page(packplan, built):
    out = packplan("inspect plan --html out/report.html").out
    for shown in out, Path("out/report.html").read_text("utf-8"):
        assert "1_text_length_filter" in shown
        assert "4 in, 3 out, 1 removed (25.0%)" in shown
        assert "notes.jsonl:2" in shown
        assert "sums.jsonl:8" in shown


def test_data_without_a_tokenizer_says_that_bytes_were_counted(packplan, recipe):
    assert "counted in bytes" in packplan("inspect notes.jsonl --max-length 2,048").out
    _, out, err = packplan("inspect notes.jsonl --max-length 2048 --epochs 2 --json")
    assert "counted in bytes" in err
    assert json.loads(out)["samples"] == 8


def test_a_stored_plan_can_be_tried_at_another_length(packplan, built):
    report = json.loads(packplan("inspect plan --max-length 200 --json").out)
    assert report["fingerprint"] == json.loads(packplan("inspect mix.yaml --max-length 200 --json").out)["fingerprint"]
    assert report["sources"][0]["ops"] == []
    assert PackPlan.load("plan").settings.max_length == 48


def test_compare_sets_padding_beside_the_strategies(packplan, lengths):
    rows = [line.split() for line in packplan("inspect a.txt --max-length 10 --compare 12").out.splitlines()]
    assert ["10", "padding", "5", "0", "1", "50.00%", "1.00x"] in rows
    assert ["12", "best_fit", "4", "0", "0", "75.00%", "1.50x"] in rows


@pytest.mark.parametrize(
    ("threshold", "status"),
    [
        ("--min-fill 0.83", 0),
        ("--min-fill 84%", 1),
        ("--max-dropped 1", 0),
        ("--max-dropped 0", 1),
        ("--max-dropped 17%", 0),
        ("--max-dropped 0.16", 1),
    ],
)
def test_a_missed_threshold_exits_1_after_the_whole_report(packplan, lengths, threshold, status):
    result = packplan(f"inspect a.txt --max-length 10 --json {threshold}")
    assert (result.status, json.loads(result.out)["packs"]) == (status, 3)
    assert (threshold.split()[0] in result.err) == bool(status)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "usage: packplan"),
        ("inspect missing.yaml", "there is no file or folder 'missing.yaml'"),
        ("inspect a.txt", "give --max-length"),
        ("inspect a.txt --max-length 0", "max_length is 0"),
        ("inspect a.txt --max-length big", "'big' is not a whole number"),
        ("inspect a.txt --max-length 2", "every sample is dropped"),
        ("inspect a.txt --max-length 10 --strategy bestfit", "Did you mean 'best_fit'?"),
        ("inspect a.txt --max-length 10 --epochs nan", "--epochs is nan"),
        ("inspect a.txt --max-length 10 --epochs 1e12", "Lower the epochs"),
        ("inspect a.txt --max-length 10 --epochs 1 2", "one for each file"),
        ("inspect a.txt --max-length 10 --min-fill 95", "0.95 or 95%"),
        ("inspect a.txt --max-length 10 --tokenizer gpt2", "--tokenizer does not apply"),
        ("inspect a.txt --max-length 10 --global-batch-size 6 --ranks 4", "a multiple of 4"),
        ("inspect a.txt sums.jsonl --max-length 10", "a file of lengths and sums.jsonl is data"),
        ("inspect --html sums.jsonl notes.jsonl --max-length 10", "would overwrite sums.jsonl"),
        ("inspect a.txt a.txt --max-length 10", "given twice"),
        ("inspect a.txt --max-length 10 --max-dropped 1.0", "would allow every sample"),
        ("inspect a.txt --max-length 10 --html -", "'-' is not a path"),
        ("build a.txt --max-length 10 --output=", "'' is not a path"),
        ("inspect mix.yaml --epochs 2", "--epochs does not apply"),
        ("inspect plan --seed 1", "--seed does not apply"),
        ("inspect plan --split test", "no test split"),
        ("build plan -o other", "built already"),
        ("build mix.yaml -o a.txt", "is a file"),
        ("show plan --step 0", "give --global-batch-size"),
        ("show plan --step 99 --global-batch-size 2", "--step is 99, and 4 packs at 2 a step end with step 1"),
        ("show plan --step 0 --global-batch-size 2 --rank 1", "give --ranks too"),
        ("show plan --step 0 --ranks 2 --rank 2", "from 0 to 1"),
        ("show plan --pack -1", "--pack is -1"),
        ("show plan --sample sum:1", "Did you mean 'sums'?"),
        ("show plan --sample sums:8", "from 0 to 7"),
        ("show plan --sample sums", "such as 'sums:0'"),
        ("verify nothing", "there is no file or folder"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(packplan, lengths, built, line, message):
    status, out, err = packplan(line)
    assert (status, out) == (2, "")
    assert message in err


def test_the_traceback_is_there_on_request(packplan, monkeypatch):
    monkeypatch.setenv("PACKPLAN_TRACEBACK", "1")
    with pytest.raises(FileNotFoundError):
        packplan("inspect missing.yaml")


def test_a_missing_extra_is_a_mistake_and_is_left_out_of_a_comparison(packplan, lengths, monkeypatch):
    monkeypatch.setitem(sys.modules, "highspy", None)
    status, _, err = packplan("inspect a.txt --max-length 10 --strategy optimal")
    assert (status, "packplan[optimal]" in err) == (2, True)
    assert "optimal" not in packplan("inspect a.txt --max-length 10 --compare").out


def test_show_gives_file_line_and_the_text_with_its_loss_marked(packplan, built):
    assert re.search(
        r"sums:0  \S+sums.jsonl:1  6 tokens, 2 supervised\n    │ 0\+0\?⟦0<\S+>⟧\n", packplan("show plan --pack 0").out
    )


def test_show_keeps_the_space_that_a_decoder_strips_from_the_start_of_a_piece(packplan):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"</s>": 0, "▁one": 1, "▁two": 2, "▁three": 3}, unk_token="</s>"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained("words")
    Path("a.jsonl").write_text('{"text": "one two three"}')
    assert "│ one⟦ two three" in packplan("show a.jsonl --tokenizer words --max-length 9 --pack 0").out


def test_show_spells_out_escapes_and_marks_in_the_text(packplan, built):
    out = packplan("show plan --sample notes:1").out
    assert "notes.jsonl:3" in out
    assert "    │ a⟦ \\u27e6mark\\u27e7\\x1b[2J\n    │ and [bold]more" in out


def test_show_lists_each_ranks_packs_of_a_step(packplan):
    plan = build_plan([[4, 5, 9] * 20], [1], 10)
    plan.save("plain")
    out = packplan("show plain --step 1 --global-batch-size 8 --ranks 2 --micro-batch-size 2 --rank 1").out
    assert re.findall(r"Pack (\d+) \(step 1, rank 1\)", out) == ["10", "11", "14", "15"]
    assert re.findall(r"dataset 0:(\d+)", out) == [str(i) for pack in (10, 11, 14, 15) for _, i in plan[pack]]


@pytest.mark.parametrize("balanced", [False, True])
def test_show_names_the_packs_that_the_sampler_serves(packplan, balanced):
    shape = {"global_batch_size": 12, "data_parallel_size": 3, "micro_batch_size": 2}
    plan = build_plan([range(1, 37)], [1], 100, max_samples=1)
    plan = plan.balanced(**shape) if balanced else plan
    plan.save("plain")
    flags = "" if balanced else "--global-batch-size 12 --ranks 3 --micro-batch-size 2"
    for rank in range(3):
        first, second = list(PackBatchSampler(plan, data_parallel_rank=rank, **shape))[4:6]
        _, out, err = packplan(f"show plain --step 2 --rank {rank} {flags}")
        assert re.findall(r"dataset 0:(\d+)", out) == [str(plan[pack][0][1]) for pack in first + second]
        assert ("on other ranks" in out, "warning" in err) == (not balanced, False)


def test_show_says_when_it_guesses_the_size_of_a_step(packplan, built):
    assert "taken to be 2 packs" in packplan("show plan --sample sums:0 --ranks 2").err


def test_show_finds_every_place_where_a_sample_is_served(packplan, built):
    plan = PackPlan.load("plan")
    for sample in {*plan.piece_order}:
        out = packplan("show plan --no-text --global-batch-size 2 --sample {}:{}".format(*sample)).out
        places = [(p, p // 2, place) for p, pack in enumerate(plan) for place, x in enumerate(pack) if x == sample]
        assert [tuple(map(int, x)) for x in re.findall(r"pack (\d+) \(step (\d+)\), place (\d+)", out)] == places
        assert ("drawn 2 times and dropped" in out) == (sample == (0, 7))


def test_show_reads_only_what_it_shows_and_verify_reads_everything(packplan):
    build_plan([np.full(200_000, 5)], [1], 10).save("large")
    file = next(Path("large").glob("indices.*.npy"))
    saved, content = file.stat(), bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(saved.st_atime_ns, saved.st_mtime_ns))
    assert packplan("show large --pack 50000").status == 0
    assert packplan("show large --pack 99999").status == 2
    status, out, _ = packplan("verify large")
    assert (status, "indices fail their checksum" in out) == (1, True)


def test_images_are_counted_and_their_tokens_written_once(packplan):
    shutil.copytree(Path(__file__).parents[2] / "examples", "examples")
    assert "×16" in packplan("show examples/mix.yaml --sample shapes:0").out
    assert "1 image" in packplan("show examples/mix.yaml --step 0 --ranks 8 --no-text").out
    assert report_of(packplan, "examples/mix.yaml")["media"] == {"images": 36, "image_tokens": 36 * 16}


def test_diff_exits_0_for_the_same_and_1_with_what_changed(packplan, built):
    assert packplan("diff plan mix.yaml")[:2] == (0, "The plans are the same.\n")
    edit("sums.jsonl", "1+1?", "1*2?")
    status, out, _ = packplan("diff plan mix.yaml")
    assert status == 1
    assert "'sums' differs in its files" in out
    assert "none differs" in out
    assert "Text that changed and kept its length does not show here" in out
    out = packplan("diff plan mix.yaml --max-length 200 --global-batch-size 2").out
    assert "max_length: 48 -> 200" in out
    assert "step 0 differs at 2 packs a step" in out


def test_diff_looks_at_the_held_out_splits_too(packplan, recipe):
    shutil.copy("mix.yaml", "plain.yaml")
    Path("dev.jsonl").write_text('{"text": "short"}\n{"text": "%s"}\n' % ("long " * 30))
    edit("mix.yaml", "epochs: 2", "epochs: 2, validation: dev.jsonl")
    assert re.search("validation: .* 1 samples? dropped", packplan("build mix.yaml -o plan").err)
    assert packplan("diff plan mix.yaml").status == 0
    assert "validation" not in packplan("diff plan mix.yaml --max-length 60").out
    assert "the validation split is only in A" in packplan("diff plan plain.yaml").out
    edit("dev.jsonl", "short", "other")
    status, out, _ = packplan("diff plan mix.yaml")
    assert (status, "the validation split differs" in out) == (1, True)
    PackPlan.load("plan").save("alone")
    assert packplan("diff alone mix.yaml").status == 0


def test_verify_passes_a_moved_plan_and_notices_changed_or_missing_sources(packplan, built):
    Path("plan").rename("moved")
    status, out, _ = packplan("verify moved")
    assert (status, out.count("ok  ")) == (0, 7)
    edit("sums.jsonl", "1+1?", "1*2?")
    status, out, _ = packplan("verify moved")
    assert (status, "source 'sums' has changed" in out) == (1, True)
    Path("sums.jsonl").unlink()
    status, out, _ = packplan("verify moved")
    assert (status, "add --skip-sources" in out) == (1, True)
    status, out, _ = packplan("verify moved --skip-sources")
    assert (status, out.splitlines()[-1]) == (0, "No check failed; 1 skipped.")
    assert "1+1?" in packplan("show moved --sample sums:1").out


def alter_a_store():
    file = next(Path("plan/stores").glob("*/part-*.bin"))
    content = bytearray(file.read_bytes())
    content[0] ^= 1
    file.unlink()  # It is linked to the cache's copy.
    file.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        alter_a_store,
        lambda: shutil.rmtree("plan/stores"),
        lambda: shutil.rmtree("plan/validation"),
        lambda: Path("plan/manifest.json").unlink(),
        lambda: edit("plan/manifest.json", '"seed": 1234', '"seed": 1235'),
        lambda: next(Path("plan").glob("lengths.*.npy")).write_bytes(b""),
        lambda: next(Path("plan/validation").glob("offsets.*.npy")).unlink(),
    ],
)
def test_verify_exits_1_for_any_damage_in_any_split(packplan, recipe, damage):
    edit("mix.yaml", "epochs: 2", "validation: 0.4")
    assert "(train, validation)" in packplan("build mix.yaml -o plan").err
    assert json.loads(packplan("inspect plan --split validation --json").out)["split"] == "validation"
    assert packplan("verify plan").status == 0
    damage()
    status, out, _ = packplan("verify plan")
    assert (status, "FAILED" in out) == (1, True)


def test_set_changes_any_key_without_a_copy_of_the_recipe(packplan, recipe):
    report = report_of(
        packplan, "mix.yaml --set sources.sums.epochs=3 --set max_samples=1 --set oversize_policy=extend"
    )
    assert (report["sources"][0]["epochs"], report["packs"], report["extended"]) == (3, 27, 3)
    assert report_of(packplan, "sums.jsonl --set max_length=1,024 --set loss=all")["settings"]["max_length"] == 1024
    assert packplan("build mix.yaml -o plan --set seed=7").status == 0
    assert "seed: 7 -> 8" in packplan("diff plan mix.yaml --set seed=8").out
    assert report_of(packplan, "plan --set max_length=64")["settings"]["max_length"] == 64


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mix.yaml --set seed", "is not KEY=VALUE"),
        ("mix.yaml --set seed=", "is not KEY=VALUE"),
        ("mix.yaml --set seed=1 --seed 2", "seed is given twice"),
        ("mix.yaml --set sead=1", "Did you mean 'seed'"),
        ("mix.yaml --set limits={images", "--set limits: line 1: not valid YAML"),
        ("mix.yaml --set epochs=2", "sources.NAME.epochs"),
        ("plan --set loss=all", "--set loss does not apply here"),
        ("a.txt --max-length 10 --set loss=all", "--set loss does not apply here"),
    ],
)
def test_a_wrong_set_is_refused(packplan, lengths, built, line, message):
    status, _, err = packplan(f"inspect {line}")
    assert status == 2 and message in err


def test_build_counts_steps_of_a_batch_size_that_is_given_alone(packplan, recipe):
    status, out, _ = packplan("build mix.yaml -o plan --global-batch-size 2")
    assert status == 0 and "at 2 packs a step" in out
    assert "give all three" in packplan("build mix.yaml -o second --step 1 --global-batch-size 2").err


def test_what_sharing_would_save_is_what_it_saves(packplan):
    rows = ({"prompt": f"{n}: " + "q" * 60, "chosen": "good", "rejected": "bad"} for n in range(40))
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("mix.yaml").write_text("{tokenizer: bytes, max_length: 512, task: preference, sources: [pairs.jsonl]}")
    off, on = (report_of(packplan, f"mix.yaml --set share_prefixes={each}") for each in ("false", "true"))
    assert (off["tokens"], off["lengths"], off["shared_tokens"]) == (on["tokens"], on["lengths"], on["shared_tokens"])
    assert on["tokens"] - on["shared_tokens"] == round(on["fill"] * on["packs"] * 512) < 0.6 * on["tokens"]
    assert "`share_prefixes: true` would save up to 4" in packplan("inspect mix.yaml").out
    shown = packplan("inspect mix.yaml --set share_prefixes=true --compare --html page.html").out
    assert f"{on['shared_tokens']:,} tokens" in shown
    assert " shared, " in packplan("show mix.yaml --set share_prefixes=true --pack 0").out
