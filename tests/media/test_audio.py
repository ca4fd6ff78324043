import base64
import shutil

import numpy as np
import pytest
import transformers

from packing import MixedPackedDataloader
from packing.cli import main
from packing.media.audio import Audio, count_samples, decode_audio
from packing.media.kinds import AUDIO, Item
from packing.prepare import TokenStore
from tests.collate.tiny_models import TEXT, build
from tests.media.clips import audio, every_sample, tone, video
from tests.media.processor_checks import check_model, check_ranks
from tests.prepare.support import chat, prepare, recent_loaders, supervised_texts, write_rows
from tests.prepare.tokenize.processors import make_processor, saved_processor

pytestmark = recent_loaders


def counted(path, rate=16000):
    return count_samples(Item(AUDIO, str(path)), path.read_bytes(), rate)


def decoded(path, rate=16000):
    return decode_audio(Item(AUDIO, str(path)), path.read_bytes(), rate)


@pytest.mark.parametrize(
    ("name", "how"),
    [
        *((f"a.{ending}", {"rate": rate}) for ending in ("wav", "flac", "mp3", "m4a") for rate in (8000, 16000, 44100)),
        ("a.mp3", {"rate": 44100, "muxing": {"write_xing": "0"}}),
        ("a.aac", {"rate": 22050}),
        ("a.mkv", {"rate": 44100}),
        ("a.m4a", {"rate": 44100, "codec": "alac"}),
        ("a.wav", {"codec": "adpcm_ms"}),
        ("a.ogg", {"rate": 48000}),
        ("a.webm", {"rate": 48000}),
    ],
)
def test_the_count_is_that_of_the_decoded_samples(tmp_path, name, how):
    for seconds in (0.07, 1.0, 3.3331):
        file, rate = audio(tmp_path / name, seconds, pitches=(440, 550), **how), how.get("rate", 16000)
        assert counted(file, rate) == len(every_sample(file))
        assert counted(file) == len(decoded(file))


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.m4a"])
def test_channels_are_averaged_and_resampled_in_step(tmp_path, name):
    samples = decoded(audio(tmp_path / name, 1, 44100, (440, 1000)))
    expected = (tone(1, 16000, 440) + tone(1, 16000, 1000)) / 2
    assert np.abs(samples[:16000] - expected)[500:-500].max() < (0.001 if name in ("a.wav", "a.flac") else 0.1)


@pytest.mark.parametrize("name", ["a.flac", "a.mp3", "a.m4a"])
def test_audio_that_is_cut_short_is_named(tmp_path, name):
    file = audio(tmp_path / name, 10, muxing={"movflags": "faststart"} if name == "a.m4a" else None)
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(ValueError, match=f"the audio .*{name} is cut short"):
        counted(file)


def asking(*files):
    parts = [{"type": "audio", "audio": str(file)} for file in files]
    return chat([*parts, {"type": "text", "text": "What is it?"}], [{"type": "text", "text": "A tone."}])


def processed(processor, row):
    files = [part["audio"] for part in row["messages"][0]["content"] if part["type"] == "audio"]
    text = processor.apply_chat_template(row["messages"])
    return dict(processor(text=[text], audio=[every_sample(file) for file in files] or None, return_tensors="pt"))


def test_samples_are_the_processors_own_wherever_the_model_has_gone(tmp_path):
    files = [audio(tmp_path / f"a.{ending}", 0.3 * n) for n, ending in enumerate(("wav", "flac", "mp3", "m4a"), 1)]
    rows, model = [*map(asking, files), asking(*files[:2])], saved_processor("qwen2_audio", tmp_path)
    store = TokenStore(prepare(tmp_path, rows, tokenizer=model).copy_to(tmp_path / "copy").folder)
    shutil.rmtree(model)
    for index, row in enumerate(rows):
        expected, sample = processed(make_processor("qwen2_audio"), row), store[index]
        assert sample["input_ids"].tolist() == expected["input_ids"][0].tolist()
        assert all(np.array_equal(sample[key], expected[key]) for key in ("input_features", "feature_attention_mask"))
        assert supervised_texts(store, index) == ["A tone.<|im_end|>"]
    assert store.column("audios").tolist() == [1, 1, 1, 1, 2]
    assert store.column("audio_seconds").tolist() == [1, 1, 1, 2, 1]

    audio(files[0], 0.3, pitches=(500,))
    with pytest.raises(ValueError, match=r"line 1: the audio .*a\.wav has changed since the build"):
        store[0]


def test_a_clip_is_the_same_however_its_row_holds_it(tmp_path):
    file = audio(tmp_path / "a.wav", 0.5)
    ways = [
        "a.wav",
        {"path": "a.wav", "bytes": None},
        base64.b64encode(file.read_bytes()).decode(),
        {"array": every_sample(file).tolist(), "sampling_rate": 16000},
        {"array": np.stack([every_sample(file)] * 2, axis=1).tolist(), "sampling_rate": 16000},
    ]
    rows = [chat("<audio>What is it?", "A tone.") | {"audios": [way]} for way in ways]
    first, *others = prepare(tmp_path, rows, tokenizer=saved_processor("qwen2_audio", tmp_path))
    assert len(others) == 4
    assert all(np.array_equal(first[key], other[key]) for other in others for key in first)


@pytest.mark.parametrize(("family", "longest"), [("qwen2_audio", 2), ("audioflamingo3", 6)])
def test_audio_that_the_model_would_not_hear_whole_is_refused(tmp_path, family, longest):
    files = [audio(tmp_path / f"{n}.wav", seconds) for n, seconds in enumerate([longest, longest + 0.3, 0.01])]
    rows = [*map(asking, [*files, video(tmp_path / "silent.mp4")]), chat("<|AUDIO|><sound>", "No.")]
    store = prepare(
        tmp_path, rows, tokenizer=saved_processor(family, tmp_path), on_error="skip", ignore=["<|AUDIO|>", "<sound>"]
    )
    reasons = ["drops the end", "too short", "has no audio in it", "it has no audio, but"]
    for reason, error in zip(reasons, store.skipped_rows(), strict=True):
        assert reason in error.reason


def test_a_pack_holds_no_more_seconds_than_its_limit(tmp_path, capsys):
    file = write_rows(tmp_path / "a.jsonl", [asking(audio(tmp_path / f"{n}.flac", 1 + n % 2)) for n in range(6)])
    recipe = {"tokenizer": str(saved_processor("qwen2_audio", tmp_path)), "sources": [str(file)], "max_length": 4096}
    plan = MixedPackedDataloader.from_recipe(recipe | {"limits": {"audio_seconds": 3}}).plan
    assert np.add.reduceat(plan.costs["audio_seconds"], plan.offsets[:-1]).tolist() == [3, 3, 3]
    file = write_rows(tmp_path / "mix.yaml", [recipe])
    assert main(["inspect", str(file)]) == main(["show", str(file), "--pack", "0"]) == 0
    shown = capsys.readouterr().out
    assert "6 audio clips (9 seconds)" in shown and "1 audio clip (2 seconds)" in shown


def model_of(family, processor):
    text = TEXT | {"model_type": "qwen2", "vocab_size": len(processor.tokenizer)}
    sound = {"num_mel_bins": 16, "max_source_positions": 100}
    if family == "qwen2_audio":
        sound |= {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
        config = transformers.Qwen2AudioConfig(
            audio_config=sound, text_config=text, audio_token_index=processor.audio_token_id
        )
    else:
        sound |= {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        config = transformers.AudioFlamingo3Config(
            audio_config=sound, text_config=text, audio_token_id=processor.audio_token_id
        )
    return build(config, kind=transformers.AutoModelForSeq2SeqLM)


@pytest.mark.parametrize("family", ["qwen2_audio", "audioflamingo3"])
def test_logits_and_gradients_are_those_of_each_sample_alone(tmp_path, family):
    processor = make_processor(family)
    files = [audio(tmp_path / f"{n}.wav", seconds, pitches=(300 * n + 200,)) for n, seconds in enumerate([0.4, 1.3, 3])]
    rows = [
        asking(files[0]),
        asking(),
        asking(*files[:2]) if family == "qwen2_audio" else asking(files[2]),
        asking(files[1]),
    ]
    model = model_of(family, processor)
    check_model(model, saved_processor(family, tmp_path), rows, [processed(processor, row) for row in rows], tmp_path)


def test_a_rank_without_audio_keeps_in_step(tmp_path):
    rows = [asking(audio(tmp_path / "a.wav", 0.4)), asking()]
    model = model_of("qwen2_audio", make_processor("qwen2_audio"))
    check_ranks(model, saved_processor("qwen2_audio", tmp_path), rows, tmp_path)


def test_a_length_between_two_of_as_many_tokens_gets_those_without_a_run(monkeypatch):
    planner, counts = Audio(make_processor("qwen2_audio")), np.random.default_rng(0).integers(4000, 8000, 200).tolist()
    expected = [Audio(planner._processor).expansion(count) for count in counts]
    runs, ids = [], planner.ids
    monkeypatch.setattr(planner, "ids", lambda *arguments: runs.append(1) or ids(*arguments))
    assert list(map(planner.expansion, counts)) == expected and len(set(expected)) < len(runs) < 70
