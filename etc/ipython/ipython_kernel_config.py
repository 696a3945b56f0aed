"""From jupyter-gpuext: lets a restarted kernel find the session of its notebook."""

from traitlets.config import Application

# As a setting, such as `extra_extensions`, this would replace the user's own list or be replaced by it.
if Application.initialized() and hasattr(Application.instance(), "default_extensions"):
    Application.instance().default_extensions.append("jupyter_gpuext.notebook.kernel_start")
