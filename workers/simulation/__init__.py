"""Runs the real reconciler on virtual time against a simulated cloud and Ray."""

from workers.simulation.loading import load_scenario, parse_scenario
from workers.simulation.outcome import simulate
from workers.simulation.summary import render

__all__ = ["load_scenario", "parse_scenario", "render", "simulate"]
