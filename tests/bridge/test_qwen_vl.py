"""Bridge's real Qwen25VLModel, through vlm_step."""

import pytest
import torch
from megatron.bridge.models.qwen_vl import qwen3_vl_step
from megatron.bridge.models.qwen_vl.qwen25_vl_provider import Qwen25VLModelProvider
from transformers.models.qwen2_5_vl.configuration_qwen2_5_vl import Qwen2_5_VLVisionConfig

from packing.bridge import forward_step, use_packplan
from tests.bridge import harness, own_data
from tests.bridge.harness import TINY_MODEL, CudaAsCpu
from tests.launch import on_ranks


def qwen(**changes):
    sizes = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision = Qwen2_5_VLVisionConfig(patch_size=2, window_size=8, fullatt_block_indexes=[0], **sizes)
    # Weights so large that wrong positions show.
    fields = {"image_token_id": own_data.IMAGE_TOKEN, "mrope_section": [2, 1, 1], "init_method_std": 0.2}
    return Qwen25VLModelProvider(vision_config=vision, **TINY_MODEL | fields | changes)


def losses_alone(model, sample):
    ids = torch.tensor([sample["input_ids"]])
    media = {key: sample[key] for key in ("pixel_values", "image_grid_thw") if key in sample}
    return model(input_ids=ids, labels=ids.roll(-1), **media)[0, :-1][torch.tensor(sample["loss_mask"][1:])]


@pytest.mark.parametrize(
    ("step", "fields"),
    [(forward_step, {}), (forward_step, {"align": 4, "pad_to_max_length": True}), (qwen3_vl_step.forward_step, {})],
    ids=["ours", "padded", "qwen3_vl_step"],
)
def test_each_token_and_each_source_has_the_loss_of_the_samples_alone(step, fields):
    def work(rank):
        groups = harness.start_megatron()
        cfg = harness.training_config(None, train_iters=2)
        cfg.model = qwen()
        use_packplan(cfg, factory=own_data.pictures_and_text, num_workers=0, pin_memory=False, **fields)
        batches = harness.iterators_of(cfg, groups)[1]
        unpacked = qwen(transformer_layer_spec=harness.get_gpt_layer_local_spec())
        unpacked.finalize()
        cfg.model._pg_collection = unpacked._pg_collection = groups
        with CudaAsCpu():
            model, plain = cfg.model.provide(True, True), unpacked.provide(True, True)
            for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
                theirs.data.copy_(ours)
            for pack in list(harness.built(cfg.dataset)[1])[:3]:
                batch = next(batches)
                losses, loss_function = step(harness.state_of(cfg), iter([batch]), model)
                loss, _, report = loss_function(losses)
                alone = [losses_alone(plain, sample) for sample in pack]
                torch.testing.assert_close(losses[batch["loss_mask"] > 0], torch.cat(alone), atol=2e-5, rtol=0)
                for source in (0, 1):
                    own = torch.cat([each for each, of in zip(alone, pack.sources, strict=True) if of == source])
                    assert report[f"lm loss dataset {source}"].tolist() == pytest.approx([own.sum().item(), len(own)])
                loss.backward()
        assert model.visual.patch_embed.proj.weight.grad.any()

    on_ranks(1, work)
