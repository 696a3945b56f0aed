"""A second notebook's first cell: on the first one's box, and on a box of its own."""

import sys
import tempfile
from pathlib import Path

from tests.support.rentals import new_rentals

from .measure import medians, timed, within

ROUNDS, LIMIT_S = 5, 2


def second_notebook():
    with tempfile.TemporaryDirectory(prefix="bench") as root, new_rentals(Path(root).resolve()) as rentals:
        rentals.attach({"first": "vast"})
        laptop, numbers = rentals.laptop, iter(range(sys.maxsize))

        def first_cell(arguments):
            kernel = laptop.kernel(f"second-{next(numbers)}.ipynb", folder=laptop.folder / "first")
            kernel.run("%gpu status")  # the kernel's own start is not ours
            seconds = timed(lambda: (kernel.run(f"%gpu attach {arguments}"), kernel.run("x = 1")))
            kernel.run("%gpu down")
            return seconds

        shared, own = medians(ROUNDS, lambda: first_cell("--with first"), lambda: first_cell("H100 --provider vast"))
        yield within("From `attach --with` to the end of a second notebook's first cell", shared, own, LIMIT_S)
