"""Reads a Redis URL: one server, a Unix socket, Sentinels or the nodes of a Cluster."""

from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote, urlsplit

from controlplane.store.errors import BadLocationError

Topology = Literal["server", "sentinel", "cluster"]
Endpoint = tuple[str, int]

_SCHEMES: dict[str, Topology] = {
    "redis": "server",
    "rediss": "server",
    "unix": "server",
    "redis+sentinel": "sentinel",
    "rediss+sentinel": "sentinel",
    "redis+cluster": "cluster",
    "rediss+cluster": "cluster",
}
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_password", "ssl_cert_reqs")
_OPTIONS = (
    *("db", "username", "password", "min_replicas", "sentinel_username", "sentinel_password"),
    *(*_TLS_OPTIONS, "ssl_check_hostname"),
)


@dataclass(frozen=True)
class Address:
    shown: str
    """The URL without its account and options, for messages."""
    topology: Topology
    endpoints: tuple[Endpoint, ...]
    socket_path: str | None
    service: str
    """The name under which the Sentinels know the primary."""
    min_replicas: int
    """How many replicas must hold a launch's claim, even if fewer are connected."""
    account: dict[str, Any] = field(repr=False)
    sentinel_account: dict[str, Any] = field(repr=False)
    tls: dict[str, Any] | None = field(repr=False)


def parse_address(url: str) -> Address:
    """No error repeats any part of the URL, since a misplaced password could be anywhere in it."""
    try:
        return _parse(url)
    except BadLocationError:
        raise
    except ValueError:
        raise _bad("has a host, port, database or option that cannot be read") from None


def _bad(problem: str) -> BadLocationError:
    return BadLocationError(
        f"the Redis URL {problem}; write it like redis://user:password@host:6379/0, "
        "with any of / ? # @ in the password percent-encoded"
    )


def _parse(url: str) -> Address:
    parts = urlsplit(url)
    if parts.scheme not in _SCHEMES:
        raise _bad("must start with one of " + ", ".join(f"{name}://" for name in _SCHEMES))
    options = dict(parse_qsl(parts.query))
    # What follows a ? in a password reads as an option without a value.
    named = dict(parse_qsl(parts.query, keep_blank_values=True))
    if parts.fragment or not set(named) <= set(_OPTIONS):
        raise _bad("has an unknown option (known: " + ", ".join(_OPTIONS) + ")")
    topology, is_socket = _SCHEMES[parts.scheme], parts.scheme == "unix"
    hosts = parts.netloc.rpartition("@")[2]
    if "@" in parts.path and (hosts or not is_socket):
        raise _bad("has an @ after its host")
    service, database = "", "" if is_socket else parts.path.strip("/")
    if topology == "sentinel":
        service, _, database = database.partition("/")
        if not service:
            raise _bad("lacks the primary's name, as in redis+sentinel://host:26379/mymaster")
    if is_socket and (hosts or not parts.path):
        raise _bad("needs an absolute path, as in unix:///run/redis.sock")
    port = 26379 if topology == "sentinel" else 6379
    return Address(
        shown=f"{parts.scheme}://{hosts}{parts.path}",
        topology=topology,
        endpoints=() if is_socket else tuple(_endpoint(host, port) for host in hosts.split(",")),
        socket_path=unquote(parts.path) if is_socket else None,
        service=unquote(service),
        # A primary that Sentinel has replaced has no replicas, and must not let a claim pass.
        min_replicas=int(options.get("min_replicas", topology == "sentinel")),
        account={
            "username": unquote(parts.username or "") or options.get("username"),
            "password": unquote(parts.password or "") or options.get("password"),
            "db": int(options.get("db", database or 0)),
        },
        sentinel_account={
            "username": options.get("sentinel_username"),
            "password": options.get("sentinel_password"),
        },
        tls=_tls(options, enabled=parts.scheme.startswith("rediss")),
    )


def _endpoint(host: str, default_port: int) -> Endpoint:
    parts = urlsplit(f"//{host}")
    return parts.hostname or "localhost", parts.port or default_port


def _tls(options: dict[str, str], *, enabled: bool) -> dict[str, Any] | None:
    if not enabled:
        if any(name.startswith("ssl_") for name in options):
            raise _bad("has TLS options, so it must start with rediss")
        return None
    if options.get("ssl_cert_reqs", "required") not in ("none", "optional", "required"):
        raise _bad("must set ssl_cert_reqs to none, optional or required")
    check = options.get("ssl_check_hostname", "true").lower() not in ("false", "no", "0")
    files = {name: options[name] for name in _TLS_OPTIONS if name in options}
    return {**files, "ssl_check_hostname": check}
