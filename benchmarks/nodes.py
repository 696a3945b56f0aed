"""A group of four beside one box, on the simulated AWS, whose API and SSH servers are both 50 ms away."""

import logging
import sys

from tests.support.clouds import Clouds, Stock
from tests.support.laptop import BIN

from .measure import medians, new_laptop, ratio, timed

ROUND_TRIP_S = 0.05


def nodes():
    logging.getLogger("asyncio").setLevel(logging.ERROR)  # the proxies write to boxes that have just been released
    with new_laptop() as laptop, Clouds(laptop.root / "clouds") as clouds:
        aws = clouds["aws"]
        aws.stock(Stock("H100", "2.00"))
        aws.delay_s, aws.box_environ, boot = ROUND_TRIP_S, {"PATH": f"{BIN}:/usr/bin:/bin"}, aws.boot

        def boot_far_away(instance):
            instance.box.link.round_trip_s = ROUND_TRIP_S
            boot(instance)

        aws.boot = boot_far_away
        laptop.env |= clouds.urls | aws.key_env
        for number in range(100):
            (laptop.folder / f"{number}.txt").write_text(str(number) * 1000)
        kernel = laptop.kernel()

        def ready(count):
            attach = f"%gpu attach H100 --provider aws --env {sys.executable} --nodes {count}\npass"
            seconds = timed(lambda: kernel.run(attach))
            kernel.run("%gpu down")
            return seconds

        ready(1)  # starts the hub and the simulator
        four, one = medians(5, lambda: ready(4), lambda: ready(1))
        yield ratio("`attach --nodes 4` and a first cell, 50 ms round trip (peer: one node)", four, one, 2)
