"""How long a hybrid step takes: an NMEA log, streamed over loopback in real time, through SUMO.

    python notebooks/benchmarks/hybrid.py [LOG] [--fusion robust]

It lasts as long as the log. Without one it streams 60 s of simulated laps.
"""

import argparse
import json
import socket
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from timing import describe_machine

from cpcore import hybrid

AGENT_COUNT = 6
TARGET_LATENCY = 0.010  # s


def measure_latency(log, fusion, directory):
    """Fit the anchor beforehand, so that the live run has no backlog and every step is paced."""
    common = {"simulator": "sumo", "agents": AGENT_COUNT, "noise": 2.0, "progress": False}
    offline = hybrid.run(log, out=directory / "offline", fusion=fusion, **common)
    anchor = hybrid.Anchor(**json.loads(offline.anchor))
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        url = f"udp://:{probe.getsockname()[1]}"
    with hybrid.broadcast(log, url, wait=3):
        duration = offline.time[-1].item()
        live = hybrid.run(
            url, out=directory, anchor=anchor, duration=duration, fusion=fusion, **common
        )
    return live, live.counts.equals(hybrid.replay(directory).counts)


def run_benchmark():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("log", nargs="?", help="an NMEA log")
    parser.add_argument("--fusion", default="paper", help="the method's name")
    arguments = parser.parse_args()
    with TemporaryDirectory() as name:
        log = arguments.log or hybrid.simulate_log(Path(name) / "simulated.nmea", 60)
        result, is_reproduced = measure_latency(log, arguments.fusion, Path(name))
    is_met = (
        np.percentile(result.latency, 99) < TARGET_LATENCY
        and (result.connected == AGENT_COUNT).all().item()
    )
    print(hybrid.summary(result))
    print(f"- The slowest step took {1000 * result.latency.max():.1f} ms.")
    print(f"- Always {AGENT_COUNT} agents, p99 under {1000 * TARGET_LATENCY:g} ms: {is_met}.")
    print(f"- A replay gives the same scores: {is_reproduced}.")
    print(f"- {describe_machine('libsumo')}")


if __name__ == "__main__":
    run_benchmark()
