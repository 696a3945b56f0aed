"""What the safe points add to each item of a top-level loop, beside the same cell in a stock kernel."""

import contextlib

from tests.support.kernel import Kernel

from .measure import Result, new_laptop

#: Short rounds and many of them, so that some run undisturbed on a busy machine.
ITEMS = 300_000
ROUNDS = 80
LIMIT_NS = 25
#: Each with its target. The last pays for the start of its inner loop at every third item.
LOOPS = {
    "A `for` loop at the top of a cell, for each item": ("for i in range(N): pass", LIMIT_NS),
    "The same, over `enumerate` of a generator": ("for i, _ in enumerate(n for n in range(N)): pass", LIMIT_NS),
    "The same, with `while`": ("i = 0\nwhile i < N: i += 1", LIMIT_NS),
    "The same, in inner loops of 3 items": ("for i in range(N // 3):\n    for j in range(3): abs(j)", None),
}


def item_ns(kernel, loop):
    """The thread's own CPU time, in a cell that ends before any save is due."""
    code = f"began = time.thread_time_ns()\n{loop}\nprint((time.thread_time_ns() - began) / N)"
    return float(kernel.run(code).stdout)


def overhead():
    with new_laptop() as laptop:
        apart = {**laptop.env, "IPYTHONDIR": str(laptop.root / "stock")}
        with contextlib.closing(Kernel(laptop.root, apart)) as stock:
            kernels = laptop.attached(), stock
            for kernel in kernels:
                kernel.run(f"import time; N = {ITEMS}")
            for what, (loop, limit) in LOOPS.items():
                rounds = [[item_ns(kernel, loop) for kernel in kernels] for _ in range(ROUNDS)]
                ours, peer = map(min, zip(*rounds, strict=True))
                target, share = (f"under +{limit} ns", max(ours - peer, 0) / limit) if limit else ("", None)
                yield Result(what, f"{ours:.0f} ns", f"{peer:.0f} ns", f"{ours - peer:+.0f} ns", target, share)
