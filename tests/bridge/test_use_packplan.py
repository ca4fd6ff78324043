"""use_packplan on Bridge's stock configs."""

import copy
import json

import pytest
import transformers
from megatron.bridge import recipes
from megatron.bridge.models.qwen_omni.qwen25_omni_provider import Qwen25OmniModelProvider
from megatron.bridge.recipes import common
from megatron.bridge.training.comm_overlap import CommOverlapConfig
from megatron.bridge.training.config import runtime_config_update
from megatron.bridge.training.tokenizers.tokenizer import build_tokenizer
from megatron.core.msc_utils import MultiStorageClientFeature

from packing.bridge import forward_step, use_packplan
from tests.bridge import harness
from tests.bridge.harness import WIDTH, built, parallel, recipe_in
from tests.bridge.test_images import save_tokenizer

BASES = ["_pretrain_common", "_sft_common", "_peft_common", "_sft_common_vlm", "_peft_common_vlm"]


def base_config(name="_sft_common", **model):
    cfg = getattr(common, name)()
    cfg.model = harness.training_config(None, **model).model
    cfg.train.global_batch_size = 4
    return cfg


def first_batch(cfg, monkeypatch):
    """After Bridge's validation, as on as many ranks as the model takes."""
    sizes = {"tp": cfg.model.tensor_model_parallel_size, "cp": cfg.model.context_parallel_size}
    monkeypatch.setenv("WORLD_SIZE", str(sizes["tp"] * sizes["cp"] * cfg.model.pipeline_model_parallel_size))
    cfg.checkpoint.pretrained_checkpoint = cfg.peft and "."
    runtime_config_update(cfg)
    monkeypatch.delenv("WORLD_SIZE")
    tokenizer = build_tokenizer(cfg.tokenizer) if cfg.tokenizer.tokenizer_type == "NullTokenizer" else None
    train = built(cfg.dataset, 1, tokenizer=tokenizer, pg_collection=parallel(**sizes))[0]
    return train.collate_fn([train[0]])


def recipe_with_high_ids(folder, highest):
    (folder / "high.jsonl").write_text(f"{json.dumps({'input_ids': [1, highest, 2, 3, 4]})}\n" * 50)
    return {"max_length": WIDTH, "num_workers": 0, "sources": [{"path": str(folder / "high.jsonl")}]}


@pytest.mark.parametrize("name", BASES)
def test_every_base_config_takes_a_real_vocabulary(name, tmp_path, monkeypatch):
    cfg = base_config(name, vocab_size=151_936)
    provider = use_packplan(cfg, recipe=recipe_with_high_ids(tmp_path, 151_000))
    assert cfg.dataset is provider and provider.step == ("vlm" if "vlm" in name else "gpt")
    assert (provider.resume_from, provider.global_batch_size, provider.hidden_size) == (cfg.checkpoint.load, 4, 32)
    assert first_batch(cfg, monkeypatch)["tokens"].shape == (1, WIDTH)


def test_ids_past_the_models_vocabulary_are_refused(tmp_path, monkeypatch):
    cfg = base_config("_sft_common_vlm", vocab_size=40_000)
    use_packplan(cfg, recipe=recipe_with_high_ids(tmp_path, 40_000))
    with pytest.raises(ValueError, match="40,001 tokens, and the run only 40,000"):
        first_batch(cfg, monkeypatch)


@pytest.mark.parametrize(
    ("name", "step", "align"),
    [
        ("vanilla_gpt_pretrain_config", "gpt", 1),
        ("qwen3_600m_sft_config", "gpt", 1),
        ("qwen3_600m_peft_config", "gpt", 1),
        ("qwen3_600m_sft_128k_config", "gpt", 16),
        ("qwen25_vl_3b_peft_config", "vlm", 1),
        ("qwen3_vl_8b_sft_config", "vlm", 1),
    ],
)
def test_recipes_for_particular_models_pass_validation_and_get_batches(
    name, step, align, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)  # The recipes name models on the hub, and folders of those names come first.
    transformers.Qwen3Config(architectures=["Qwen3ForCausalLM"]).save_pretrained("Qwen/Qwen3-0.6B")
    for kind, folder in {"Qwen2_5_VL": "Qwen/Qwen2.5-VL-3B-Instruct", "Qwen3VL": "Qwen/Qwen3-VL-8B-Instruct"}.items():
        getattr(transformers, f"{kind}Config")(architectures=[f"{kind}ForConditionalGeneration"]).save_pretrained(
            folder
        )
    cfg = getattr(recipes, name)()
    if not cfg.model.num_layers:  # This recipe leaves the model's shape to the user.
        cfg.model.num_layers, cfg.model.hidden_size, cfg.model.num_attention_heads = 2, 32, 4
    provider = use_packplan(cfg, recipe=recipe_with_high_ids(tmp_path, 31_000 if step == "gpt" else 151_000))
    assert (provider.step, provider.align, provider.seq_length) == (step, align, cfg.model.seq_length)
    assert f"training.{step}_step.forward_step" in caplog.text
    assert first_batch(cfg, monkeypatch)["pad_between_seqs"] == (align > 1)


@pytest.mark.parametrize(
    ("tp", "sequence_parallel", "cp", "keys", "planned", "gaps"),
    [
        (2, True, 1, {}, 1, 1),
        (2, True, 1, {"align": 4}, 4, 1),
        (4, False, 2, {}, 4, 4),
        (4, True, 2, {}, 8, 8),
        (1, False, 2, {"align": 3}, 12, 12),
    ],
)
def test_samples_are_aligned_only_as_the_real_settings_need(tmp_path, tp, sequence_parallel, cp, keys, planned, gaps):
    cfg = base_config("_pretrain_common", tensor_model_parallel_size=tp, context_parallel_size=cp)
    cfg.model.sequence_parallel = sequence_parallel
    train = built(use_packplan(cfg, recipe=recipe_in(tmp_path, **keys)), pg_collection=parallel(tp=tp, cp=cp))[0]
    assert (train.packs.plan.settings.align, train.collate_fn.align) == (planned, gaps)
    assert all(train.collate_fn([pack]) for pack in train)
    assert (cfg.model.calculate_per_token_loss, cfg.ddp.average_in_collective) == (True, False)


def test_evaluation_gets_the_alignment_of_its_own_context_parallel_size(tmp_path):
    cfg = base_config()
    cfg.dist.eval_context_parallel_size = 2
    train, valid, _ = built(use_packplan(cfg, recipe=recipe_in(tmp_path, validation=0.2)))
    assert (train.collate_fn.align, valid.collate_fn.align) == (1, 4)


def test_each_change_is_logged_and_a_second_call_changes_nothing(tmp_path, caplog):
    cfg = base_config("_sft_common_vlm")
    cfg.comm_overlap = CommOverlapConfig(tp_comm_overlap=False, overlap_moe_expert_parallel_comm=True)
    arguments = {"recipe": recipe_in(tmp_path), "seq_length": 32}
    first = use_packplan(cfg, **arguments)
    for change in [
        "dataset.step: 'vlm'",
        "dataset.resume_from: ",
        "model.seq_length: 48 -> 32",
        "train.micro_batch_size: 2 -> 1",
        "model.calculate_per_token_loss: False -> True",
        "ddp.average_in_collective: True -> False",
        "comm_overlap.overlap_moe_expert_parallel_comm: True -> False",
    ]:
        assert change in caplog.text
    caplog.clear()
    assert use_packplan(cfg, **arguments) == first and caplog.text.count("->") == 1


@pytest.mark.parametrize(
    ("train", "before", "after"),
    [
        ({}, {}, {"lr_warmup_iters": 3, "lr_decay_iters": None}),
        ({}, {"lr_warmup_iters": 20, "lr_decay_iters": 1000}, {"lr_warmup_iters": 20, "lr_decay_iters": 31}),
        ({}, {"lr_decay_iters": 500, "lr_wsd_decay_iters": 100}, {"lr_decay_iters": 15, "lr_wsd_decay_iters": 3}),
        ({"train_iters": None, "num_epochs": 2}, {}, {"lr_warmup_iters": 3}),
        (
            {"train_iters": None, "train_samples": 4000},
            {"lr_warmup_iters": 0, "lr_warmup_samples": 200},
            {"lr_warmup_samples": 12},
        ),
    ],
)
def test_the_run_is_fitted_to_the_plan_on_request(train, before, after, monkeypatch):
    cfg = base_config()
    vars(cfg.train).update(train)
    vars(cfg.scheduler).update(before)
    monkeypatch.setenv("WORLD_SIZE", "2")  # As under torchrun, before Bridge has started the ranks.
    arguments = {"count": 122, "length": WIDTH}
    use_packplan(cfg, factory="tests.bridge.own_data:mixed", factory_args=arguments, fit_train_iters=True)
    assert {name: getattr(cfg.scheduler, name) for name in after} == after
    first_batch(cfg, monkeypatch)
    assert cfg.train.train_iters == 31 and cfg.scheduler.lr_warmup_steps < cfg.scheduler.lr_decay_steps - 1


def test_the_checkpoint_to_compare_with_is_the_one_that_bridge_resumes(tmp_path):
    cfg, recipe = base_config(), recipe_in(tmp_path)
    cfg.checkpoint.ckpt_step = 7
    assert use_packplan(cfg, recipe=recipe).resume_from == f"{cfg.checkpoint.load}/iter_0000007"
    cfg.checkpoint.finetune = True
    assert use_packplan(cfg, recipe=recipe).resume_from is None


def fine_tuning(folder, **config):
    """A config whose tokenizer is a placeholder, for the Hugging Face model in `folder`."""
    transformers.Qwen3Config(**config).save_pretrained(folder)
    cfg = base_config("_sft_common_vlm")
    cfg.model.hf_model_id, cfg.checkpoint.pretrained_checkpoint = str(folder), "weights"
    return cfg


def test_a_sample_longer_than_the_pretrained_models_positions_is_refused(tmp_path):
    def packs(positions, **fields):
        cfg = fine_tuning(tmp_path / "model", max_position_embeddings=positions)
        return built(use_packplan(cfg, recipe=recipe_in(tmp_path, oversize_policy="drop"), **fields))[0]

    with pytest.raises(ValueError, match=r"sample of 20 tokens.*for 16 positions.*seq_length=16, or max_positions=20"):
        packs(16)
    assert packs(20) and packs(16, seq_length=16) and packs(16, max_positions=20)


def test_a_placeholder_tokenizer_does_not_hide_the_pretrained_models_vocabulary(tmp_path):
    (tmp_path / "text.jsonl").write_text("".join(f'{{"text": "Line {i}."}}\n' for i in range(40)))
    cfg = fine_tuning(tmp_path / "model")
    save_tokenizer(tmp_path / "model")

    def packs(tokenizer):
        recipe = {"tokenizer": tokenizer, "num_workers": 0, "sources": [{"path": str(tmp_path / "text.jsonl")}]}
        return built(use_packplan(cfg, recipe=recipe), 1)[0]

    with pytest.raises(ValueError, match=r"its tokenizer is 'bytes'.*the tokenizer of '.*model' gives its ids"):
        packs("bytes")
    assert packs(str(tmp_path / "model"))
    cfg.checkpoint.pretrained_checkpoint = None
    assert packs("bytes")


def test_a_ramp_is_not_balanced_and_cuda_graphs_get_fixed_shapes(tmp_path):
    cfg = base_config()
    cfg.train.rampup_batch_size, cfg.model.cuda_graph_impl = [2, 2, 100], "transformer_engine"
    provider = use_packplan(cfg, recipe=recipe_in(tmp_path))
    assert (provider.global_batch_size, provider.pad_to_max_length, provider.pad_cu_seqlens) == (None, True, True)


@pytest.mark.parametrize(
    ("section", "values", "fields", "told"),
    [
        ("train", {"num_epochs": 2}, {}, "put the epochs in the recipe"),
        ("train", {"global_batch_size": 128}, {"fit_train_iters": True}, "one step takes 128.*counts packs"),
        ("train", {"rampup_batch_size": [2, 2, 9]}, {"fit_train_iters": True}, "needs one global batch size"),
        (
            "train",
            {"global_batch_size": 7},
            {"fit_train_iters": True, "step": "gpt", "dataloader_type": "batch"},
            "multiple_of: 7",
        ),
        ("dist", {"use_torch_fsdp2": True}, {}, "set dist.use_megatron_fsdp=True"),
        ("checkpoint", {"non_persistent_ckpt_type": "local"}, {}, "does not say which data"),
        ("model", {}, {"enable_global_batch_packing": True}, "neither images nor sources"),
        ("model", {"context_parallel_size": 5}, {}, "only multiples of 10"),
        ("model", {}, {"recipe": None}, "give one of recipe, plan and factory"),
    ],
)
def test_a_config_that_is_refused_stays_as_it_was(tmp_path, section, values, fields, told):
    cfg = base_config("_sft_common_vlm")
    vars(getattr(cfg, section)).update(values)
    before = copy.deepcopy(cfg)
    with pytest.raises(ValueError, match=told):
        use_packplan(cfg, **{"recipe": recipe_in(tmp_path)} | fields)
    assert (cfg.dataset, cfg.train) == (before.dataset, before.train)


def test_a_non_persistent_checkpoint_is_compared_with_when_it_is_the_newest(tmp_path):
    cfg, recipe = base_config(), recipe_in(tmp_path)
    cfg.checkpoint.save = cfg.checkpoint.load = str(tmp_path / "run")
    cfg.checkpoint.non_persistent_ckpt_type = "global"
    built(use_packplan(cfg, recipe=recipe))
    harness.save_checkpoint(cfg, tmp_path / "run" / "non_persistent", 2)
    assert built(use_packplan(cfg, recipe=recipe))
    with pytest.raises(ValueError, match="seed is 5"):
        built(use_packplan(cfg, recipe=recipe | {"seed": 5}))
    harness.save_checkpoint(cfg, tmp_path / "run", 3)
    assert use_packplan(cfg, recipe=recipe).resume_from == cfg.checkpoint.load


def test_a_checkpoint_in_an_object_store_is_compared_with(tmp_path, monkeypatch):
    profile = {"storage_provider": {"type": "file", "options": {"base_path": str(tmp_path)}}}
    (tmp_path / "msc.json").write_text(json.dumps({"profiles": {"store": profile}}))
    monkeypatch.setenv("MSC_CONFIG", str(tmp_path / "msc.json"))
    cfg, recipe = base_config(), recipe_in(tmp_path)
    built(use_packplan(cfg, recipe=recipe))
    harness.save_checkpoint(cfg, tmp_path / "run", 2)
    monkeypatch.setattr(MultiStorageClientFeature, "_enabled", True)
    cfg.checkpoint.load = "msc://store/run"
    with pytest.raises(ValueError, match="seed is 5"):
        built(use_packplan(cfg, recipe=recipe | {"seed": 5}))


def test_cuda_graphs_that_cover_the_router_are_switched_off(tmp_path, monkeypatch):
    cfg = base_config(num_moe_experts=2, add_bias_linear=False)
    cfg.model.cuda_graph_impl, cfg.model.cuda_graph_scope = "transformer_engine", ["moe_router", "moe_preprocess"]
    assert not use_packplan(cfg, recipe=recipe_in(tmp_path)).pad_cu_seqlens
    assert "padding_mask" in first_batch(cfg, monkeypatch) and cfg.model.cuda_graph_impl == "none"


def test_a_model_that_takes_no_packs_is_refused(tmp_path):
    cfg = base_config()
    cfg.model = Qwen25OmniModelProvider(num_layers=1, hidden_size=32, num_attention_heads=4, seq_length=WIDTH)
    with pytest.raises(ValueError, match="Qwen25OmniModelProvider does not keep the samples of a pack apart"):
        use_packplan(cfg, recipe=recipe_in(tmp_path))


def test_contiguous_context_parallelism_never_gets_a_zigzag_step(tmp_path, caplog):
    cfg = base_config(context_parallel_size=2)
    cfg.model.attention_cp_layout = cfg.model.linear_cp_layout = "contiguous"
    use_packplan(cfg, recipe=recipe_in(tmp_path))
    with pytest.raises(ValueError, match="the model's own forward step"):
        forward_step(harness.state_of(cfg), iter([]), None)
    cfg.model.experimental_attention_variant = "dsv4_hybrid"
    use_packplan(cfg, recipe=recipe_in(tmp_path))
    assert "deepseek_v4_step.forward_step" in caplog.text


def test_weights_by_sample_sum_to_the_tokens_by_which_megatron_counts_the_balancing_loss(tmp_path):
    train = built(use_packplan(base_config(), recipe=recipe_in(tmp_path), loss_weighting="sample"))[0]
    batches = [train.collate_fn([pack]) for pack in train]
    weights, tokens = (
        sum(each["loss_mask"].sum() for each in batches),
        sum((~each["padding_mask"]).sum() for each in batches),
    )
    assert weights / tokens == pytest.approx(1, abs=0.05)
