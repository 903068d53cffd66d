"""Sensors to and from the sensor container and the perception region container.

A region of low confidence is a blind zone, which encodes `min_range`. A region that counts and
lists its objects is the only evidence that none was omitted, which encodes `complete`.
"""

import cmath
import math
from functools import lru_cache

from cpcore.cpm import shapes, units
from cpcore.cpm.objects import UNAVAILABLE_PERCENT
from cpcore.cpm.station import StationFrame
from cpcore.cpm.wire import Fields
from cpcore.datatypes.report import Report
from cpcore.datatypes.sensor import Sensor

MAX_SENSOR_COUNT = 128
MIN_CONFIDENCE = 50  # percent; a region below this is a blind zone
MAX_CONFIDENCE = 70  # percent; a sender may claim less weight for its free space, never more
MAX_REGION_DELAY = 200  # ms between a region and its message, beyond which it is outdated

_create_sensor = lru_cache(maxsize=4096)(Sensor)


def encode_sensors(report: Report, frame: StationFrame, ids: list[int]) -> Fields:
    """Return the sensor and region containers by name, except those that would be empty."""
    if (count := len(report.sensors)) > MAX_SENSOR_COUNT:
        raise ValueError(f"a CPM holds at most {MAX_SENSOR_COUNT} sensors, got {count}")
    # A roadside unit sends no heading, so its sensors are rotated to east and north instead.
    yaw = report.pose[2] - cmath.phase(frame.east) if frame.is_roadside else 0.0
    sensors, regions = [], []
    for sensor_id, sensor in enumerate(report.sensors):
        center = complex(*sensor.mount[:2]) * cmath.rect(1, yaw)
        sector = frame, center, sensor.height, sensor.mount[2] + yaw, sensor.fov
        shape = shapes.encode_sector(
            *sector, units.quantize_value(10 * sensor.range - 0.499999, 0, 4095)
        )
        area = {"shape": shape, "confidence": UNAVAILABLE_PERCENT, "shadowing": True}
        if sensor.p_free is not None:
            area["confidence"] = int(100 * (1 - sensor.p_free) + 1e-6)
        sensors.append(area | {"id": sensor_id, "type": 0})
        region = area | {"delay": 0, "sensors": [sensor_id]}
        if report.complete:
            inside_ids = _find_objects_in_sector(report, sensor, ids)
            regions.append(region | {"count": len(inside_ids), "ids": inside_ids})
        if sensor.min_range:
            radius = units.quantize_value(10 * sensor.min_range + 0.499999, 1, 4095)
            blind_zone = shapes.encode_sector(*sector, radius)
            regions.append(region | {"shape": blind_zone, "confidence": 1})
    return {name: each for name, each in (("Sensors", sensors), ("Regions", regions)) if each}


def _find_objects_in_sector(report: Report, sensor: Sensor, ids: list[int]) -> list[int]:
    """Return the ids of the objects whose circumscribed circle may intersect the sector."""
    x, y, yaw = report.pose.tolist()
    origin = complex(x, y) + complex(*sensor.mount[:2]) * cmath.rect(1, yaw)
    axis = cmath.rect(1, yaw + sensor.mount[2])
    inside_ids, is_circle = [], sensor.fov == math.tau
    for (x, y, _, length, width), object_id in zip(report.objects.tolist(), ids, strict=True):
        offset = complex(x, y) - origin
        distance, radius = abs(offset), math.hypot(length, width) / 2
        if distance - radius <= sensor.range and (
            is_circle
            or distance <= radius
            or abs(cmath.phase(offset / axis)) - math.asin(radius / distance) <= sensor.fov / 2
        ):
            inside_ids.append(object_id)
    return inside_ids


def decode_sensors(
    frame: StationFrame, areas: list[Fields], regions: list[Fields]
) -> tuple[Sensor, ...]:
    """Return sensors for `areas` (sensors or regions), less the blind zones among `regions`."""
    blind_zones = [region for region in regions if region["confidence"] < MIN_CONFIDENCE]
    sensors = []
    for area in areas:
        confidence = area.get("confidence", UNAVAILABLE_PERCENT)
        if "shape" not in area or confidence < MIN_CONFIDENCE:
            continue
        ids = {area["id"]} if "id" in area else set(area.get("sensors", ()))
        zones = [z["shape"] for z in blind_zones if not ids or ids & set(z.get("sensors", ids))]
        p_free = (100 - confidence) / 100 if confidence < MAX_CONFIDENCE else None
        height = shapes.decode_mount_height(area["shape"])
        for center, near, far, axis, opening in shapes.decode_shape(frame, area["shape"]):
            for zone in zones:
                near = max(near, shapes.compute_max_distance(frame, zone, center))
            if near < far:
                # A circle's centre has rounding noise from its rotation, which defeats the cache.
                digits = 2 if opening == math.tau else 6
                x, y = round(center.real, digits) + 0.0, round(center.imag, digits) + 0.0
                mount = x, y, math.remainder(axis, math.tau)
                sensors.append(
                    _create_sensor(far, opening, mount, near, None, p_free, height=height)
                )
    return tuple(sensors)


def find_complete_regions(regions: list[Fields]) -> list[Fields]:
    """Return the current regions that list all their objects; none if any region omits some."""
    if any(region.get("count", 0) > len(set(region.get("ids", ()))) for region in regions):
        return []
    return [each for each in regions if "count" in each and abs(each["delay"]) <= MAX_REGION_DELAY]
