"""For pytest: tell `scripts/gpu-check` of each test as it ends."""

from .steps import tell

_seconds, _troubles = {}, {}


def pytest_collection_finish(session):
    tell("expected", names=[item.nodeid for item in session.items])


def pytest_collectreport(report):
    if report.failed:
        tell("FAILED", name=report.nodeid, detail=report.longreprtext)


def pytest_runtest_logreport(report):
    name = report.nodeid
    _seconds[name] = _seconds.get(name, 0) + report.duration
    if not report.passed:
        _troubles.setdefault(name, ("SKIPPED" if report.skipped else "FAILED", report.longreprtext))
    if report.when == "teardown":
        outcome, detail = _troubles.get(name, ("passed", ""))
        tell(outcome, name=name, note=f"{_seconds[name]:.1f} s", detail=detail)
