"""Which notebooks are run, and where they come from. Read a notebook before you add it: it runs as you."""

import json
import re
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

INSTALLS = re.compile(r"^ *[%!] ?pip3? install", re.MULTILINE)


@dataclass(frozen=True)
class Project:
    repository: str
    revision: str
    folder: str

    def checkout(self, root):
        return Path(root, self.repository.partition("/")[2])

    def fetch(self, root):
        """Only `folder`, if one is named. A checkout that is there already is taken as it is."""
        checkout = self.checkout(root)
        if (checkout / self.folder).is_dir():
            return
        checkout.mkdir(parents=True, exist_ok=True)
        for words in (
            ["init", "-q"],
            ["config", "remote.origin.url", f"https://github.com/{self.repository}.git"],
            ["sparse-checkout", "set", self.folder] if self.folder else ["sparse-checkout", "disable"],
            ["fetch", "-q", "--depth=1", "--filter=blob:none", "origin", self.revision],
            ["checkout", "-q", "FETCH_HEAD"],
        ):
            subprocess.run(["git", *words], cwd=checkout, check=True)


@dataclass(frozen=True)
class Notebook:
    project: Project
    path: str
    #: Cells that hold one of these are left out: they need a keyboard or another program, or only time things.
    leave_out: tuple = ()
    edits: dict = field(default_factory=dict)
    uses_torch: bool = False
    #: It runs where it lies in a copy of its repository, and not alone in an empty folder.
    in_repository: bool = False
    #: It clones or installs its own repository, as on Colab. In other notebooks, cells that install are left out.
    installs: bool = False
    #: A mode's cells that differ for a reason that the manual states: a pattern for the cell, and the manual's words.
    limits: dict = field(default_factory=dict)

    @property
    def name(self):
        return f"{self.project.repository}: {Path(self.path).stem}"

    def place(self, root, folder):
        """Put it in a laptop's project folder, and return its path there."""
        if not self.in_repository:
            return folder / "notebook.ipynb"
        shutil.copytree(self.project.checkout(root), folder, symlinks=True, dirs_exist_ok=True)
        return folder / self.project.folder / self.path

    def cells(self, root):
        text = (self.project.checkout(root) / self.project.folder / self.path).read_text(encoding="utf-8")
        if self.path.endswith(".py"):  # scikit-learn publishes these as notebooks, cut at the same marks
            sources = re.split(r"^# %%.*$", text, flags=re.MULTILINE)
            sources[0] = sources[0].split('"""', 2)[-1]  # its docstring is the notebook's text
        else:
            sources = ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
        for old, new in self.edits.items():
            sources = [source.replace(old, new) for source in sources]
        return [source.strip() for source in sources if self._is_run(source)]

    def _is_run(self, source):
        has_code = any(line.strip() and not line.startswith("#") for line in source.splitlines())
        is_left_out = any(piece in source for piece in self.leave_out)
        return has_code and not is_left_out and (self.installs or not INSTALLS.search(source))


WIDGETS = Project("jupyter-widgets/ipywidgets", "fbc0d6e9cd63727b5951f2bf559f1a5769e4455d", "docs/source/examples")
IPYTHON = Project("ipython/ipython", "39c7d0e0f73fd70c8673fbdb5d81a24bb35780c8", "examples/IPython Kernel")
SKLEARN = Project("scikit-learn/scikit-learn", "1.9.1", "examples")
TORCH = Project("pytorch/functorch", "d1126fb7d96db1755e8e832a7acf9059248f8c12", "notebooks")
HUGGING_FACE = Project("huggingface/notebooks", "5068b1142e8ed1e691c8b1e9f98e4473ebe55790", "course/en")
COOKBOOK = Project("jvns/pandas-cookbook", "69d3389e4d9fee6dcf8e59e4c91397e81da79163", "")
WORKSHOP = Project("stefmolin/pandas-workshop", "85d722745e0b10263449e309a89d199d8d99c578", "")
SCIPY_2017 = Project("chendaniely/scipy-2017-tutorial-pandas", "9d9e081c361cf959f40e21228bb930db7b60068e", "")
HANDBOOK = Project("jakevdp/PythonDataScienceHandbook", "d66231454ef753818dc9213c9b5942e067266966", "")
ML_BOOK = Project("rasbt/machine-learning-book", "35ab3774e8e249c43a98209d8efd94c060102003", "")
COLAB_EXAMPLE = Project("ganevgv/colab-example", "3546d483a058d07dc2b02fa56cbe2ab083f4fad9", "")
CALIBRATION = Project("google/empirical_calibration", "17c408fee6fab1f77002628d9f85573b4cf9845d", "")
METERSTICK = Project("google/meterstick", "019956b3bb2a52739b0bda854f43dfeafce16910", "")

ON_THE_CPU = {"'cuda'": "'cpu'"}
TIMING = ("Timer", "get_perf")
OTHER_PROGRAMS = ("python2", "ruby", "%%perl")
OWN_MAGICS = "list `%gpu` and `%%local` too"
HOLDS_A_LOCK = "| `threading.Lock` | **not saved**, and named |"

NOTEBOOKS = [
    Notebook(IPYTHON, "Trapezoid Rule.ipynb"),
    Notebook(IPYTHON, "Updating Displays.ipynb"),
    Notebook(IPYTHON, "Capturing Output.ipynb"),
    Notebook(IPYTHON, "Cell Magics.ipynb", leave_out=(*OTHER_PROGRAMS, "timeit", "%lsmagic")),
    Notebook(IPYTHON, "Custom Display Logic.ipynb"),
    Notebook(
        IPYTHON,
        "Beyond Plain Python.ipynb",
        leave_out=(*OTHER_PROGRAMS, "timeit", "magic", "df -h", "%debug", "input(", "%connect_info", "%qtconsole"),
        limits={mode: {"%quickref": OWN_MAGICS} for mode in ("attached", "sleeping")},
    ),
    Notebook(IPYTHON, "SymPy.ipynb", leave_out=("plot_taylor",)),
    Notebook(WIDGETS, "Widget Basics.ipynb"),
    Notebook(WIDGETS, "Widget Events.ipynb"),
    Notebook(WIDGETS, "Output Widget.ipynb", limits={"sleeping": {r"^thread\.": HOLDS_A_LOCK}}),
    Notebook(WIDGETS, "Beat Frequencies.ipynb"),
    Notebook(WIDGETS, "Factoring.ipynb"),
    Notebook(WIDGETS, "Lorenz Differential Equations.ipynb"),
    Notebook(SKLEARN, "miscellaneous/plot_pipeline_display.py"),
    Notebook(SKLEARN, "miscellaneous/plot_isotonic_regression.py"),
    Notebook(SKLEARN, "cluster/plot_kmeans_assumptions.py"),
    Notebook(SKLEARN, "tree/plot_cost_complexity_pruning.py"),
    Notebook(TORCH, "whirlwind_tour.ipynb", uses_torch=True),
    Notebook(TORCH, "jacobians_hessians.ipynb", TIMING, uses_torch=True),
    Notebook(TORCH, "ensembling.ipynb", TIMING, ON_THE_CPU, uses_torch=True),
    Notebook(HUGGING_FACE, "chapter2/section2_pt.ipynb", uses_torch=True),
    Notebook(HUGGING_FACE, "chapter2/section4_pt.ipynb"),
    Notebook(HUGGING_FACE, "chapter2/section5_pt.ipynb", uses_torch=True),
    Notebook(
        COOKBOOK,
        "cookbook/Chapter 4 - Find out on which weekday people bike the most with groupby and aggregate.ipynb",
        in_repository=True,
    ),
    Notebook(WORKSHOP, "notebooks/3-data_visualization.ipynb", in_repository=True),
    Notebook(SCIPY_2017, "01-notes/07-groupby.ipynb", in_repository=True),
    Notebook(HANDBOOK, "notebooks/04.11-Settings-and-Stylesheets.ipynb", in_repository=True),
    Notebook(ML_BOOK, "ch03/ch03.ipynb", in_repository=True),
    Notebook(COLAB_EXAMPLE, "colab-example.ipynb", installs=True),
    Notebook(CALIBRATION, "notebooks/survey_calibration_simulated.ipynb", installs=True),
    Notebook(CALIBRATION, "notebooks/causal_inference_kang_schafer.ipynb", installs=True),
    Notebook(METERSTICK, "confidence_interval_display_demo.ipynb", installs=True),
    Notebook(METERSTICK, "publications/a_grammar_of_data_analysis/Meterstick_churn_rate.ipynb", installs=True),
]
