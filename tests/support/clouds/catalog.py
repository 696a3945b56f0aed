"""The gpuhunt price catalog, in its v3 layout: a version and a zipped CSV file for each provider."""

import csv
import io
import zipfile
from datetime import datetime, timezone

from .api.listener import Refusal, Reply
from .api.service import Service, route

COLUMNS = (
    *("instance_name", "location", "price", "cpu", "memory", "gpu_count", "gpu_name", "gpu_memory", "spot"),
    *("disk_size", "gpu_vendor", "flags", "cpu_arch", "provider_data"),
)
#: The providers that have a file, each with a location in its own style.
LOCATIONS = {
    "aws": "us-east-1",
    "azure": "eastus",
    "cloudrift": "us-east-nc-nr-1",
    "gcp": "us-central1-a",
    "lambdalabs": "us-east-1",
    "nebius": "eu-north1",
    "oci": "us-ashburn-1",
    "runpod": "US-KS-2",
    "verda": "FIN-01",
}


def catalog_row(stock, instance_name):
    return {
        "instance_name": instance_name,
        "location": stock.region,
        "price": stock.usd,
        "cpu": stock.cpus,
        "memory": float(stock.ram_gb),
        "gpu_count": stock.count,
        "gpu_name": stock.model.replace(" ", ""),
        "gpu_memory": float(stock.card.gb),
        "spot": stock.spot,
        "disk_size": "",
        "gpu_vendor": stock.card.vendor,
        "flags": stock.flags,
        "cpu_arch": "x86",
        "provider_data": "{}",
    }


class Catalog(Service):
    """Every request is the operation "offers". A file's version changes whenever its rows do."""

    name = "catalog"

    def __init__(self, clouds):
        self.date = datetime.now(timezone.utc).date()  # the one that versions carry
        self._clouds = clouds
        self._stocks = {provider: [] for provider in LOCATIONS}
        self._raw_rows = {provider: [] for provider in LOCATIONS}
        self._archives = {provider: [] for provider in LOCATIONS}
        self._files, self._published = {}, {}
        super().__init__()

    def add(self, provider, stock):
        provider = _file_name(provider)
        stock.region = stock.region or LOCATIONS[provider]
        stock.flags = stock.flags or ("oci-spot" if provider == "oci" and stock.spot else "")
        self._stocks[provider].append(stock)
        return stock

    def add_raw(self, provider, content):
        """Adds rows, each a dict by column, a list or a line of text.

        Bytes replace everything: the archive if they begin with "PK", or else the CSV file inside it.
        """
        if isinstance(content, bytes):
            self._files[_file_name(provider)] = content
        else:
            self._raw_rows[_file_name(provider)] += content

    def refusals(self):
        return {"rate_limit": self.error(503, "SlowDown"), "error": self.error(500, "InternalError")}

    def error(self, status, message):
        return Refusal(status, f"<Error><Code>{message}</Code></Error>".encode(), {"Content-Type": "application/xml"})

    @route("GET", "/v3/{provider}/version", "offers")
    def version(self, request, provider):
        return Reply(200, f"{[*self._versions(provider)][-1]}\n".encode(), {"Content-Type": "text/plain"})

    @route("GET", "/v3/{provider}/{version}/catalog.zip", "offers")
    def archive(self, request, provider, version):
        versions = self._versions(provider)
        versions["latest"] = self._archives[provider][-1]
        if version not in versions:
            raise self.error(404, "NoSuchKey")
        return Reply(200, versions[version], {"Content-Type": "application/zip"})

    def _versions(self, provider):
        if provider not in LOCATIONS:
            raise self.error(404, "NoSuchKey")
        rows = self._clouds[provider].catalog_rows() if provider in self._clouds else []
        rows += [catalog_row(each, each.name or f"{each.gpu}-x{each.count}".lower()) for each in self._stocks[provider]]
        content = self._files.get(provider, sorted(rows, key=lambda row: row["price"]) + self._raw_rows[provider])
        if content != self._published.get(provider):
            self._published[provider] = content
            self._archives[provider].append(_zipped(provider, content if isinstance(content, bytes) else _csv(content)))
        return {f"{self.date:%Y%m%d}-{run}": archive for run, archive in enumerate(self._archives[provider], 1)}


def _file_name(provider):
    return "lambdalabs" if provider == "lambda" else provider


def _csv(rows):
    writer = csv.writer(text := io.StringIO())
    for row in (COLUMNS, *rows):
        if isinstance(row, str):
            text.write(row + "\r\n")
        else:
            writer.writerow([row.get(column, "") for column in COLUMNS] if isinstance(row, dict) else row)
    return text.getvalue().encode()


def _zipped(provider, data):
    if data.startswith(b"PK"):
        return data
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(f"{provider}.csv", data)
    return buffer.getvalue()
