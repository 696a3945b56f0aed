"""Who gets a warning that nobody was waiting for."""

import contextlib
import contextvars

import pytest

from jupyter_gpuext.hub.state.events import Caller, Events, Reporter, current_caller
from jupyter_gpuext.model.errors import Refused


@pytest.mark.parametrize(
    ("is_streaming", "fails", "is_shown"),
    [(True, False, True), (True, True, True), (False, False, True), (False, True, False)],
)
def test_a_command_takes_the_next_cells_warning_only_if_it_can_show_it(is_streaming, fails, is_shown):
    report = Reporter(Events(), "session")
    report.warn("The box is gone.")
    caller = Caller(is_streaming=is_streaming)

    def command():
        current_caller.set(caller)
        with contextlib.suppress(Refused), report.to_caller():
            if fails:
                raise Refused("No.")

    contextvars.copy_context().run(command)
    assert caller.warnings == ["The box is gone."] * is_shown
    assert report.take_unread() == ["The box is gone."] * (not is_shown)
