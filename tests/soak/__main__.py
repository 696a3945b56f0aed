import argparse
import contextlib
import random
import sys
import tempfile
import time
from pathlib import Path

from jupyter_gpuext.system import interrupt_when_told_to_end
from tests.conftest import new_laptop
from tests.support.host import Host
from tests.support.sandbox import why_no_sandbox
from tests.support.waiting import gate, new_signals

from . import gauges

SAMPLES = 100
#: None of them keeps anything, so what grows is ours.
WORK = [
    "pass",
    "data[count % len(data)] = count % 256",
    "import sys; sys.stderr.write('line\\n' * 200);",
    "display({'text/html': 'x' * 20_000}, raw=True)",
    "with open('state.txt', 'w') as file: file.write(str(count))",
    "assert open('input.txt').read() == str(count - count % 10)",
]


def spread(count, over):
    return {(2 * index + 1) * over // (2 * count) for index in range(count)}


def run_cell(kernel, proxy, number, work, go):
    """With `go`, the link is cut while the cell runs. Either way it runs once, and its output comes once."""
    code = f"count += 1\nprint(count, flush=True)\n{gate(go) if go else ''}{work}\nprint('end')"
    cell = kernel.start(code)
    if go:
        kernel.wait(lambda: cell.stdout)
        proxy.cut()
        go.touch()
    assert (kernel.finish(cell).status, cell.stdout) == ("ok", f"{number}\nend\n"), (number, cell)
    del kernel.cells[cell.id]


def soak(laptop, host, asked):
    chance, samples, proxy, signals = random.Random(0), [], host.link, new_signals()
    cuts, sleeps = spread(asked.cuts, asked.cells), spread(asked.sleeps, asked.cells // 2)
    kernel = laptop.attached(host.target)
    kernel.run("count, data = -1, bytearray(100_000)")
    for number in range(asked.cells):
        if number % 10 == 0:
            (laptop.folder / "input.txt").write_text(str(number))
        if number in sleeps:
            kernel.run("%gpu sleep")
        is_cut_inside = number in cuts and chance.random() < 0.5
        if number in cuts and not is_cut_inside:
            proxy.cut()
        run_cell(kernel, proxy, number, chance.choice(WORK), signals / f"go-{number}" if is_cut_inside else None)
        if (number + 1) % max(1, asked.cells // SAMPLES) == 0:
            samples.append(gauges.take(laptop, kernel, host))
    print(f"{asked.cells:,} cells, {len(cuts)} cuts and {len(sleeps)} sleeps, with {host.logins()} logins")
    kernel.run("%gpu down")
    assert host.folders() == []
    return gauges.report(samples)


def main():
    interrupt_when_told_to_end()
    parser = argparse.ArgumentParser(prog="scripts/soak session", description=sys.modules[__package__].__doc__)
    for name, default in (("cells", 5000), ("cuts", 50), ("sleeps", 20)):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    asked, began = parser.parse_args(), time.monotonic()
    if asked.cells < SAMPLES:
        parser.error(f"it takes at least {SAMPLES} cells to see a trend")
    if reason := why_no_sandbox():
        sys.exit(f"The soak cannot run here: {reason}.")
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(Host(Path(scratch, "host"))) as host,
        new_laptop(scratch) as laptop,
    ):
        risen = soak(laptop, host, asked)
    print(f"{'Rising: ' + ', '.join(risen) if risen else 'All flat'}, in {time.monotonic() - began:.0f} s.")
    return int(bool(risen))


sys.exit(main())
