"""Traces and logs. Metrics are in `metrics`, which only long-running roles pay to import."""

from controlplane.telemetry.flow import demand_trace, engine_tracer
from controlplane.telemetry.logs import setup_logging
from controlplane.telemetry.tracing import current_trace, setup_tracing, span, trace_url

__all__ = [
    "current_trace",
    "demand_trace",
    "engine_tracer",
    "setup_telemetry",
    "setup_tracing",
    "span",
    "trace_url",
]


def setup_telemetry(role: str, *, narrating: bool = False) -> None:
    """Sets up a role's logs and traces from the environment. Call it once, at the start."""
    setup_logging(role, narrating=narrating)
    setup_tracing(role)
