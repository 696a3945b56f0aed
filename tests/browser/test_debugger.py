"""JupyterLab's own debugger, with the cells on a box that shares no file with the laptop."""

import re

import pytest
from playwright.sync_api import expect

from .lab import Server

LIBRARY = "def double(n):\n    twice = 2 * n\n    return twice\n"
CALLS = "import library, os\nfirst = 21\nsecond = library.double(first)\nprint(second, 'on', os.environ['GPUEXT_BOX'])"


class Debugging:
    def __init__(self, tab):
        self.page = page = tab.page
        self.frames = page.locator(".jp-DebuggerCallstack-body li")
        self.variables = page.locator(".jp-DebuggerVariables-body:visible")
        self.breakpoints = page.locator(".jp-DebuggerBreakpoint")
        self.line = page.locator(".jp-DebuggerEditor-highlight:visible")

    def switch_on(self):
        button = self.page.locator(".jp-DebuggerBugButton:visible")
        button.click()
        expect(button).to_have_attribute("aria-pressed", "true")

    def break_at(self, editor, line):
        """The gutter has no element for a line without a breakpoint."""
        gutter = editor.locator("div.cm-breakpoint-gutter")
        expect(gutter).to_be_visible()
        across, down = gutter.bounding_box(), editor.locator(".cm-line").nth(line - 1).bounding_box()
        self.page.mouse.click(across["x"] + across["width"] / 2, down["y"] + down["height"] / 2)

    def press(self, command):
        self.page.locator(f".jp-DebuggerSidebar [data-command='debugger:{command}']").click()


@pytest.mark.timeout(600)
def test_breakpoints_steps_and_variables_before_and_after_a_sleep(laptop, host, open_tab):
    (laptop.folder / "library.py").write_text(LIBRARY)
    server = Server(laptop)
    server.write("bug.ipynb", f"%gpu attach {host.target}", CALLS)
    tab = open_tab(server, "lab/tree/bug.ipynb")
    tab.until_kernel_is_idle()
    tab.run(0, "Attached")
    debugging = Debugging(tab)
    debugging.switch_on()
    debugging.break_at(tab.cell(1), 3)
    expect(debugging.breakpoints).to_have_count(1)

    output = tab.start(1)
    expect(debugging.line.first).to_have_text("second = library.double(first)")
    expect(debugging.variables).to_contain_text(re.compile("first.*21"))
    debugging.press("stepIn")
    expect(debugging.frames).to_have_text([re.compile("double.*library.py:2"), re.compile("<module>")])
    expect(debugging.line.filter(has_text="twice = 2 * n").first).to_be_visible()
    debugging.press("next")
    expect(debugging.variables).to_contain_text(re.compile("twice.*42"))
    tab.page.screenshot(path=laptop.root / "paused.png")
    debugging.press("continue")
    expect(debugging.frames).to_have_count(0)
    tab.page.get_by_role("tab", name="bug.ipynb").click()
    expect(output).to_contain_text("42 on ssh")

    laptop.cli("sleep")
    host.wipe()
    tab.start(1)
    expect(debugging.frames).to_have_text([re.compile("<module>.*:3")])
    debugging.press("continue")
    expect(output).to_contain_text(re.compile("Woke on.*42 on ssh", re.DOTALL))
