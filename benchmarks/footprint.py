"""What it costs to start, to stand by, and to be left alone with a cell that prints for ever."""

import json
import os
import subprocess
import sys
import time

import psutil

from jupyter_gpuext.agent.output.journal import LIMIT_BYTES, SEGMENT_BYTES
from jupyter_gpuext.system import box_processes
from tests.support.kernel import ROOT
from tests.support.waiting import until

from .measure import Result, difference, medians, new_laptop, timed, within

IDLE_S = 30
FLOOD = "print('go', flush=True)\nline = 'x' * 999 + '\\n'\nwhile True: print(line * 100, end='', flush=True)"
MB = 1e6


def attach():
    def cold():
        with new_laptop() as laptop:
            kernel = laptop.kernel()
            return timed(lambda: kernel.run("%gpu attach local\npass"))

    def plain():
        with new_laptop() as laptop:
            return timed(laptop.kernel)

    ours, peer = medians(5, cold, plain)
    what = "`%gpu attach local` and a first cell, with no hub running (peer: starting a kernel)"
    yield within(what, ours, peer, 5)


def kernel_start():
    """All that the package does to a kernel is its config files, so the peer is the same kernel without them."""
    config = json.loads((ROOT / "etc/ipython/ipython_kernel_config.json").read_text())
    installed = os.path.join(sys.prefix, "etc", "ipython")
    program = (
        "import sys, time; started = time.perf_counter()\n"
        "from IPython.core import application\n"
        "application.ENV_CONFIG_DIRS[:] = sys.argv[1:]\n"
        "from ipykernel.kernelapp import IPKernelApp\n"
        "app = IPKernelApp.instance(); app.initialize(['--transport=ipc', '--ip=k'])\n"
        "took = time.perf_counter() - started\n"
        "open('result', 'w').write(repr((took, 'gpu' in app.shell.magics_manager.lazy_magics)))"
    )
    assert "gpu" in config["MagicsManager"]["lazy_magics"]
    with new_laptop() as laptop:

        def start(*folders):
            subprocess.run(
                [sys.executable, "-c", program, *folders], cwd=laptop.root, env=laptop.env, capture_output=True
            )
            took, has_magic = eval((laptop.root / "result").read_text())
            assert has_magic == bool(folders)
            return took

        yield difference(
            "A kernel's start, with the package and without", *medians(21, lambda: start(installed), start), 0.030
        )


def idle_hub():
    with new_laptop() as laptop:
        kernel = laptop.attached()
        kernel.run("x = 1\n%gpu checkpoint")
        command = [sys.executable, "-m", "jupyter_server", "--allow-root", "--ip=127.0.0.1", "--port=0"]
        with subprocess.Popen(command, cwd=laptop.folder, env=laptop.env, stderr=subprocess.DEVNULL) as server:
            processes = laptop.hub, psutil.Process(server.pid)
            until(lambda: processes[1].net_connections() and processes[1].cpu_percent(1) < 5)
            before = [sum(process.cpu_times()[:2]) for process in processes]
            time.sleep(IDLE_S)
            cpu = [100 * (sum(p.cpu_times()[:2]) - was) / IDLE_S for p, was in zip(processes, before, strict=True)]
            memory = [process.memory_info().rss / MB for process in processes]
            server.kill()
    what = "Idle hub with one attached session (peer: a bare jupyter_server)"
    yield Result(f"{what}: memory", *(f"{m:.0f} MB" for m in (*memory, memory[0])), "under 120 MB", memory[0] / 120)
    yield Result("The same: CPU", *(f"{c:.2f}%" for c in (*cpu, cpu[0])), "under 1% of a core", cpu[0])


def flood():
    def usage(processes):
        return sum(process.memory_info().rss for process in processes) / MB

    with new_laptop() as laptop:
        kernel = laptop.attached()
        info, agent = laptop.session(), laptop.box_kernel().parent()
        journal = laptop.box_folder().parents[1] / "state" / "journal"
        cell = kernel.start(FLOOD)
        kernel.wait(lambda: cell.stdout)
        kernel.kill_tree()
        processes = [laptop.hub, *box_processes(info.box_id)]
        memory, disk = [], 0
        for gigabytes in (1, 4):
            peak = 0
            while agent.io_counters().write_chars < gigabytes * 1e9:
                time.sleep(0.05)
                peak = max(peak, usage(processes))
                disk = max(disk, sum(entry.stat().st_size for entry in os.scandir(journal) if os.path.exists(entry)))
            memory.append(peak)

        stock = laptop.kernel("stock.ipynb")
        before, cell = usage([stock.process]), stock.start(FLOOD.replace("while True", "for _ in range(10_000)"))
        stock.client.iopub_channel.stop()
        stock.client.get_shell_msg(timeout=300)
        grown = usage([stock.process]) - before
    limit = (LIMIT_BYTES + 2 * SEGMENT_BYTES) / MB
    what = "Printing for ever, nobody connected: memory of hub, agent and kernel at 1 GB and at 4 GB"
    ours, growth = f"{memory[0]:.0f} MB, {memory[1]:.0f} MB", memory[1] - memory[0]
    yield Result(
        what, ours, f"{grown:+.0f} MB a GB", f"{growth / 3:+.0f} MB a GB", "under +50 MB in all", max(growth, 0) / 50
    )
    yield Result(
        "The same: disk",
        f"{disk / MB:.0f} MB",
        "",
        f"{disk / MB:.0f} MB",
        f"bounded, by {limit:.0f} MB",
        disk / MB / limit,
    )
