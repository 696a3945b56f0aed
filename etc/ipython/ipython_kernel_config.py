"""From jupyter-gpuext: lets a restarted kernel find the session of its notebook."""

import contextlib
import os

import platformdirs
from traitlets.config import Application

with contextlib.suppress(OSError):
    # `Home.ties`, spelled out so that nothing of the package is imported while no notebook is attached.
    state = os.path.expanduser(os.environ.get("GPUEXT_HOME") or platformdirs.user_state_dir("gpuext", appauthor=False))
    is_wanted = os.listdir(os.path.join(state, "ties")) and Application.initialized()
    # As a setting, such as `extra_extensions`, this would replace the user's own list or be replaced by it.
    if is_wanted and hasattr(Application.instance(), "default_extensions"):
        Application.instance().default_extensions.append("jupyter_gpuext.notebook.kernel_start")
