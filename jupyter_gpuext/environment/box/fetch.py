"""On a box: download one `data` entry. It runs as a script, in an environment of uv's with the client that it needs."""

from __future__ import annotations

import importlib
import json
import os
import shutil
import sys
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit


def from_web(url: str, target: Path) -> None:
    request = urllib.request.Request(url, headers={"User-Agent": "jupyter-gpuext"})
    with urllib.request.urlopen(request, timeout=60) as reply, open(target, "wb") as file:
        shutil.copyfileobj(reply, file, 1 << 20)
        if reply.length:
            raise OSError(f"the download ended {reply.length} bytes early")


def from_hub(url: str, target: Path) -> None:
    """`hf://[datasets/]OWNER/NAME[@REVISION][/PATH]`."""
    from huggingface_hub import snapshot_download

    parts = url.removeprefix("hf://").strip("/").split("/")
    if parts[0] == "buckets":
        return from_hub_bucket("/".join(parts[1:3]), "/".join(parts[3:]), target)
    kind = parts.pop(0).removesuffix("s") if parts[0] in ("datasets", "models", "spaces") else "model"
    (repository, _, revision) = "/".join(parts[:2]).partition("@")
    inner = "/".join(parts[2:])
    whole = target.with_name(f"{target.name}.repository")
    only = [inner, f"{inner}/*"] if inner else None
    snapshot_download(repository, repo_type=kind, revision=revision or None, local_dir=whole, allow_patterns=only)
    # The library's note on each file begins with its commit. With that, a checkpoint can pin what came from here.
    commits = {note.read_text().partition("\n")[0] for note in whole.glob(".cache/huggingface/download/**/*.metadata")}
    if len(commits) == 1:
        print(json.dumps([f"{kind}s/".removeprefix("models/") + repository, inner, *commits]))
    shutil.rmtree(whole / ".cache", ignore_errors=True)
    if not (whole / inner).exists():
        raise OSError(f"{repository} has no {inner}")
    (whole / inner).rename(target)
    shutil.rmtree(whole, ignore_errors=True)
    return None


def from_hub_bucket(bucket: str, inner: str, target: Path) -> None:
    """`hf://buckets/OWNER/NAME[/PATH]`. Its list goes by the start of a name, and not by folder."""
    from huggingface_hub import download_bucket_files, list_bucket_tree

    wanted = []
    for one in list_bucket_tree(bucket, inner or None, recursive=True):
        if one.type == "file" and (not inner or f"{one.path}/".startswith(f"{inner}/")):
            path = target / one.path.removeprefix(inner).lstrip("/")
            if not path.resolve().is_relative_to(target.resolve()):
                raise OSError(f"the name {one.path!r} leads out of the folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            wanted.append((one, path))
    if not wanted:
        raise OSError("there is nothing at that address")
    download_bucket_files(bucket, wanted, raise_on_missing_files=True)


def from_bucket(url: str, target: Path) -> None:
    """One object, or all under a prefix. Without keys it is read as public, and no metadata service is asked."""
    from concurrent.futures import ThreadPoolExecutor

    stores = importlib.import_module("obstore.store")
    parts = urlsplit(url)
    environ = os.environ
    key = parts.path.strip("/")
    if parts.scheme == "gs":
        account = environ.get("GOOGLE_SERVICE_ACCOUNT_KEY")
        store = stores.GCSStore(
            parts.netloc, **({"service_account_key": account} if account else {"skip_signature": True})
        )
    else:
        endpoint = environ.get("AWS_ENDPOINT_URL", "")
        region = {} if endpoint or "AWS_REGION" in environ else {"region": _region_of(parts.netloc)}
        options = {"allow_http": endpoint.startswith("http:")}
        store = stores.S3Store(
            parts.netloc, skip_signature="AWS_ACCESS_KEY_ID" not in environ, client_options=options, **region
        )

    def download(name: str, path: Path) -> None:
        if not path.resolve().is_relative_to(target.resolve()):
            raise OSError(f"the name {name!r} leads out of the folder")
        chunks = store.get(name).stream(min_chunk_size=1 << 20)
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "wb") as file:
            file.writelines(chunks)

    if key and not url.endswith("/"):
        try:
            return download(key, target)
        except FileNotFoundError:
            pass
    names = [item["path"] for page in store.list(key or None) for item in page]
    files = set(names) - {name.rpartition("/")[0] for name in names} - {key}  # consoles store a folder as an object
    if not files:
        raise OSError("there is nothing at that address")
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda name: download(name, target / name.removeprefix(key).lstrip("/")), files))
    return None


def _region_of(bucket: str) -> str:
    try:
        reply = urllib.request.urlopen(
            urllib.request.Request(f"https://s3.amazonaws.com/{bucket}", method="HEAD"), timeout=30
        )
    except urllib.error.HTTPError as error:  # a refusal names it too
        reply = error
    return str(reply.headers.get("x-amz-bucket-region") or "us-east-1")


if __name__ == "__main__":
    address = sys.stdin.read().strip()
    place = Path(sys.argv[1])
    try:
        {"hf": from_hub, "s3": from_bucket, "gs": from_bucket}.get(urlsplit(address).scheme, from_web)(address, place)
    except Exception as problem:
        sys.exit(" ".join(str(problem).split())[:300] or type(problem).__name__)
