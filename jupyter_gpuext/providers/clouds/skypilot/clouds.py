"""The clouds that are reached through SkyPilot. A test checks `spot` and `can_stop` against its tables."""

from __future__ import annotations

from dataclasses import replace

from ....model.capabilities import Capabilities
from .provider import SkyPilotProvider

#: SkyPilot takes no boot script of ours, and needs the account's credentials on a box to end it from there.
_VM = Capabilities("vm", boot_script=False, self_release="account key")
_FULL = replace(_VM, spot=True, can_stop=True, stop_keeps_disk="on-demand")
#: The cloud gives the machine an identity, so that no credentials leave the laptop.
_WITH_IDENTITY = replace(_FULL, self_release="instance key", notice_s=30)


class Gcp(SkyPilotProvider):
    """Google Cloud."""

    name = "gcp"
    title = "Google Cloud"
    capabilities = _WITH_IDENTITY
    credentials = (".config/gcloud",)
    key_page = "https://console.cloud.google.com (sign in with `gcloud auth application-default login`)"


class Azure(SkyPilotProvider):
    """Microsoft Azure."""

    name = "azure"
    title = "Azure"
    capabilities = _WITH_IDENTITY
    credentials = (".azure",)
    key_page = "https://portal.azure.com (sign in with `az login`)"


class Oci(SkyPilotProvider):
    """Oracle Cloud."""

    name = "oci"
    title = "Oracle Cloud"
    capabilities = _FULL
    credentials = (".oci",)
    key_page = "https://cloud.oracle.com (save it in ~/.oci/config)"


class Nebius(SkyPilotProvider):
    """Nebius AI Cloud."""

    name = "nebius"
    title = "Nebius"
    capabilities = _FULL
    credentials = (".nebius",)
    key_page = "https://console.nebius.com (save it in ~/.nebius)"


class Cudo(SkyPilotProvider):
    """Cudo Compute."""

    name = "cudo"
    title = "CUDO Compute"
    capabilities = _VM
    credentials = (".config/cudo",)
    key_page = "https://compute.cudo.org (save it with `cudoctl init`)"


class DigitalOcean(SkyPilotProvider):
    """DigitalOcean, where a stopped droplet is billed in full, so that none is stopped."""

    name = "digitalocean"
    title = "DigitalOcean"
    capabilities = _VM
    sky_name = "do"
    credentials = (".config/doctl", "Library/Application Support/doctl")
    key_page = "https://cloud.digitalocean.com (save it with `doctl auth init`)"


class Fluidstack(SkyPilotProvider):
    """Fluidstack's GPU cloud."""

    name = "fluidstack"
    title = "Fluidstack"
    capabilities = _VM
    credentials = (".fluidstack",)
    key_page = "https://dashboard.fluidstack.io (save it in ~/.fluidstack/api_key)"
    url_constant = "sky.provision.fluidstack.fluidstack_utils:ENDPOINT"
