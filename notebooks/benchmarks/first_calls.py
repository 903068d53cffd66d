"""Run in a new process: print the seconds that the import and each first call take, as JSON."""

import json
import time


def iterate_first_calls():
    import cpcore as cp

    yield "import cpcore"
    report = cp.Report(0, 0.0, (0, 0, 0), sensors=[cp.Sensor()], objects=[(9, 0, 0, 4.5, 1.9)])
    assert cp.fuse(cp.Grid(), [report]).probability.max() > 0.5
    yield "fuse"
    cp.field_of_view(cp.Grid(), report.pose, cp.Sensor(), report.objects)
    yield "field_of_view"
    cp.localize([0, 0.1], [(0, 0), (1, 0)], [10, 10], [0, 0])
    yield "localize"
    scene = cp.roundabout()
    yield "roundabout"
    cp.sweep(scene, seeds=1, frames=2, progress=False)
    yield "sweep of two frames"
    cp.sweep(scene, 6, 2.0, seeds=1, fusion="robust", frames=2, progress=False)
    yield "the same with the robust method"


if __name__ == "__main__":
    seconds, last = {}, time.perf_counter()
    for name in iterate_first_calls():
        seconds[name], last = time.perf_counter() - last, time.perf_counter()
    print(json.dumps(seconds))
