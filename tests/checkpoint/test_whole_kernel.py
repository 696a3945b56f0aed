"""A shell's modules and results through a checkpoint, from one short process to the next."""

import subprocess
import sys
from textwrap import dedent

START = """
import sys
from pathlib import Path
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config
from jupyter_gpuext.checkpoint import load, save
from jupyter_gpuext.checkpoint.modules.changes import module_changes
from jupyter_gpuext.checkpoint.pickling.namespace import user_variables
from jupyter_gpuext.checkpoint.storage.manifest import Manifest
from jupyter_gpuext.checkpoint.storage.store import Store

folder = Path.cwd()
store = Store(folder / '.store')
if Path('as_a_box').exists():
    from jupyter_gpuext.agent.kernel.reloader import Reloader
    sys.path_hooks.insert(0, Reloader(folder, bool)._finder_for); sys.path_importer_cache.clear()
shell = InteractiveShell.instance(config=Config(HistoryManager={'enabled': False}), ipython_dir=str(folder))
"""
SAVE = """
for code in sys.argv[1:]:
    shell.run_cell(code, store_history=True).raise_error()
    module_changes.should_search = True
    manifest = save.save(user_variables(shell), shell.user_ns, store, folder, whole=True, secrets=[b'postgres'])
Path('manifest').write_bytes(manifest.encode())
"""
LOAD = """
manifest = Manifest.decode(Path('manifest').read_bytes())
loaded = load.load(manifest, store, shell.user_ns, folder)
shell.user_ns.update(loaded.variables, skipped=manifest.skipped, notices=loaded.notices)
exec(sys.argv[1], shell.user_ns)
assert not loaded.failed and not loaded.notices, loaded
"""


def check_after_wake(folder, cells, check):
    for program, codes in ((SAVE, cells), (LOAD, [check])):
        subprocess.run([sys.executable, "-c", START + program, *map(dedent, codes)], cwd=folder, check=True)


def test_a_secret_in_a_cells_code_costs_no_checkpoint(tmp_path):
    cells = ["import json; json.kept = x = 1; ports = {}; ports['postgres'] = 5432; del ports; x or postgres"]
    check_after_wake(tmp_path, cells, "assert (x, json.kept, skipped) == (1, 1, {})")


def test_the_search_of_modules_goes_on_past_an_odd_object(tmp_path):
    code = """
        class Meta(type):
            def __eq__(self, other): return self is other
        odd = Meta('Odd', (), {})()
        hooks = {}
    """
    (tmp_path / "odd.py").write_text(dedent(code))
    cells = ["import odd, operator; operator.setitem(odd.hooks, 'mine', lambda: 7)"]
    check_after_wake(tmp_path, cells, "assert (odd.hooks['mine'](), skipped) == (7, {})")


def test_a_failure_among_the_modules_is_named_and_costs_no_variable(tmp_path):
    (tmp_path / "odd.py").write_text("import weakref\ngone = weakref.proxy(set())")
    check_after_wake(tmp_path, ["from odd import gone; x = 1"], "assert x == 1 and 'the changes to modules' in skipped")


def test_a_result_brings_back_no_closed_figure_and_no_removed_log_handler(tmp_path):
    cells = [
        "import logging, matplotlib.pyplot as plt; plt.switch_backend('agg'); logging.basicConfig()",
        "plt.plot([1, 2]), list(logging.root.handlers)",
        "plt.close(); logging.root.handlers.clear()",
    ]
    check = "assert (plt.get_fignums(), logging.root.handlers, list(Out[2][0][0].get_ydata())) == ([], [], [1, 2])"
    check_after_wake(tmp_path, cells, check)


def test_a_name_from_a_star_import_stays_the_modules_own_object(tmp_path):
    (tmp_path / "config.py").write_text("OPTIONS = {'depth': 1}\ndef depth(): return OPTIONS['depth']")
    cells = ["from config import *\nOPTIONS['depth'] = 2"]
    check_after_wake(tmp_path, cells, "assert depth() == 2; OPTIONS['depth'] = 3; assert depth() == 3")


def test_a_librarys_lazy_mapping_is_not_filled_at_a_wake(tmp_path):
    code = """
        class Lazy(dict):
            def __iter__(self): raise ImportError('this would import every model')
            keys = __iter__
            def __reduce__(self): return Lazy, ()
        MODELS = Lazy()
    """
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/lazy.py").write_text(dedent(code))
    (tmp_path / "paths.py").write_text("import os, sys; sys.path.append(os.path.abspath('site-packages'))")
    check_after_wake(tmp_path, ["import paths\nfrom lazy import MODELS"], "assert type(MODELS).__name__ == 'Lazy'")


def test_a_logger_with_its_own_formatter_still_does_not_propagate(tmp_path):
    code = """
        import logging, sys
        class Mine(logging.Formatter): pass
        log = logging.getLogger('mine'); log.propagate = False
        log.addHandler(logging.StreamHandler(sys.stdout)); log.handlers[0].setFormatter(Mine())
    """
    check_after_wake(tmp_path, [code], "assert (log.propagate, len(log.handlers)) == (False, 1)")


def test_another_name_for_a_librarys_dict_stays_that_dict(tmp_path):
    cells = ["from mimetypes import suffix_map; mine = suffix_map; mine['.a'] = '.b'"]
    check_after_wake(tmp_path, cells, "assert mine is suffix_map and mine['.a'] == '.b'")


#: The first process writes the manifest, so the second is another machine.
BY_MACHINE = """
    import os, sys
    def pick(): return 'cuda' if os.path.exists('manifest') else 'cpu'
    DEVICE = BY_CELL = BY_METHOD = IN_BRANCH = CHOSEN = pick()
    OPTIONS = {'device': pick()}
    AT_IMPORT, COUNT, RATE = None, 0, 1
    def set_device(name):
        global DEVICE
        DEVICE = OPTIONS['device'] = name; sys.setrecursionlimit(5000)
    def start():
        global AT_IMPORT
        AT_IMPORT = pick()
    def choose(name):
        global CHOSEN
        CHOSEN = name
    def configure(rate, device=None):
        global IN_BRANCH
        if device: IN_BRANCH = device
        choose('mine')
    def bump():
        global COUNT
        COUNT += 1
    class Settings:
        depth = 1
        def __init__(self): self.values = {}
        def put(self, key, value): self.values[key] = value
        @classmethod
        def deepen(cls): cls.depth += 1
        def move(self):
            global BY_METHOD
            BY_METHOD = 'tpu'
    settings = Settings()
    start(); sys.setrecursionlimit(2000 + len(pick()))
    if __name__ == '__main__': set_device('cpu')
"""
USES_IT = """
    import config
    from config import configure as set_up, set_device
    def unused(): config.BY_CELL = 'cpu'
    set_up(1); getattr(config, 'bu' + 'mp')(); config.settings.put('a', 1); config.Settings.deepen()
"""
FOLLOWS_THE_MACHINE = """
    assert {config.DEVICE, config.OPTIONS['device'], config.AT_IMPORT, config.BY_CELL, config.BY_METHOD} == {'cuda'}
    assert (config.CHOSEN, config.COUNT, config.settings.values, config.Settings.depth) == ('mine', 1, {'a': 1}, 2)
    assert config.sys.getrecursionlimit() == 2004
"""


def test_a_setter_that_was_never_called_brings_no_value_of_the_laptops(tmp_path):
    (tmp_path / "config.py").write_text(dedent(BY_MACHINE))
    check = f"""{FOLLOWS_THE_MACHINE}
    assert [one.split(',')[0] for one in notices] == ["`config.CHOSEN` is 'mine'", "`config.IN_BRANCH` is 'cpu'"]
    notices.clear()
    """
    check_after_wake(tmp_path, [USES_IT], check)


def test_a_box_tells_a_changed_global_from_one_that_is_as_imported(tmp_path):
    (tmp_path / "config.py").write_text(dedent(BY_MACHINE))
    (tmp_path / "as_a_box").touch()
    cell = f"{USES_IT}    for name in ['RATE']: setattr(config, name, 2)\n    if not name: config.DEVICE = 'cpu'"
    check_after_wake(
        tmp_path, [cell], f"{FOLLOWS_THE_MACHINE}    assert (config.IN_BRANCH, config.RATE) == ('cuda', 2)"
    )


def test_settings_that_a_call_made_hold(tmp_path):
    code = """
        import csv, logging, multiprocessing, shutil, socket, matplotlib as mpl, matplotlib.font_manager, numpy
        csv.field_size_limit(10**7); logging.disable(logging.INFO); socket.setdefaulttimeout(5)
        multiprocessing.set_start_method('spawn'); numpy.set_printoptions(legacy='1.13')
        mpl.colormaps.register(mpl.colors.ListedColormap(['r', 'g'], name='mine'))
        mpl.font_manager.fontManager.addfont(shutil.copy(mpl.get_data_path() + '/fonts/ttf/cmr10.ttf', 'mine.ttf'))
        ran = []; get_ipython().events.register('pre_run_cell', lambda info: ran.append(info.raw_cell))
    """
    check = """
        assert (csv.field_size_limit(), logging.root.manager.disable, socket.getdefaulttimeout()) == (10**7, 20, 5)
        assert (multiprocessing.get_start_method(True), numpy.get_printoptions()['legacy']) == ('spawn', '1.13')
        assert mpl.colormaps['mine'].N == 2
        assert 'mine.ttf' in [one.fname for one in mpl.font_manager.fontManager.ttflist]
        get_ipython().run_cell('pass'); assert ran == ['pass']
    """
    check_after_wake(tmp_path, [code], check)


def test_a_write_through_a_computed_name_holds(tmp_path):
    for name in "abcd":
        (tmp_path / f"{name}.py").write_text("LAYERS = [1]\ndef load(new): globals().update(new)")
    code = """
        import a, b, c, d, json; new = {'LAYERS': [2]}
        for key in new: setattr(a, key, [2]); setattr(json, key, 1)
        vars(b).update(new); c.__dict__.update(new); d.load(new)
    """
    check_after_wake(tmp_path, [code], "assert [one.LAYERS for one in (a, b, c, d)] == [[2]] * 4 and not skipped")
