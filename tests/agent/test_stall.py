import time

from jupyter_gpuext.agent import stall


def test_a_save_gives_way_to_a_cell_only_once_it_has_proved_dear(monkeypatch):
    cpu_s = 100.0
    monkeypatch.setattr(time, "process_time", lambda: cpu_s)
    monkeypatch.setattr(stall, "_CHECK_S", 600)
    with stall.breaking_stalls(lambda: True) as should_abandon:
        cpu_s += stall.CHEAP_S / 2
        assert not should_abandon()
        cpu_s += stall.CHEAP_S
        assert should_abandon()
