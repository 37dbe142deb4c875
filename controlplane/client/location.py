"""Where the plane is when the caller does not say."""

import os
import stat
from hashlib import blake2b
from pathlib import Path
from urllib.parse import quote

from controlplane.client.errors import NoPlaneError
from controlplane.store import DEFAULT_PLANE, Store

MAX_SOCKET_PATH_BYTES = 100
"""A Unix socket's path must fit in 104 bytes on macOS and 108 on Linux."""


def tidegate_home() -> Path:
    """The folder for Tidegate's state on this machine. It may not exist yet."""
    if given := os.environ.get("TIDEGATE_HOME"):
        return Path(given).expanduser().absolute()
    from platformdirs import user_state_path

    return user_state_path("tidegate")


def plane_name(given: str | None = None) -> str:
    return given or os.environ.get("TIDEGATE_PLANE") or DEFAULT_PLANE


def configured_url(given: str | None = None) -> str | None:
    """The server that the user chose, if any."""
    return given or os.environ.get("TIDEGATE_REDIS_URL") or None


def redis_url(given: str | None = None) -> str:
    """The server that the user chose, or else the embedded one."""
    if url := configured_url(given):
        return url
    home = tidegate_home()
    socket = embedded_socket(home)
    if not (is_private(socket.parent) and socket.exists()):
        raise NoPlaneError(
            f"no plane is running under {home}; start one with `tidegate up FILE`, "
            "or name a Redis server with --redis or TIDEGATE_REDIS_URL"
        )
    return socket_url(socket)


def find_store(url: str | None = None, plane: str | None = None) -> Store:
    return Store(redis_url(url), plane_name(plane))


def embedded_socket(home: Path) -> Path:
    """The same for every start, so that clients reconnect by themselves."""
    socket = home.resolve() / "redis" / "redis.sock"
    if len(bytes(socket)) <= MAX_SOCKET_PATH_BYTES:
        return socket
    # Not TMPDIR, which may be just as long, and may differ from one shell to the next.
    digest = blake2b(bytes(socket), digest_size=8).hexdigest()
    return Path("/tmp", f"tidegate-{os.getuid()}-{digest}", "redis.sock")


def socket_url(socket: Path) -> str:
    return f"unix://{quote(str(socket))}"


def is_private(folder: Path) -> bool:
    """Whether this user alone can enter it, so that nobody else can pose as the server."""
    try:
        found = folder.stat()
    except OSError:
        return False
    return found.st_uid == os.getuid() and stat.S_IMODE(found.st_mode) & 0o077 == 0
