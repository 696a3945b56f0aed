"""GPU names, targets, filters and the ranking."""

import random
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jupyter_gpuext.model.errors import GpuextError
from jupyter_gpuext.model.filters import Filters, is_in, narrow, why_none
from jupyter_gpuext.model.gpus import MODELS, TABLE, identify, nearest
from jupyter_gpuext.model.offers import Offer, Payload, hyperscaler_prices, rank, saving
from jupyter_gpuext.model.targets import parse_target

SPELLINGS = [
    # Vast
    ("RTX 4090", 24564 / 1024, "RTX4090 24GB"),
    ("RTX 4090", 49140 / 1024, "RTX4090 48GB"),
    ("RTX_4090D", 24, "RTX4090D 24GB"),
    ("RTX 4080S", 16, "RTX4080S 16GB"),
    ("RTX 3090 Ti", 24, "RTX3090Ti 24GB"),
    ("RTX A6000", 49140 / 1024, "A6000 48GB"),
    ("RTX 6000Ada", 48, "RTX6000Ada 48GB"),
    ("RTX PRO 6000 WS", 95.6, "RTXPRO6000 96GB"),
    ("RTX PRO 6000 S", 95.6, "RTXPRO6000 96GB"),
    ("Q RTX 8000", 45, "RTX8000 48GB"),
    ("Tesla T4", 15, "T4 16GB"),
    ("A100 PCIE", 40, "A100 PCIe 40GB"),
    ("A100 SXM4", 80, "A100 SXM 80GB"),
    ("A100X", 80, "A100 80GB"),
    ("H100 NVL", 93.6, "H100 NVL 94GB"),
    ("H200 NVL", 140.4, "H200 NVL 141GB"),
    # RunPod, and the driver itself
    ("NVIDIA GeForce RTX 5090", 32, "RTX5090 32GB"),
    ("NVIDIA RTX 6000 Ada Generation", 48, "RTX6000Ada 48GB"),
    ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 96, "RTXPRO6000 96GB"),
    ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 96, "RTXPRO6000 96GB"),
    ("NVIDIA A100 80GB PCIe", None, "A100 PCIe 80GB"),
    ("NVIDIA A100-SXM4-40GB", None, "A100 SXM 40GB"),
    ("NVIDIA H100 80GB HBM3", 80, "H100 SXM 80GB"),
    ("NVIDIA B300 SXM6 AC", 288, "B300 SXM 288GB"),
    ("NVIDIA GH200 480GB", 95.6, "GH200 96GB"),
    ("NVIDIA A10-24Q", 24, "A10 24GB"),
    ("Tesla V100-SXM2-16GB", 16, "V100 SXM 16GB"),
    ("AMD Instinct MI300X OAM", 192, "MI300X 192GB"),
    # Lambda, Paperspace, Thunder, Shadeform and the catalog
    ("H100 (80 GB SXM5)", 80, "H100 SXM 80GB"),
    ("RTX 6000 (24 GB)", 24, "RTX6000 24GB"),
    ("Tesla V100 (16 GB)", 16, "V100 16GB"),
    ("A100-80G", None, "A100 80GB"),
    ("V100-32G", None, "V100 32GB"),
    ("a100xl", None, "A100 80GB"),
    ("A100_80G", 80, "A100 80GB"),
    ("H100NVL", 94, "H100 NVL 94GB"),
    ("RTX6000", 48, "RTX6000Ada 48GB"),
    ("A10G", 22.35, "A10G 24GB"),
    ("n300", 24, "n300 24GB"),
    # Not in the table
    ("NVIDIA RTX PRO 6000 Blackwell Server Edition MIG 1g.24gb", 24, None),
    ("RTX A1000", 8, None),
    ("Gaudi2", 96, None),
]


@pytest.mark.parametrize(("name", "memory", "meant"), SPELLINGS)
def test_a_providers_spelling(name, memory, meant):
    assert str(identify(name, memory)) == (meant or f"{name} {memory}GB")


def wish(text):
    return parse_target(text).wish


@pytest.mark.parametrize(
    ("typed", "meant"), [("a100 80", "A100-80GB"), ("A100-40", "A100-40GB"), ("h100 sxm 80", "H100-SXM-80GB")]
)
def test_a_size_needs_no_unit(typed, meant):
    assert wish(typed) == wish(meant)


def test_each_model_matches_itself_and_no_other():
    for name in MODELS:
        for typed in (name, name.lower(), name.upper()):
            assert {gpu.name for gpu in TABLE if wish(typed).admits(gpu)} == {name}


@pytest.mark.parametrize(
    ("typed", "meant"),
    {
        "rtx4090": "RTX4090",
        "RTX 4090": "RTX4090",
        "4090": "RTX4090",
        "nvidia a100 80 gb": "A100-80GB",
        "a100-80g": "A100-80GB",
        "h100-sxm:8": "H100-SXM:8",
        "8xH100": "H100:8",
        "H100x8": "H100:8",
        "A100:1": "A100",
        "a100, l40s": "A100,L40S",
        "24gb": "24GB",
        "A10,80GB:2": "A10,80GB:2",
        "Gaudi-2": "GAUDI2",
    }.items(),
)
def test_a_users_spelling(typed, meant):
    assert str(parse_target(typed)) == meant == str(parse_target(meant))


@given(st.text("aAhHlLxX0148GB :,-+()", max_size=12))
def test_any_target_is_refused_or_reads_back_as_itself(text):
    try:
        target = parse_target(text)
    except GpuextError:
        return
    assert parse_target(str(target)) == target


@pytest.mark.parametrize("form", ["", "-SXM", "-SXM4", "-PCIe", "-NVL"])
def test_every_row_of_the_table_reads_back(form):
    for gpu in TABLE:
        meant = f"{gpu.name}{form.rstrip('4')}-{gpu.memory_gb}GB"
        assert str(parse_target(f"{gpu.name}{form}-{gpu.memory_gb}GB")) == meant


def test_memory_and_form_narrow_a_wish():
    small, large = identify("A100 PCIE", 40), identify("A100 SXM4", 80)
    for typed, fits in {"A100": [small, large], "A100-80GB": [large], "A100-PCIe": [small], "41GB": [large]}.items():
        assert list(filter(wish(typed).admits, [small, large])) == fits
    assert not wish("24GB").admits(identify("MI300X"))
    assert wish("gaudi2").admits(identify("Gaudi 2", 96))
    assert nearest("A1000")[0] == nearest("A1OO")[0] == "A100" and "RTX4090" in nearest("rtx4900")


@pytest.mark.parametrize(
    ("wanted", "inside", "outside"),
    [
        ("us", ["us-east-1", "US-KS-2", "Texas, US", "southcentralus", "eastus2"], ["Russia, RU", "australia-east"]),
        ("eu", ["EU-RO-1", "europe-central-1", "Poland, PL", "westeurope", "EUR-IS-1"], ["US-DE-1", "Texas, US", ""]),
        ("us", ["desmoines-usa-1"], ["north-america"]),
        ("eu", ["frankfurt-germany-1", "oslo-norway-1"], ["montreal-canada-2"]),
        ("de", ["Hesse, DE", "EU-DE-1", "frankfurt-germany-1"], ["US-DE-1"]),
        ("us-ca", ["US-CA-2"], ["CA-MTL-1"]),
        ("us-east-1", ["us-east-1"], ["us-east-10", "us-east-2"]),
    ],
)
def test_regions_match_by_whole_words(wanted, inside, outside):
    assert [region for region in inside + outside if is_in(region, (wanted,))] == inside


def offer(price, gpu="A100", provider="vast", count=1, **fields):
    return Offer(provider, Decimal(price), price, identify(gpu), count, **fields)


def test_the_ranking():
    best_first = [
        offer("0.90"),
        offer("0.90", as_of=1.0),
        offer("0.90", spot=True),
        offer("1.00"),
        offer("0.80", transfer_cost=Decimal("0.50")),
    ]
    shuffled = random.Random(1).sample(best_first, 5)
    assert rank(shuffled, "price", 10) == best_first
    assert rank(shuffled, "price", 1, hours=Decimal(100)) == best_first[-1:]
    by_value = [offer("2.00", "H100 SXM"), offer("1.80", count=2), offer("0.30", "T4"), offer("0.01", "Gaudi2")]
    assert rank(by_value[::-1], "value", 10) == by_value


def test_the_time_and_the_charge_for_loading_a_box_count():
    slow, fast = offer("1.00", net_mbit=200), offer("1.10", net_mbit=5000)
    charging = offer("1.02", net_mbit=5000, price_per_gb_in=Decimal("0.01"))
    offers, model = [slow, charging, fast], Payload(download_bytes=40 * 10**9)
    assert (model.set_up_s(slow), model.set_up_s(fast)) == (2000, 80)
    assert rank(offers, "price", 3) == [charging, slow, fast]
    assert rank(offers, "price", 3, payload=model) == [fast, charging, slow]
    assert rank(offers, "price", 3, hours=Decimal(100), payload=model) == [slow, charging, fast]
    behind_the_laptop = Payload(laptop_bytes=40 * 10**9, laptop_bytes_per_s=5e6)
    assert rank([fast, slow], "price", 2, payload=behind_the_laptop) == [slow, fast]


def test_the_saving_is_for_as_many_gpus_on_demand():
    rivals = [offer("32", provider="aws", count=8), offer("5", provider="gcp"), offer("1", provider="gcp", spot=True)]
    (against,) = hyperscaler_prices([*rivals, offer("0.5")]).values()
    assert (against, saving(offer("2", count=2), against)) == (rivals[0], Decimal("0.75"))


def test_the_filter_that_emptied_the_list_is_named():
    offers = [offer("0.90", secure=False), offer("1.20"), offer("0.40", spot=True)]
    rules = Filters(1, secure=True, max_price=Decimal(1)).rules()
    assert not narrow(offers, rules)
    assert str(why_none("A100", offers[1:2], rules)) == (
        "No offer for A100 passes --max-price 1.00. Without it, the cheapest is A100 40GB on vast at 1.20 USD an hour. "
        "Raise it."
    )
    assert "passes --secure. Without it, the cheapest is A100 40GB on vast at 0.90" in str(
        why_none("A100", offers, rules)
    )
    assert "Add --spot" in str(why_none("A100", offers[2:], rules))
    assert "passes --secure and --max-price 1.00." in str(why_none("A100", [offer("3", secure=False)], rules))


def test_minimums_that_hold_only_where_reported():
    silent = [offer("1")]
    assert narrow(silent, Filters(min_reliability=0.99, min_net=500, min_cuda=13, disk=500).rules())
    assert not narrow(silent, Filters(min_ram=1).rules()) and not narrow(silent, Filters(min_cpus=1).rules())
