"""Commands that run until they are stopped."""

import gc
from pathlib import Path
from typing import Annotated

import typer

from tidegate.cli.moments import parse_duration
from tidegate.cli.options import Plane, Redis, UnusedPlane, UnusedRedis, flag, positive

Health = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        envvar="TIDEGATE_HEALTH",
        help="Serve /healthz, /readyz and /metrics at this address.",
    ),
]
Listen = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        envvar="TIDEGATE_WEB_LISTEN",
        help="Serve the web page at this address. The default is 127.0.0.1:8470.",
    ),
]

RetainDays = Annotated[
    float,
    typer.Option(
        metavar="DAYS",
        parser=lambda text: parse_duration(text, "--retain-days", DAY_S) / DAY_S,
        callback=positive,
        help="Keep history for at most this many days, or for a time such as 36h.",
    ),
]
RetainEvents = Annotated[
    int,
    typer.Option(
        metavar="COUNT",
        min=1,
        help="Keep about this many events in full detail. Decisions and commands last longer.",
    ),
]
RetainMb = Annotated[
    float | None,
    typer.Option(
        metavar="MEGABYTES",
        callback=positive,
        help="Let old decisions and commands take at most this much of Redis's memory. "
        "By default they take what it has room for.",
    ),
]

RETAIN_DAYS = 7.0
RETAIN_EVENTS = 100_000
DAY_S = 86_400

run = typer.Typer(help="Run one part of Tidegate as a process of its own. `up` runs them all.")


def demo(redis: UnusedRedis = None, plane: UnusedPlane = None) -> None:
    """Scale a real local Ray cluster up and down, and clean up afterwards."""
    from tidegate.demo import run_demo

    run_demo()


def up(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FILE...",
            help="The cluster files to apply. Without any, it carries on with those of last time.",
        ),
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="The address of Ray's head, if you give one cluster."
        ),
    ] = None,
    listen: Listen = None,
    no_web: Annotated[bool, flag("--no-web", help="Do not serve the web page.")] = False,
    retain_days: RetainDays = RETAIN_DAYS,
    retain_events: RetainEvents = RETAIN_EVENTS,
    retain_mb: RetainMb = None,
    health: Health = None,
    redis: Redis = None,
    plane: Plane = None,
) -> None:
    """Run all of Tidegate in one process, and scale the clusters in these files."""
    from tidegate.cli.lifetime import stopping_cleanly

    with stopping_cleanly():
        from tidegate.cli.files import load
        from tidegate.cli.whole_plane import run_whole_plane
        from tidegate.reconciler import Retention

        run_whole_plane(
            load(files or [], ray_address),
            redis,
            plane,
            Retention(retain_days * DAY_S, retain_events, retain_mb),
            listen=listen,
            web=not no_web,
            health=health,
        )


@run.command()
def reconciler(
    retain_days: RetainDays = RETAIN_DAYS,
    retain_events: RetainEvents = RETAIN_EVENTS,
    retain_mb: RetainMb = None,
    health: Health = None,
    redis: Redis = None,
    plane: Plane = None,
) -> None:
    """Decide which nodes to launch and terminate. If several run, one leads and the rest wait."""
    from tidegate.cli.lifetime import run_role, stopping_cleanly

    with stopping_cleanly():
        from tidegate.reconciler import Retention, run_reconciler

        retention = Retention(retain_days * DAY_S, retain_events, retain_mb)
        run_role("reconciler", redis, plane, health, lambda c: run_reconciler(c.store, retention))


@run.command()
def adapter(
    cluster: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Serve only this cluster. Repeat it for more clusters."),
    ] = None,
    health: Health = None,
    redis: Redis = None,
    plane: Plane = None,
) -> None:
    """Call the providers to launch and terminate nodes. Run it where their credentials are."""
    from tidegate.cli.lifetime import run_role, stopping_cleanly

    with stopping_cleanly():
        from controlplane.client.location import tidegate_home
        from tidegate.adapter import run_adapter

        home, only = tidegate_home(), cluster or None
        run_role("adapter", redis, plane, health, lambda c: run_adapter(c.store, home, only))


@run.command()
def head(
    clusters: Annotated[
        list[str] | None,
        typer.Argument(metavar="CLUSTER...", help="The clusters to read. The default is all."),
    ] = None,
    health: Health = None,
    redis: Redis = None,
    plane: Plane = None,
) -> None:
    """Run the bridge, which reads each Ray head's waiting work and nodes, and drains nodes."""
    from tidegate.cli.lifetime import run_role, stopping_cleanly

    with stopping_cleanly():
        from tidegate.bridge import run_bridges

        run_role("head", redis, plane, health, lambda client: run_bridges(client, clusters or None))


@run.command()
def web(
    listen: Listen = None, health: Health = None, redis: Redis = None, plane: Plane = None
) -> None:
    """Serve the web page, which shows the clusters and changes nothing."""
    from tidegate.cli.lifetime import run_role, stopping_cleanly

    with stopping_cleanly():
        from tidegate.cli import GC_THRESHOLD
        from tidegate.cli.output import say
        from tidegate.cli.page import bind_page
        from tidegate.web import run_web

        # Python's default would walk a large plane's state again and again as it is read.
        gc.set_threshold(GC_THRESHOLD)
        listener = bind_page(listen)
        say(f"Page: {listener.url}")
        run_role("web", redis, plane, health, lambda client: run_web(client, listener))


@run.command()
def discovery(
    namespace: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Look in this namespace. Repeat it for more."),
    ] = None,
    selector: Annotated[
        str, typer.Option(metavar="LABELS", help="Take only RayClusters with these labels.")
    ] = "",
    health: Health = None,
    redis: Redis = None,
    plane: Plane = None,
) -> None:
    """Find the RayClusters in a Kubernetes cluster, and scale them as they come and go."""
    from tidegate.cli.lifetime import run_role, stopping_cleanly

    with stopping_cleanly():
        from tidegate.discovery import run_discovery

        places = namespace or []
        run_role("discovery", redis, plane, health, lambda c: run_discovery(c, places, selector))


@run.command()
def sidecar(
    cluster: Annotated[
        str, typer.Option(metavar="NAME", envvar="RAY_CLUSTER_NAME", help="The RayCluster.")
    ],
    namespace: Annotated[
        str, typer.Option(metavar="NAME", envvar="RAY_CLUSTER_NAMESPACE", help="Its namespace.")
    ],
    listen: Listen = None,
    health: Health = None,
    redis: Redis = None,
    plane: Plane = None,
) -> None:
    """Run all of Tidegate inside a RayCluster's head pod, and scale that one cluster."""
    from tidegate.cli.lifetime import stopping_cleanly

    with stopping_cleanly():
        from controlplane.config import Loaded
        from tidegate.cli.whole_plane import run_whole_plane
        from tidegate.reconciler import Retention
        from tidegate.sidecar import RETAIN_MB, OwnCluster

        own = OwnCluster(namespace, cluster)
        run_whole_plane(
            Loaded([own.config]),
            redis,
            plane,
            Retention(RETAIN_DAYS * DAY_S, RETAIN_EVENTS, RETAIN_MB),
            listen=listen,
            web=True,
            health=health,
            plane_id=own.plane_id,
            follow=own.follow,
        )
