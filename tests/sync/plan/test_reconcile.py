import pytest

from jupyter_gpuext.protocol.entries import DIRECTORY, FILE, Entry, Snapshot
from jupyter_gpuext.sync.plan.reconcile import conflict_name, reconcile
from jupyter_gpuext.sync.rounds.planner import Protected


def tree(text):
    """`a=1 d/` is a file `a` that holds 1, and a folder `d`. Every tree also has a file that never changes."""
    words = ["anchor=0", *text.split()]
    return {w.rstrip("/").partition("=")[0]: DIRECTORY if w.endswith("/") else Entry(FILE, w[-1], 1) for w in words}


def words(changes):
    return " ".join(
        f"-{path}" if new is None else f"{path}/" if new == DIRECTORY else f"{path}={new.content}"
        for path, _, new, _ in changes
    )


# agreed, laptop, box -> pushed, pulled, conflicts
CASES = {
    "nothing changed": ("a=1", "a=1", "a=1", "", "", []),
    "new on each side": ("", "a=1", "b=1", "a=1", "b=1", []),
    "edited on the laptop": ("a=1", "a=2", "a=1", "a=2", "", []),
    "edited on the box": ("a=1", "a=1", "a=2", "", "a=2", []),
    "the same edit on both": ("a=1", "a=2", "a=2", "", "", []),
    "different edits": ("a=1", "a=2", "a=3", "", "", ["a"]),
    "made on both": ("", "a=2", "a=3", "", "", ["a"]),
    "deleted on each side": ("a=1 b=1", "b=1", "a=1", "-a", "-b", []),
    "an edit beats a deletion": ("a=1 b=1", "a=2", "b=2", "a=2", "b=2", []),
    "a folder deleted whole": ("d/ d/a=1", "", "d/ d/a=1", "-d -d/a", "", []),
    "a deleted folder with a new file stays": ("d/ d/a=1", "", "d/ d/a=1 d/b=1", "-d/a", "d/ d/b=1", []),
    "a folder becomes a file": ("d/ d/a=1", "d=1", "d/ d/a=1", "d=1 -d/a", "", []),
    "a folder becomes a file, and gains one": ("d/", "d=1", "d/ d/b=1", "", "", ["d"]),
    "a file here, a folder there": ("", "d=1", "d/ d/b=1", "", "", ["d"]),
    "the box edits a protected file": ("safe=1", "safe=1", "safe=2", "", "", ["safe"]),
    "the box makes a protected file": ("", "", "SAFE=2", "", "", ["SAFE"]),
    "the box deletes a protected file": ("safe=1", "safe=1", "", "safe=1", "", []),
    "the laptop edits a protected file": ("safe=1", "safe=2", "safe=1", "safe=2", "", []),
}


@pytest.mark.parametrize(("agreed", "laptop", "box", "push", "pull", "conflicts"), CASES.values(), ids=CASES)
def test_the_decision(agreed, laptop, box, push, pull, conflicts):
    plan = reconcile(tree(agreed), Snapshot(tree(laptop), {}), Snapshot(tree(box), {}), Protected(["safe"]))
    assert (words(plan.push), words(plan.pull), plan.conflicts) == (push, pull, conflicts)


def test_an_empty_side_has_deleted_nothing():
    full, empty = Snapshot(tree("a=1"), {}), Snapshot({}, {})
    onto_box, onto_laptop = reconcile(tree("a=1"), full, empty), reconcile(tree("a=1"), empty, full)
    assert (words(onto_box.push), onto_box.pull) == ("a=1 anchor=0", [])
    assert (words(onto_laptop.pull), onto_laptop.push) == ("a=1 anchor=0", [])


def test_what_cannot_be_read_is_left_alone():
    plan = reconcile(tree("d/ d/a=1"), Snapshot(tree("d/"), {"d": "denied"}), Snapshot(tree("d/ d/a=1 d/b=1 c=1"), {}))
    assert (plan.push, words(plan.pull), plan.blocked) == ([], "c=1", {"d/b": "denied"})


def test_conflict_names():
    assert conflict_name("d.x/a.txt", "box", ()) == "d.x/a.conflict-box.txt"
    assert conflict_name(".rc", "box", {".rc.conflict-box"}) == ".rc.conflict-box-2"
