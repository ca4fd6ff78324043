import os

import pytest

from packing.collate import Collator
from tests.bridge.kernel_rules import check_batch, check_run

os.environ.update(WANDB_MODE="disabled", TORCHDYNAMO_DISABLE="1", HF_HUB_OFFLINE="1")


@pytest.fixture(scope="session", autouse=True)
def every_megatron_batch_keeps_the_kernels_rules():
    from packing.bridge import steps

    collate, serve, runs = Collator.__call__, steps.serve, []

    def checked(collator, packs):
        batch = collate(collator, packs)
        if collator.framework == "megatron":
            check_batch(batch)
            for _, provider, run in filter(lambda each: each[0] is collator, runs):
                check_run(batch, provider, run)
        return batch

    def noted(provider, run, *arguments):
        served = serve(provider, run, *arguments)
        runs.append((served.collate_fn, provider, run))
        return served

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Collator, "__call__", checked)
        patch.setattr(steps, "serve", noted)
        yield


def _no_skip(report):
    """These tests are all that stands between a change and a real run, so none may drop out quietly."""
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"No Bridge test may be skipped: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _no_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _no_skip((yield))
