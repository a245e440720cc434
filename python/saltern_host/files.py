"""The backends of the file server that saltern does not have itself, such as `minionfs` and `s3fs`."""

import os
import time
from typing import Any, NoReturn

import salt.utils.atomicfile
import salt.utils.hashutils
import salt.utils.stringutils

from .site import Data, Site

USUAL_INTERVAL = 60
# The master reads no larger template.
MAX_COPY = 16 << 20


def hosted_file(site: Site, command: str, backends: list[str], load: Data) -> Any:
    """Returns None if none of `backends` has the file."""
    servers = loaded(site, backends)
    found = site.file_server.find_file(load["path"], load["saltenv"], back=backends)
    if not found.get("path"):
        return None

    backend = found["back"]
    if command == "find":
        return found
    if command == "chunk":
        return servers[f"{backend}.serve_file"](load, found)
    if command == "copy":
        return copy(site, load, found)
    digest = servers[f"{backend}.file_hash"](load, found)
    return digest if command == "hash" else [digest, found.get("stat")]


def hosted_list(site: Site, command: str, backends: list[str], load: Data) -> list[str]:
    servers = loaded(site, backends)
    functions = [servers[name] for backend in backends if (name := f"{backend}.{command}") in servers]
    arguments = [] if command == "envs" else [load]
    return [item for function in functions for item in function(*arguments)]


def hosted_links(site: Site, command: str, backends: list[str], load: Data) -> Data | None:
    servers = loaded(site, backends)
    for backend in reversed(backends):
        if f"{backend}.{command}" in servers:
            links = servers[f"{backend}.{command}"](load)
            return {link: target for link, target in links.items() if link.startswith(load["prefix"])}
    return None


def update_files(site: Site, backend: str) -> NoReturn:
    """Has a backend fetch its files, as often as its setting says."""
    servers = loaded(site, [backend])
    interval = site.opts.get(f"{backend}_update_interval", USUAL_INTERVAL)
    while True:
        if f"{backend}.update" in servers:
            servers[f"{backend}.update"]()
        time.sleep(max(interval, 1))


def loaded(site: Site, backends: list[str]) -> Any:
    """Salt would pass over a backend that does not load, and serve a later one's file in its place."""
    servers = site.file_server.servers
    for backend in backends:
        if f"{backend}.envs" not in servers:
            raise LookupError(f"cannot load the file server backend `{backend}`")
    return servers


def copy(site: Site, load: Data, found: Data) -> str:
    """Puts the file on the disk, and returns its path."""
    serve = site.file_server.servers[f"{found['back']}.serve_file"]
    content = b""
    while chunk := serve({**load, "loc": len(content)}, found)["data"]:
        content += salt.utils.stringutils.to_bytes(chunk)
        if len(content) > MAX_COPY:
            raise ValueError(f"{load['path']} is larger than {MAX_COPY >> 20} MiB")

    name = salt.utils.hashutils.sha256_digest(f"{load['saltenv']} {load['path']}")
    path = os.path.join(site.opts["cachedir"], "saltern", "hosted", name, os.path.basename(load["path"]))
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    with salt.utils.atomicfile.atomic_open(path, "wb") as file:
        file.write(content)
    return path
