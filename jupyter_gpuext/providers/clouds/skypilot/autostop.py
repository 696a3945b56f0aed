"""Runs on a box, in the Python that SkyPilot put there: its own autostop, at the moment that the guard chooses."""

import os
import sys

from sky import provision
from sky.skylet import autostop_lib, events
from sky.utils import cluster_utils, yaml_utils

if sys.argv[1] == "check":
    config = yaml_utils.read_yaml(os.path.expanduser(cluster_utils.SKY_CLUSTER_YAML_REMOTE_PATH))
    name = config["cluster_name"]
    if not provision.query_instances(cluster_utils.get_provider_name(config), name, name, config["provider"]):
        sys.exit("the box is not listed")
else:
    at_once = autostop_lib.AutostopWaitFor.NONE
    events.StopEvent()._stop_cluster(autostop_lib.AutostopConfig(0, 0, "cloudvmray", at_once, sys.argv[1] == "destroy"))
