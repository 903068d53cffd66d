"""The text that accompanies a map. It is plain text, and the page inserts it as such."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from cpcore.datatypes.report import Agent
from cpcore.plot.explorer.player import Player
from cpcore.plot.explorer.scene_player import create_fault
from cpcore.plot.explorer.view import View
from cpcore.study.loop import Outcome
from cpcore.study.metrics.cells import compute_metrics
from cpcore.utils.validation import FloatArray
from cpcore.world.faults import PHANTOM_ID, explain_undetected_fault

SIMULATION_SCORES = {
    "recall": ("occupied_recall", "{:.2f}"),
    "precision": ("occupied_precision", "{:.2f}"),
    "coverage": ("coverage", "{:.0%}"),
    "pose error": ("pose_rmse", "{:.2f} m"),
}
RECORDING_SCORES = {
    "grid recall": ("grid_recall", "{:.2f}"),
    "grid precision": ("grid_precision", "{:.2f}"),
}


def format_scores(player: Player, outcome: Outcome) -> dict[str, str]:
    """Return one frame's scores as a sweep defines them, with the coverage of received reports."""
    if not player.has_ground_truth:
        fused = outcome.fused
        return {"reports": str(len(fused.reports)), "objects": str(sum(fused.objects.scores > 0.5))}
    values, truth = compute_metrics(outcome.compute_counts()), outcome.truth
    received = [each for each in truth.visibilities if each.agent in outcome.fused.poses]
    if len(received) < len(truth.visibilities):
        values["coverage"] = replace(truth, visibilities=received).seen.mean()
    scores = SIMULATION_SCORES if player.is_simulated else RECORDING_SCORES
    return {
        name: "–" if math.isnan(values[key]) else template.format(values[key])
        for name, (key, template) in scores.items()
    }


def describe_experiment(player: Player, view: View) -> str:
    count = len(player.agents)
    parts = [f"{view.time:.1f} s", f"{count} agent{'s' * (count != 1)}"]
    parts += [f"GNSS σ {view.noise:g} m"] * player.is_simulated + ["realistic"] * view.realistic
    parts += [f"latency {view.latency:g} s"] * (view.latency > 0)
    parts += [f"loss {view.loss:.0%}"] * (view.loss > 0)
    return ", ".join(parts + [f"fault: {view.fault}"] * (view.fault is not None))


def format_agent_label(player: Player, view: View, agent: Agent) -> str:
    """Return an agent's number, name and role. The maps, flags and explanations all use this."""
    name = str(agent)
    name = name if len(name) <= 16 else f"{name[:7]}…{name[-8:]}"
    name = f"id {name}" if name.isdigit() else name
    if agent not in player.agents:
        return name
    number = player.agents.index(agent) + 1
    roles = ["ego"] * (number == 1) + ["faulty"] * bool(view.fault and number == view.faulty)
    return " ".join([f"{number}: {name}", *(f"({role})" for role in roles)])


def get_phantom_boxes(outcome: Outcome) -> FloatArray:
    """Return the boxes that an injected fault invented, as they were reported."""
    reports = [report for report in outcome.fused.reports if report.object_ids is not None]
    return np.vstack([np.empty((0, 5)), *(r.objects[r.object_ids == PHANTOM_ID] for r in reports)])


def list_notices(player: Player, view: View, outcome: Outcome) -> list[str]:
    """Return the reasons why the maps may not show what the controls request."""
    count, grid, notices = len(player.agents), outcome.fused.grid, []
    if count < view.agents:
        notices.append(f"Agents available now: {count} of {view.agents}.")
    if missing := [agent for agent in player.agents if agent not in outcome.fused.poses]:
        labels = [format_agent_label(player, view, agent) for agent in missing]
        names = "; ".join(labels) if len(labels) <= 8 else f"{len(labels)} agents"
        notices.append(f"The ego has no current report from {names}.")
    if view.fault is not None and view.faulty > count:
        notices.append(f"There is no agent {view.faulty} to have the fault.")
    elif view.fault == "invent" and not grid.contains(get_phantom_boxes(outcome)).any():
        notices.append("No invented car is on the grid. Play on, or select another agent.")
    if view.layer == "agent" and view.viewer > count:
        notices.append(f"There is no agent {view.viewer} to show.")
    if view.layer == "errors" and not player.has_ground_truth:
        notices.append("Errors need ground truth: pass a scene as labels.")
    return notices


def describe_outcome(player: Player, view: View, outcome: Outcome) -> dict[str, Any]:
    """Return the title, scores, flags and cell explanation of one map."""
    fused = outcome.fused
    agents = {*fused.poses, *(flag.agent for flag in fused.flags)}
    labels = {agent: f"Agent {format_agent_label(player, view, agent)}" for agent in agents}
    flags = [f"{labels[flag.agent]} – {flag.kind}: {flag.reason}." for flag in fused.flags]
    return {
        "title": outcome.fusion,
        "scores": format_scores(player, outcome),
        "flags": flags + _explain_missing_flag(player, view, outcome),
        "explanation": _explain_cell(player, view, outcome, labels),
    }


def _explain_missing_flag(player: Player, view: View, outcome: Outcome) -> list[str]:
    """Return a line on why the faulty agent is not flagged, if that is the case."""
    if view.fault is None or view.faulty > len(player.agents):
        return []
    agent = player.agents[view.faulty - 1]
    if any(flag.agent == agent for flag in outcome.fused.flags):
        return []
    reason = explain_undetected_fault(create_fault(view), agent, outcome.reports)
    if not outcome.fused.method.trust:
        reason += "; this method does not accumulate evidence over frames"
    return [f"Agent {format_agent_label(player, view, agent)} is not flagged: {reason}."]


def _explain_cell(
    player: Player, view: View, outcome: Outcome, labels: dict[Agent, str]
) -> list[str]:
    fused, truth = outcome.fused, outcome.truth
    if view.cell is None or not fused.grid.contains(np.array([view.cell]))[0]:
        return []
    lines = fused.explain(*view.cell, labels).splitlines()
    lines = [line for line in lines if " is flagged (" not in line]  # Flags have their own list.
    if player.has_ground_truth:
        index = fused.grid.index(*view.cell)
        state = "a road user" if truth.occupied[index] else "no road user"
        is_unscored = player.is_simulated and not truth.mask[index]
        lines.insert(1, f"Ground truth: {state}{'; the cell is not scored' * is_unscored}.")
    return lines
