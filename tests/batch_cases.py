"""Sweeps that cover each feature of the batched implementation."""

import cpcore as cp

MIXED_FLEET = [
    [cp.Sensor(30, height=1.8)],
    [cp.Sensor(50, 1.0, p_free=0.1), cp.Sensor(20, 4, (1, 0, 0.5), 2, p_occupied=0.9)],
    [],
]
METHODS = {"paper": "paper", "undilated": cp.Method(dilation=0, p_occupied=0.8)}


def get_sweep_cases(scene):
    actors = sorted(set(scene.actor.values.tolist()))
    roadside = {"roadside": [(20, 20, 0)], "roadside_sensors": [cp.Sensor(50, height=6)]}
    return {
        "default": {"agents": [1, 3, 6]},
        "mixed": {"agents": [4, 0], "sensors": MIXED_FLEET, "fusion": METHODS, **roadside},
        "connected": {"agents": [2], "connected": actors[::6], "min_visible": [0.1, 0.5]},
    }
