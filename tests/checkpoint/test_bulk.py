"""Long lists, dicts and arrays of small objects, which are saved in pieces."""

import gc
import marshal
import pickle
import random
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

from jupyter_gpuext.agent.kernel.setup_cells import _worth_remaking
from jupyter_gpuext.checkpoint.bulk import containers, object_arrays
from jupyter_gpuext.checkpoint.save import save

from .round_trip import cell, check_survives, checkpoint, revive

CLASSES = """
import collections, dataclasses, weakref
import numpy as np
Pair = collections.namedtuple('Pair', 'id tags')
class Plain:
    def __init__(self, id, tags): self.id, self.tags = id, tags
class Slotted:
    __slots__ = ('id', 'tags')
    __init__ = Plain.__init__
class Careful(Plain):
    def __getstate__(self): return {'id': self.id, 'tags': 'dropped'}
"""


@pytest.fixture
def short(monkeypatch):
    """So few items count as many."""
    for module in (containers, object_arrays):
        monkeypatch.setattr(module, "FEWEST_ITEMS", 40)
        monkeypatch.setattr(module, "PIECE_ITEMS", 16)


def pieces(manifest):
    return sum(len(part.buffers) for part in manifest.parts)


def again(namespace, store):
    revived, failed = revive(checkpoint(namespace, store), store)
    assert failed == {}
    return revived


@pytest.mark.parametrize(
    "make",
    [
        "[{'id': n, 'tags': [str(n), (n, None)], 'size': (3, 4)} for n in range(100)]",
        "[[n, 1.5, True, b'x', 'é\\ud800'][n % 5] for n in range(100)]",
        "{(n, str(n)): [n] for n in range(100)}",
        "collections.Counter(map(str, range(100)))",
        "collections.defaultdict(list, {n: [n] for n in range(100)})",
        "{'data': ([[n] for n in range(100)], 1)}",
    ],
)
def test_plain_data_goes_in_pieces_and_comes_back_the_same(short, store, make):
    namespace = cell(f"import collections\nx = {make}")
    assert pieces(checkpoint(namespace, store)) >= 6
    assert repr(again(namespace, store)["x"]) == repr(namespace["x"])


@pytest.mark.parametrize("kind", ["Plain", "Slotted", "Pair"])
def test_instances_keep_their_class_and_what_they_share(short, store, kind):
    code = f"{CLASSES}\nrows = [{kind}(n, [n]) for n in range(100)]\none, tags = rows[3], rows[50].tags"
    assert pieces(checkpoint(cell(code), store)) == 6
    check = f"""
    assert [(type(row), row.id, row.tags) for row in rows] == [({kind}, n, [n]) for n in range(100)]
    assert one is rows[3] and tags is rows[50].tags
    """
    check_survives(store, code, check)


def test_what_pickle_does_for_an_instance_is_still_done(short, store):
    code = f"""{CLASSES}
careful = [Careful(n, [n]) for n in range(100)]
rows, slotted = ([kind(n, [n]) for n in range(100)] for kind in (Plain, Slotted))
rows[20], rows[21].extra, weak, attributes = Careful(0, 0), 1, weakref.ref(rows[40]), vars(rows[60])
rows[80].tags = np.float64(2)
del slotted[5].tags
"""
    check = """
    assert careful[7].tags == rows[20].tags == 'dropped' and rows[21].extra == 1 and type(rows[80].tags) is np.float64
    assert weak() is rows[40] and attributes['tags'] is rows[60].tags and not hasattr(slotted[5], 'tags')
    """
    check_survives(store, code, check)


def test_a_long_list_is_one_list_by_whatever_way_it_is_reached(short, store):
    code = f"""{CLASSES}
import functools
early = functools.partial(len, rows := [[n] for n in range(100)])
late, alias, holder = functools.partial(len, rows), rows, Plain(0, rows)
itself = [[n] for n in range(100)]
itself[9].append(itself)
class Copier:
    def __reduce__(self): return tuple, (self.source,)
both = {{'first': [*range(100), Copier()], 'second': list(range(100))}}
both['first'][-1].source = both['second']
def make():
    counts = collections.defaultdict(lambda: len(counts), dict.fromkeys(range(100)))
    return counts
counts = make()
"""
    check = """
    assert early.args[0] is late.args[0] is alias is holder.tags is rows and rows == [[n] for n in range(100)]
    assert itself[9][1] is itself and both['first'][-1] == tuple(both['second']) == tuple(range(100))
    assert counts['new'] == 100 and counts['newer'] == 101
    """
    check_survives(store, code, check)


def shape(roots):
    """The values, with a number in place of each list or dict that was met before."""
    seen = {}

    def walk(value):
        if isinstance(value, list | dict):
            if id(value) in seen:
                return "met", seen[id(value)]
            seen[id(value)] = len(seen)
        if isinstance(value, dict):
            return {key: walk(item) for key, item in value.items()}
        is_sequence = isinstance(value, list | tuple | np.ndarray)
        return (type(value), [walk(item) for item in value]) if is_sequence else repr(value)

    return [walk(roots[name]) for name in sorted(roots) if not name.startswith("__")]


@pytest.mark.parametrize("seed", range(25))
def test_no_change_in_place_and_no_sharing_is_missed(short, store, seed):
    draw = random.Random(seed)
    namespace = {"rows": [{"id": n, "in": ([n], {"deep": []})} for n in range(80)], "few": []}
    namespace |= {"table": {n: [str(n)] for n in range(80)}, "array": np.array([f"s{n}" for n in range(80)], object)}

    def part():
        row = draw.choice([one for one in namespace["rows"] if type(one) is dict and "in" in one])
        return draw.choice([row, row["in"], row["in"][0], row["in"][1]["deep"], namespace["table"][draw.randrange(80)]])

    for _ in range(8):
        value = draw.choice([part, part, draw.random, lambda: f"t{draw.random()}", lambda: draw.choice([1, 1.0, True])])
        target = draw.choice([part(), *namespace.values(), namespace["array"]])
        if isinstance(target, np.ndarray):
            target[draw.randrange(80)] = value()
        elif isinstance(target, dict):
            target["new"] = value()
        elif isinstance(target, list):
            target.append(value())
        del target
        assert shape(again(namespace, store)) == shape(namespace)


def test_a_lost_item_costs_its_list_and_no_other_variable(short, store):
    code = """
    class Bad:
        def __reduce__(self): return int, ('no number',)
    shared = [1]
    rows, kept = [*([n] for n in range(100)), Bad(), shared], [*([n] for n in range(100)), shared]
    alias = rows
    """
    revived, failed = revive(checkpoint(cell(code), store), store)
    assert sorted(failed) == ["alias", "rows"]
    assert len(revived["kept"]) == 101 and revived["kept"][-1] is revived["shared"]


@pytest.mark.parametrize("wrap", ["list", "lambda items: np.array(items, object)"])
def test_a_secret_among_them_is_not_stored_also_if_it_is_named_later(short, store, tmp_path, wrap):
    namespace = cell(f"import numpy as np\nx = ({wrap})([*map(str, range(100)), 'my s3cret-value'])")
    for secrets, skipped in (([b"s3cret-value"], ["x"]), ([], []), ([b"s3cret-value"], ["x"])):
        assert list(checkpoint(namespace, store, secrets=secrets).skipped) == skipped
        stored = b"".join(path.read_bytes() for path in (tmp_path / "store/chunks").iterdir())
        assert (b"s3cret" in stored) == (not skipped)
        store.keep_only([])


@pytest.mark.parametrize("wrap", [list, lambda items: np.array(items, object)])
@pytest.mark.parametrize("distinct", [500, 20_000])
def test_a_text_that_is_held_many_times_is_stored_about_once(store, wrap, distinct):
    texts = [f"{n:300}" for n in range(distinct)] * (60_000 // distinct)
    random.Random(0).shuffle(texts)
    namespace = {"x": wrap(texts)}
    manifest = checkpoint(namespace, store)
    assert sum(manifest.chunks.values()) < 1.3 * len(pickle.dumps(texts))
    revived = revive(manifest, store)[0]["x"]
    assert list(revived) == texts and len(set(map(id, revived))) == distinct


@pytest.mark.parametrize("view", ["a", "a.T", "a[::-1, ::2]", "a[:, 1]", "a.reshape(50, 2, 2).transpose(1, 2, 0)"])
def test_an_array_of_any_layout_and_content(short, store, view):
    code = f"""
    import numpy as np
    class Text(str): pass
    odd = [None, float('nan'), -0.0, 0.0, 1, True, 2**70, b'b', 'é\\ud800', Text('t'), np.str_('n'), bytearray(b'a')]
    a = np.array([*odd, 'x' * 70_000, *map(str, range(175)), *odd], object).reshape(50, 4)
    x = {view}
    told = [(type(one), repr(one)) for one in x.flat], x.shape
    """
    check = "assert ([(type(one), repr(one)) for one in x.flat], x.shape) == told and a[2, 3] is a[49, 3] is odd[-1]"
    check_survives(store, code, check)


def test_an_unchanged_array_is_not_encoded_again_unless_its_chunks_have_gone(short, store, monkeypatch):
    namespace = {"x": np.array([f"é{n}" for n in range(100)], object)}
    size = sys.getsizeof(namespace["x"][5])
    first = checkpoint(namespace, store)
    assert sys.getsizeof(namespace["x"][5]) == size  # pickle would leave its UTF-8 in it
    with monkeypatch.context() as patch:
        patch.delattr(marshal, "dumps")
        assert checkpoint(namespace, store).same_content(first)
    store.keep_only([])
    assert checkpoint(again(namespace, store), store).same_content(first)


def test_a_new_string_at_the_address_of_an_old_one_is_seen(short, store):
    namespace = {"x": (array := np.array([f"old{n:03}" for n in range(100)], object))}
    checkpoint(namespace, store)
    for n in range(100):
        array[n] = None
        array[n] = f"new{n:03}"
    assert list(again(namespace, store)["x"]) == list(array)


def test_a_deleted_array_frees_its_items(short, store):
    text = f"only here {random.random()}"
    count = sys.getrefcount(text)
    namespace = {"x": np.array([text, *range(100), []], object)}
    checkpoint(namespace, store)
    array = weakref.ref(namespace.pop("x"))
    gc.collect()
    assert array() is None and sys.getrefcount(text) == count


@pytest.mark.parametrize(
    "make", ["[{'id': n, 'name': str(n)} for n in r]", "np.array([f'{n:150}' for n in r], object)"]
)
def test_they_need_little_memory_and_travel_though_a_set_up_cell_made_them(store, tmp_path, monkeypatch, make):
    for module in (containers, object_arrays):
        monkeypatch.setattr(module, "PIECE_ITEMS", 2048)
    tracemalloc.start()
    try:
        namespace = {"x": eval(make, {"np": np, "r": range(60_000)})}
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        manifest = save(namespace, namespace, store, tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 1.25 * size
    finally:
        tracemalloc.stop()
    assert pieces(manifest) > 10 and not _worth_remaking(manifest)


def test_they_go_to_a_box_that_shares_nothing_and_outlast_it(laptop, host):
    kernel = laptop.kernel()
    kernel.run("import numpy as np\nrows = [{'id': n, 'name': str(n)} for n in range(30_000)]\nfirst = rows[0]")
    kernel.run("texts = np.array([f'é{n}' for n in range(30_000)], object)")
    kernel.run(f"%gpu attach {host.target}\n%gpu checkpoint")
    kernel.run("rows[20_000]['name'] = texts[20_000] = 'changed'\n%gpu sleep")
    host.wipe()
    seen = kernel.value("first is rows[0], rows[20_000]['name'], texts[20_000], texts[-1], len(rows)")
    assert seen == (True, "changed", "changed", "é29999", 30_000)
