"""What a simulated cloud has to rent, in no vendor's terms."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple


class Gpu(NamedTuple):
    product: str  # as the driver prints it
    gb: int
    mib: int  # as the driver counts it, often less than the nominal size
    capability: str
    vendor: str = "nvidia"


GPUS = {
    "A100-40GB": Gpu("NVIDIA A100-SXM4-40GB", 40, 40960, "8.0"),
    "A100-80GB": Gpu("NVIDIA A100-SXM4-80GB", 80, 81920, "8.0"),
    "H100": Gpu("NVIDIA H100 80GB HBM3", 80, 81559, "9.0"),
    "A10": Gpu("NVIDIA A10", 24, 23028, "8.6"),
    "A10G": Gpu("NVIDIA A10G", 24, 23028, "8.6"),
    "L4": Gpu("NVIDIA L4", 24, 23034, "8.9"),
    "L40": Gpu("NVIDIA L40", 48, 46068, "8.9"),
    "L40S": Gpu("NVIDIA L40S", 48, 46068, "8.9"),
    "RTX4090": Gpu("NVIDIA GeForce RTX 4090", 24, 24564, "8.9"),
    "A6000": Gpu("NVIDIA RTX A6000", 48, 49140, "8.6"),
    "V100": Gpu("Tesla V100-SXM2-16GB", 16, 16384, "7.0"),
    "RTX5090": Gpu("NVIDIA GeForce RTX 5090", 32, 32607, "12.0"),
    "T4": Gpu("Tesla T4", 16, 15360, "7.5"),
    "T4G": Gpu("NVIDIA T4G", 16, 15360, "7.5"),
    "GH200": Gpu("NVIDIA GH200 480GB", 96, 97871, "9.0"),
    "MI300X": Gpu("AMD Instinct MI300X", 192, 196592, "", "amd"),
}
#: The image cannot be pulled; the host leaves the key's file open to all; it loses the first key that it is given.
AT_VAST = ("bad_image", "bad_modes", "loses_key")


def gpu_named(name):
    return GPUS.get(name) or Gpu(name, 32, 32768, "9.0")


@dataclass(eq=False)
class Stock:
    """Any field may be changed later. Renting does not use it up."""

    gpu: str
    price: str  # USD an hour for the whole machine, without disk
    count: int = 1
    spot: bool = False
    region: str | None = None
    reliability: float = 0.99
    secure: bool = True  # in a data centre
    verified: bool = True
    ram_gb: int | None = None
    cpus: int | None = None
    net_mbit: int = 1000
    cuda: str = "12.8"
    disk_gb: int = 1000  # the most that can be rented, or the size where it is fixed
    disk_price: str = "0"  # USD per GB-month
    transfer_price: str = "0"  # USD per GB
    name: str | None = None  # the vendor's name for the machine type, if not the usual one
    cloud: str | None = None  # whose machine Shadeform resells
    flags: str = ""  # in the catalog
    machine: int | None = None  # at Vast, where several offers are of one computer
    direct_ports: int = 100  # at Vast

    #: Listed, but not to be had. "late": the create is accepted and fails afterwards, where a cloud does that.
    gone: bool | str = False
    #: "never" or "refuses_key". At Vast also one of `AT_VAST`.
    boot: str | None = None
    #: What the box's tools report instead: gpu, count, cuda, driver ("broken"), disk_gb (free).
    really: dict = field(default_factory=dict)

    def __post_init__(self):
        self.ram_gb = self.ram_gb or 64 * self.count
        self.cpus = self.cpus or 8 * self.count
        if self.boot not in (None, "never", "refuses_key", *AT_VAST):
            raise ValueError(f"no such boot fault: {self.boot}")
        if unknown := set(self.really) - {"gpu", "count", "cuda", "driver", "disk_gb"}:
            raise ValueError(f"a box does not report {sorted(unknown)}")

    @property
    def card(self):
        return gpu_named(self.gpu)

    @property
    def model(self):
        """The GPU's name without its memory size."""
        return "A100" if self.gpu.startswith("A100-") else self.gpu

    @property
    def is_arm(self):
        return self.gpu in ("GH200", "T4G")

    @property
    def usd(self):
        return float(self.price)

    @property
    def cents(self):
        return round(Decimal(self.price) * 100)


def obtainable(stocks):
    """The first that is really there, or else the first, or else None."""
    return min(stocks, key=lambda stock: bool(stock.gone), default=None)
