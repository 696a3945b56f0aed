"""A pytest plugin that fails a test which skips for a reason that is not listed here. `scripts/test` loads it in CI."""

import shutil

import pytest

#: What `scripts/setup dev` cannot provide. Each is a part of a skip's reason.
EXPECTED = [
    "there is no CUDA GPU",
    "the vendors' OpenAPI documents are absent",
    "this checkout lacks the history",
    "before ipykernel 7",
    "minor version of Python",
    "a second disk at /dev/shm",
    "this disk keeps no time of birth",
    "needs lsof",
    "`scripts/clusters` installs it",
    "`scripts/test-bridge` installs SkyPilot",
    *([] if shutil.which("micromamba") else ["micromamba"]),
]


def _fail_unless_expected(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not any(part in reason for part in EXPECTED):
            report.outcome = "failed"
            report.longrepr = (
                f"{reason}\nCI does not expect this skip. Provide what it needs, or list it in {__file__}."
            )
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_unless_expected((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_unless_expected((yield))
