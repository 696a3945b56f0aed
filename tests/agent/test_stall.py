import signal
import sys
import threading
import time

from jupyter_gpuext.agent.kernel import stall


def test_a_save_gives_way_to_a_cell_only_once_it_has_proved_dear(monkeypatch):
    cpu_s = 100.0
    monkeypatch.setattr(time, "process_time", lambda: cpu_s)
    monkeypatch.setattr(stall, "_CHECK_S", 600)
    with stall.breaking_stalls(lambda: True) as should_abandon:
        cpu_s += stall.CHEAP_S / 2
        assert not should_abandon()
        cpu_s += stall.CHEAP_S
        assert should_abandon()


def test_a_signal_that_is_handled_as_a_save_ends_leaves_no_watcher_to_kill_the_kernel(monkeypatch):
    def signal_at_exit(frame, event, _):
        if frame.f_code.co_name == "__exit__":
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(stall, "_CHECK_S", 600)
    before = signal.getsignal(signal.SIGINT)
    with stall.breaking_stalls(lambda: True):
        sys.setprofile(signal_at_exit)
    assert sys.getprofile() is None and signal.getsignal(signal.SIGINT) is before
    assert "gpuext-stall" not in [thread.name for thread in threading.enumerate()]
