import os

import pytest

os.environ.setdefault("WANDB_MODE", "disabled")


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
