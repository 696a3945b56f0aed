"""A folder's set-up script needs consent before it runs on a machine of the user's own."""

from __future__ import annotations

import hashlib

from ...home import Home
from ...model.errors import needs_consent
from ...model.targets import parse_target
from ...model.text import printable
from ...settings import FOLDER_FILE, read_file
from ...system import private_dir
from ..state.events import Reporter
from ..state.records import Setup


async def confirm_folder_script(setup: Setup, home: Home, report: Reporter) -> None:
    """Once for each folder and script. The folder may be a stranger's."""
    script = setup.settings.get("setup", "")
    is_the_users = "setup" in setup.flags or script == read_file(home.config_file).get("setup")
    agreed = home.state / "agreed-scripts" / hashlib.sha256(f"{setup.folder!a} {script!a}".encode()).hexdigest()
    if not script.strip() or is_the_users or parse_target(setup.target).wish or agreed.exists():
        return
    text = printable(f"{FOLDER_FILE} has a script to run as you on {setup.target}:\n{script}\n")
    if not await report.confirm(f"{text}Run it?"):
        raise needs_consent(text, "Add --yes to run it, or --setup '' to go without.")
    private_dir(agreed.parent)
    agreed.touch()
