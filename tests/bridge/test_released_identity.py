"""A checkpoint that the first release wrote still resumes."""

import json
import shutil
from pathlib import Path

import pytest

from tests.bridge import harness
from tests.bridge.harness import built, provider_of

FIXTURE = Path(__file__).parents[1] / "fixtures" / "release_1"


def test_a_released_checkpoint_resumes_on_its_plan_with_an_empty_cache(tmp_path, monkeypatch):
    given = {"plan": "plan"}
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    monkeypatch.setenv("PACKPLAN_CACHE", str(tmp_path / "cache"))
    identity = json.loads((FIXTURE / "plan_identity.json").read_text())
    harness.save_checkpoint(
        harness.training_config(provider_of(**given, plan_identity=identity)), tmp_path / "saved", 3
    )

    provider = provider_of(**given, step="vlm", resume_from=tmp_path / "saved")
    built(provider, 8)
    assert provider.plan_identity["fingerprint"] == identity["fingerprint"]
    with pytest.raises(ValueError, match="dataloader_type is 'cyclic', not 'single'"):
        built(provider_of(**given, step="vlm", resume_from=tmp_path / "saved", dataloader_type="cyclic"), 8)
    with pytest.raises(ValueError, match="strategy is 'steady', not 'lookahead'"):  # A default has changed since.
        built(provider_of(recipe="mix.yaml", step="vlm", resume_from=tmp_path / "saved"), 8)
