"""The field of view and fusion, implemented efficiently with other libraries.

Geometry is vectorised over the boxes, boxes out of range are dropped first, and only the window
within the sensor's range is drawn. All take the arguments of the cpcore call they stand beside.
The sensors cover 360°, so the peers need no angle test.
"""

import cv2
import numpy as np
import tcod.constants
import tcod.map

cv2.setNumThreads(1)

SHIFT = 4  # OpenCV takes coordinates with this many fractional bits.
CORNERS = np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j]) / 2
ODDS = (0.7 / 0.3) ** np.arange(256, dtype=np.uint8).view(np.int8).astype(float)
PROBABILITY = (ODDS / (1 + ODDS)).astype(np.float32)  # By occupied less free votes, as a byte.


class Window:
    """The cells within range of a sensor. Points are complex, in cells from the sensor."""

    def __init__(self, grid, pose, sensor_range, margin=0.0):
        self.scale, self.position = 1 / grid.resolution, complex(pose[0], pose[1])
        center = (self.position - complex(*grid.center)) * self.scale + (grid.cells - 1) / 2 * (
            1 + 1j
        )
        self.radius, half = sensor_range * self.scale, (sensor_range + margin) * self.scale
        rows, columns = (
            slice(max(int(middle - half), 0), min(int(middle + half) + 2, grid.cells))
            for middle in (center.imag, center.real)
        )
        self.cells, self.shape = (
            (rows, columns),
            (rows.stop - rows.start, columns.stop - columns.start),
        )
        self.sensor = center - complex(columns.start, rows.start)

    def select_near(self, boxes):
        distance = np.hypot(boxes[:, 0] - self.position.real, boxes[:, 1] - self.position.imag)
        return boxes[distance < self.radius / self.scale + boxes[:, 3]]

    def compute_corners(self, boxes, dilation=0.0):
        x, y, yaw, length, width = boxes.T[:, :, None]
        local = CORNERS.real * (length + 2 * dilation) + 1j * CORNERS.imag * (width + 2 * dilation)
        return (x + 1j * y - self.position + local * np.exp(1j * yaw)) * self.scale

    def compute_shadows(self, corners):
        """Each box with all that lies behind it, as a convex polygon of six points."""
        middle, index = corners[:, 0] + corners[:, 2], np.arange(len(corners))
        bearing = np.angle(corners * middle.conj()[:, None])
        right, left = corners[index, bearing.argmin(1)], corners[index, bearing.argmax(1)]
        front = corners[index, np.abs(corners).argmin(1)]
        points = np.stack([left, front, right, right, middle, left], axis=1)
        points[:, 3:] *= 2 * self.radius / np.abs(points[:, 3:])
        return points

    def fill_polygons(self, image, polygons, value):
        pixels = np.rint(((polygons + self.sensor) * 2**SHIFT).view(float)).astype(np.int32)
        for polygon in pixels.reshape(*polygons.shape, 2):
            cv2.fillConvexPoly(image, polygon, value, cv2.LINE_8, SHIFT)

    def draw_view(self, image, boxes, value):
        # OpenCV's circle is several times faster without fractional bits.
        centre = round(self.sensor.real), round(self.sensor.imag)
        cv2.circle(image, centre, round(self.radius), value, cv2.FILLED)
        self.fill_polygons(image, self.compute_shadows(self.compute_corners(boxes)), 0)


def compute_view_with_opencv(grid, pose, sensor, boxes):
    """A filled circle, less one shadow polygon per box."""
    window, seen = Window(grid, pose, sensor.range), np.zeros(grid.shape, np.uint8)
    window.draw_view(seen[window.cells], window.select_near(boxes), 1)
    return seen.view(bool)


def compute_view_with_tcod(grid, pose, sensor, boxes):
    """Symmetric shadowcasting over a map of opaque cells, which OpenCV draws."""
    window, seen = Window(grid, pose, sensor.range), np.zeros(grid.shape, bool)
    clear = np.ones(window.shape, np.uint8)
    window.fill_polygons(clear, window.compute_corners(window.select_near(boxes)), 0)
    seen[window.cells] = tcod.map.compute_fov(
        clear.view(bool),
        (round(window.sensor.imag), round(window.sensor.real)),
        round(window.radius),
        light_walls=False,
        algorithm=tcod.constants.FOV_SYMMETRIC_SHADOWCAST,
    )
    return seen


def fuse_with_opencv(grid, reports, dilation=0.25):
    """Each agent votes −1 for free and +1 for occupied; a table makes the sum a probability."""
    votes = np.zeros(grid.shape, np.uint8)
    for report in reports:
        longest = report.objects[:, 3].max(initial=0)
        window = Window(grid, report.pose, report.sensors[0].range, margin=longest / 2 + 1)
        evidence = np.zeros(window.shape, np.uint8)
        window.draw_view(evidence, report.objects, 255)
        body = *report.pose, report.size[0] - 2 * dilation, report.size[1] - 2 * dilation
        window.fill_polygons(
            evidence, window.compute_corners(np.vstack([report.objects, body]), dilation), 1
        )
        votes[window.cells] += evidence
    return cv2.LUT(votes, PROBABILITY)
