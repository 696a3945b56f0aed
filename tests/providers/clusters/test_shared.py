"""Sessions that share one job, or one pod."""

import pytest

from jupyter_gpuext.system import box_processes
from tests.support.waiting import gate, mark, until

from .test_kubernetes import UID, only_pod
from .test_slurm import JOB, job_of

pytestmark = pytest.mark.slow
ENVIRON = "__import__('os').environ"


def test_a_second_session_joins_the_job_and_keeps_it_after_the_first(laptop, queue, on_slurm, tmp_path):
    a = laptop.attached(f"{on_slurm} --gpus a100:2 --secret TOKEN", notebook="a.ipynb", TOKEN="only-for-a")
    b = laptop.kernel("b.ipynb")
    assert "with no wait in the queue" in b.run(f"%gpu attach {on_slurm} --gpus a100:2 --dry-run").stderr
    b.run("%gpu attach --with a")
    a.run("own = 'a'")
    b.run("own = 'b'")
    first, boxes = job_of(queue), [kernel.value(f"{ENVIRON}['GPUEXT_BOX']") for kernel in (a, b)]
    seen = f"own, {JOB}, {ENVIRON}['CUDA_VISIBLE_DEVICES'], {ENVIRON}.get('SLURM_STEP_ID'), 'TOKEN' in {ENVIRON}"
    assert b.value(seen) == ("b", first, "0,1", None, False)

    a.run("%gpu sleep")
    assert b.value(f"own, {JOB}") == ("b", first) and a.value(seen) == ("a", first, "0,1", None, True)

    queue.run(f"scancel {first}")
    until(lambda: {one.state for one in laptop.client.sessions()} == {"asleep"})
    assert b.value(f"own, {JOB}") == ("b", second := job_of(queue)) and a.value(f"own, {JOB}") == ("a", second)

    b.run("%gpu down")
    cell = a.start(mark(tmp_path / "began") + gate(tmp_path / "go") + "own = 'late'; print('at night')")
    until((tmp_path / "began").exists)
    assert job_of(queue) == second
    laptop.cli("set", "a", "--idle", "5s")
    (hub := laptop.hub).suspend()
    try:
        (tmp_path / "go").touch()
        until(lambda: not queue.ours())
    finally:
        hub.resume()
    assert a.finish(cell).stdout == "at night\n"
    laptop.cli("set", "a", "--idle", "1h")
    assert a.value("own") == "late"
    a.run("%gpu down")
    assert (queue.ours(), queue.sshd.folders()) == ({}, [])
    until(lambda: not any(map(box_processes, boxes)))


@pytest.mark.parametrize("has_claim", [False, True])
def test_a_second_session_joins_the_pod_and_keeps_it_after_the_first(
    laptop, with_node, namespace, on_k8s, tmp_path, has_claim
):
    (disk := tmp_path / "disk").mkdir()
    namespace.add_claim("data", disk)
    namespace.limit_gpus(1)
    a = laptop.attached(on_k8s + " --volume data" * has_claim, notebook="a.ipynb")
    b = laptop.attached("--with a", notebook="b.ipynb")
    a.run("own = 'a'")
    b.run("own = 'b'")
    first = only_pod(namespace)["metadata"]["name"]
    a.run("%gpu sleep")
    assert (b.value(f"own, {UID}"), a.value(f"own, {UID}")) == (("b", first), ("a", first))

    namespace.evict(first)
    until(lambda: {one.state for one in laptop.client.sessions()} == {"asleep"})
    assert a.value("own") == "a"
    second = only_pod(namespace)["metadata"]["name"]
    assert b.value(f"own, {UID}") == ("b", second)
    a.run("%gpu down")
    assert b.value(f"own, {UID}") == ("b", second)
    b.run("%gpu down")
    assert (namespace.pods(), list(disk.glob(".gpuext/gpuext-*"))) == ({}, [])
