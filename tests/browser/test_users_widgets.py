"""The user's own widgets in real JupyterLab, from the laptop to one box, to the next, and home again."""

import pytest
from playwright.sync_api import expect

from .lab import Server, press

COUNTER = """
import os, ipywidgets as w
label, clicks = w.Label('no click'), []
def count(button):
    clicks.append(1)
    label.value = f"click {len(clicks)} on the {'box' if '.gpuext' in os.getcwd() else 'laptop'}"
def show():
    button = w.Button(description='Count')
    button.on_click(count)
    display(w.HBox([button, label]))
show()
"""
INTERACT = "w.interact(lambda word='a': print('twice:', word * 2));"


@pytest.mark.timeout(600)
def test_widgets_on_the_page_work_without_being_displayed_again(laptop, host, open_tab):
    server = Server(laptop)
    cells = (COUNTER, f"%gpu attach {host.target}", INTERACT, "%gpu sleep", "%gpu wake", "%gpu detach")
    server.write("widgets.ipynb", *cells)
    tab = open_tab(server, "lab/tree/widgets.ipynb")
    tab.until_kernel_is_idle()

    def use(clicked, word):
        press(counter, "Count")
        expect(counter).to_contain_text(clicked)
        controls.get_by_role("textbox").fill(word)
        expect(controls).to_contain_text(f"twice: {word * 2}")

    counter = tab.run(0, "no click")
    press(counter, "Count")
    expect(counter).to_contain_text("click 1 on the laptop")
    tab.run(1)
    controls = tab.run(2, "twice: aa")
    use("click 2 on the box", "b")
    tab.run(3)
    host.wipe()
    tab.run(4)
    use("click 3 on the box", "c")
    tab.run(5)
    use("click 4 on the laptop", "d")
