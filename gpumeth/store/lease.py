"""The write lease of a store, which expires when its holder dies on any host.

Some cluster file systems have no locks across hosts, and S3 has none. Each holder therefore
creates the next numbered file, and rewrites it periodically as a heartbeat.
"""

import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from gpumeth.errors import GpumethError
from gpumeth.store.backends import (
    create_directory,
    create_exclusive,
    list_directory,
    overwrite_file,
    remove_path,
)
from gpumeth.store.schema import INTERNAL_DIRECTORY
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

_HEARTBEAT_INTERVAL_SECONDS = 3.0
_LEASE_TTL_SECONDS = 45.0
_ACQUIRE_TIMEOUT_SECONDS = 60.0
_POLL_INTERVAL_SECONDS = 0.1
_FILE_BYTES = 512
_RELEASED_CONTENT = b"free".ljust(_FILE_BYTES)


def _get_pid_namespace() -> str:
    """Return an id of the scope in which PIDs are unique. Each container has its own."""
    if not (namespace_path := Path("/proc/self/ns/pid")).exists():
        return uuid.uuid4().hex
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot_id} {namespace_path.stat().st_ino}"


def _parse_holder(content: bytes) -> dict[str, Any]:
    with suppress(ValueError, TypeError):  # read while it was being written
        return dict(json.loads(content))
    return {}


def _is_dead_local_process(holder: dict[str, Any]) -> bool:
    if holder.get("space") != _get_pid_namespace():
        return False
    try:
        return psutil.Process(holder["process"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Lease:
    def __init__(self, store_path: Path) -> None:
        self._store_path, self._directory = store_path, store_path / INTERNAL_DIRECTORY / "leases"
        self._holder = {"host": socket.gethostname(), "process": os.getpid()}
        self._holder["space"] = _get_pid_namespace()
        self._released = threading.Event()
        self._heartbeat_thread = threading.Thread(target=self._send_heartbeats, daemon=True)
        self.generation = 0

    def _get_path(self, generation: int) -> Path:
        return self._directory / str(generation)

    def _list_generations(self) -> list[int]:
        return [int(file.name) for file in list_directory(self._directory) if file.name.isdecimal()]

    def _build_content(self) -> bytes:
        return json.dumps(self._holder | {"beat": uuid.uuid4().hex}).encode().ljust(_FILE_BYTES)

    def _try_acquire(self, generation: int) -> bool:
        try:
            create_exclusive(self._get_path(generation), self._build_content())
        except FileExistsError:
            return False
        self.generation = generation
        if not self.is_held:  # a later holder had already deleted this generation's file
            return False
        for old_generation in set(self._list_generations()) - {generation}:
            remove_path(self._get_path(old_generation))
        return True

    def __enter__(self) -> "Lease":
        create_directory(self._directory)
        start_time = last_change_time = time.monotonic()
        last_state: tuple[int, bytes] | None = None
        while True:
            generation, content = max(self._list_generations(), default=0), b""
            with suppress(FileNotFoundError):
                path = self._get_path(generation)
                content = path.read_bytes() if generation else _RELEASED_CONTENT
            # Heartbeats are timed by the local clock, because hosts' clocks differ.
            holder, now = _parse_holder(content), time.monotonic()
            is_first_poll = last_state is None
            if last_state != (generation, content):
                last_state, last_change_time = (generation, content), now
            is_expired = (
                content == _RELEASED_CONTENT
                or _is_dead_local_process(holder)
                or now - last_change_time > _LEASE_TTL_SECONDS
            )
            if is_expired and self._try_acquire(generation + 1):
                self._heartbeat_thread.start()
                return self
            holder_text = " It is process {process} on {host}.".format(**holder) if holder else ""
            if is_first_poll:
                log.warning(
                    f"Waiting for another command that has locked {self._store_path}.{holder_text}"
                )
            if last_change_time - start_time > _ACQUIRE_TIMEOUT_SECONDS:
                raise GpumethError(
                    f"Another command is writing to {self._store_path}.{holder_text} "
                    "Rerun after it exits."
                )
            time.sleep(_POLL_INTERVAL_SECONDS)

    def _send_heartbeats(self) -> None:
        while not self._released.wait(_HEARTBEAT_INTERVAL_SECONDS):
            with suppress(Exception):  # S3 network errors are not subclasses of OSError
                overwrite_file(self._get_path(self.generation), self._build_content())

    @property
    def is_held(self) -> bool:
        return max(self._list_generations(), default=0) == self.generation

    def check_ownership(self) -> None:
        if not self.is_held:
            raise GpumethError(
                f"The write lease on {self._store_path} expired (no heartbeat for "
                f"{_LEASE_TTL_SECONDS:.0f} s) and another process acquired it. The store is "
                "consistent. Rerun after that process exits."
            )

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._heartbeat_thread.join()
        with suppress(OSError):  # the lease then expires
            overwrite_file(self._get_path(self.generation), _RELEASED_CONTENT)
