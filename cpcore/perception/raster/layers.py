"""Write boxes, fields of view and whole reports to a shape table, on the CPU or the GPU."""

import math

from cpcore.datatypes.layouts import (
    AgentHeader,
    Box,
    GridSpec,
    ModelSpec,
    SensorSpec,
    read_box,
    read_header,
    read_height,
    read_sensor,
)
from cpcore.perception.raster.geometry import (
    GEOMETRY_EPSILON,
    compute_blind_wedges,
    compute_box_region,
    compute_face_shadow,
    compute_shadow_region,
    compute_shadow_scales,
    compute_wedge_extent,
    is_outside_sector,
    transform_point,
)
from cpcore.perception.raster.shape_table import (
    BOXES,
    INNER,
    OUTER,
    ROLE,
    SHAPE_COUNT,
    SOUTH,
    VIEW,
    WEIGHT,
    WEST,
    Bounds,
    X,
    Y,
    clip_index,
    compute_shape_span,
    get_layer_end,
    quantize_log_odds,
    write_bounds,
    write_shape,
)
from cpcore.utils.jit import shared
from cpcore.utils.validation import FloatArray

MAX_SHADOW_SCALE = 1e6  # A longer shadow is drawn as infinite.


@shared
def add_report(
    table: FloatArray,
    head: int,
    grid: GridSpec,
    rows: FloatArray,
    index: int,
    obstacles: FloatArray,
    model: ModelSpec,
) -> int:
    """Write the layers of the packed report at `rows[index]`, and return the next free row.

    These are its boxes, then its views in order of rising `p_free`. A cell counts in the first
    layer that contains it, so an agent contributes once per cell, occupied takes precedence over
    free, and the most reliable sensor is used.
    """
    agent = read_header(rows, index)
    sensor_rows = range(index + 1, index + 1 + agent.sensor_count)
    objects = rows[sensor_rows.stop : sensor_rows.stop + agent.object_count]
    p_occupied = 0.5 if agent.sensor_count else model.p_occupied
    for row in sensor_rows:
        p_occupied = max(p_occupied, read_sensor(rows, row).p_occupied or model.p_occupied)
    start_box_layer(table, head, quantize_log_odds(p_occupied))
    if agent.length >= 0:
        add_box(table, head, grid, read_box(rows, index), 0.0, True)
    for i in range(len(objects)):
        add_box(table, head, grid, read_box(objects, i), model.dilation, True)
    head = get_layer_end(table, head)

    # A selection sort that needs no memory: each pass adds the sensors whose `p_free` is the
    # current one, and finds the next higher one. An incomplete report has no views.
    current_p_free = 0.0 if agent.is_complete else 0.5
    while current_p_free < 0.5:
        next_p_free = 0.5
        for row in sensor_rows:
            sensor = read_sensor(rows, row)
            p_free = sensor.p_free or model.p_free
            if p_free == current_p_free:
                weight = quantize_log_odds(p_free)
                head = add_view(table, head, grid, agent, sensor, objects, obstacles, weight)
            elif current_p_free < p_free < next_p_free:
                next_p_free = p_free
        current_p_free = next_p_free
    return head


@shared
def count_view_rows(sensor: SensorSpec, occluder_count: int) -> int:
    """Return the maximum number of rows that `add_view` writes."""
    return 3 + occluder_count * (3 if sensor.height else 1)


@shared
def count_report_rows(rows: FloatArray, index: int, obstacle_count: int) -> int:
    """Return the maximum number of rows that `add_report` writes."""
    agent = read_header(rows, index)
    row_count = 2 + agent.object_count
    for row in range(index + 1, index + 1 + agent.sensor_count):
        row_count += count_view_rows(read_sensor(rows, row), agent.object_count + obstacle_count)
    return row_count


@shared
def start_box_layer(table: FloatArray, head: int, weight: float) -> None:
    """Write the head row of an empty BOXES layer, to which `add_box` appends."""
    write_bounds(table, head, Bounds(math.inf, -math.inf, math.inf, -math.inf))
    table[head, ROLE], table[head, SHAPE_COUNT], table[head, WEIGHT] = BOXES, 0, weight


@shared
def add_box(
    table: FloatArray, head: int, grid: GridSpec, box: Box, dilation: float, min_one_cell: bool
) -> None:
    """Add `box`, enlarged by `dilation` metres on each side, to the last layer.

    With `min_one_cell`, a box that contains no cell centre covers the cell under its own centre.
    """
    cells, row = 2 * grid.center_index + 1, get_layer_end(table, head)
    x = (box.x - grid.x) * grid.scale + grid.center_index
    y = (box.y - grid.y) * grid.scale + grid.center_index
    length = (box.length + 2 * dilation) * grid.scale
    width = (box.width + 2 * dilation) * grid.scale
    region = compute_box_region(Box(0.0, 0.0, box.yaw, length, width))
    cos, sin = abs(region[0].a), abs(region[0].b)
    dx, dy = (length * cos + width * sin) / 2 + 1, (length * sin + width * cos) / 2 + 1
    bounds = Bounds(y - dy, y + dy, x - dx, x + dx)
    if _is_outside_grid(bounds, grid):
        return
    write_shape(table, row, region, x, y, bounds)
    is_on_grid = max(abs(x - grid.center_index), abs(y - grid.center_index)) <= cells / 2
    # A box that is at least √2 cells wide always contains the centre of the cell under it.
    if min_one_cell and min(length, width) < 1.5 and is_on_grid:
        covers_cell = False
        for line in range(clip_index(bounds.south, cells), clip_index(bounds.north, cells)):
            start, stop = compute_shape_span(table, row, float(line), cells)
            covers_cell |= start < stop
        if not covers_cell:
            x = min(float(math.floor(x + 0.5)), cells - 1)
            y = min(float(math.floor(y + 0.5)), cells - 1)
            write_shape(table, row, compute_box_region(Box(0.0, 0.0, 0.0, 1.0, 1.0)), x, y, bounds)
    table[head, SHAPE_COUNT] += 1
    for low in (SOUTH, WEST):
        table[head, low] = min(table[head, low], table[row, low])
        table[head, low + 1] = max(table[head, low + 1], table[row, low + 1])


@shared
def add_view(
    table: FloatArray,
    head: int,
    grid: GridSpec,
    agent: AgentHeader,
    sensor: SensorSpec,
    boxes: FloatArray,
    obstacles: FloatArray,
    weight: float,
) -> int:
    """Write the VIEW layer of one sensor, if it reaches the grid, and return the next free row.

    `boxes`, except for the agent's own, and `obstacles` cast shadows.
    """
    scale = grid.scale
    # Differences come first, so that UTM coordinates lose no precision.
    mount_x, mount_y = transform_point(0.0, 0.0, agent.yaw, sensor.forward, sensor.left)
    x = (agent.x - grid.x + mount_x) * scale + grid.center_index
    y = (agent.y - grid.y + mount_y) * scale + grid.center_index
    radius = sensor.range * scale + GEOMETRY_EPSILON
    inner_radius = max(sensor.min_range * scale - GEOMETRY_EPSILON, 0.0)
    disc = Bounds(y - radius, y + radius, x - radius, x + radius)
    if _is_outside_grid(disc, grid):
        return head
    wedges = compute_blind_wedges(agent.yaw + sensor.yaw, sensor.fov)
    for i in range(wedges.region_count):
        write_shape(table, head + 1 + i, wedges.second if i else wedges.first, x, y, disc)
    row = head + 1 + wedges.region_count
    for i in range(-len(obstacles), len(boxes)):  # A negative i denotes the obstacle ~i = -1 - i.
        box = read_box(boxes, i) if i >= 0 else read_box(obstacles, ~i)
        dx, dy = (box.x - agent.x - mount_x) * scale, (box.y - agent.y - mount_y) * scale
        box = Box(dx, dy, box.yaw, box.length * scale, box.width * scale)
        if not (0 <= i == agent.own_index or is_outside_sector(box, radius, wedges)):
            height = read_height(boxes, i) if i >= 0 else read_height(obstacles, ~i)
            shadow_scale = compute_shadow_scales(sensor.height, height, 0.0)[1]
            row = _add_shadow(table, row, grid, box, shadow_scale, x, y, radius)
    write_bounds(table, head, disc)
    table[head, ROLE], table[head, SHAPE_COUNT], table[head, WEIGHT] = VIEW, row - head - 1, weight
    table[head, X], table[head, Y] = x, y
    table[head, OUTER], table[head, INNER] = radius * radius, inner_radius * inner_radius
    return row


@shared
def _add_shadow(
    table: FloatArray,
    row: int,
    grid: GridSpec,
    box: Box,
    scale: float,
    x: float,
    y: float,
    radius: float,
) -> int:
    """Write the ground shadow of `box`, given relative to a sensor at (`x`, `y`), in cells.

    It ends at the box scaled by `scale` about the sensor. Return the next free row.
    """
    casts_shadow, region = compute_shadow_region(box)
    right, left, half_extent = region[0], region[1], (box.length + box.width) / 2
    bounds = Bounds(
        y - max(half_extent - box.y, radius * compute_wedge_extent(right, left, 0.0, -1.0)) - 1,
        y + max(half_extent + box.y, radius * compute_wedge_extent(right, left, 0.0, 1.0)) + 1,
        x - max(half_extent - box.x, radius * compute_wedge_extent(right, left, -1.0, 0.0)) - 1,
        x + max(half_extent + box.x, radius * compute_wedge_extent(right, left, 1.0, 0.0)) + 1,
    )
    if not casts_shadow or _is_outside_grid(bounds, grid):
        return row
    if scale < MAX_SHADOW_SCALE:
        for face in range(4):
            is_near, region = compute_face_shadow(box, face, scale)
            if is_near:
                write_shape(table, row, region, x, y, bounds)
                row += 1
        scaled = Box(box.x * scale, box.y * scale, box.yaw, box.length * scale, box.width * scale)
        region = compute_box_region(scaled)
    write_shape(table, row, region, x, y, bounds)
    return row + 1


@shared
def _is_outside_grid(bounds: Bounds, grid: GridSpec) -> bool:
    last_index = 2 * grid.center_index
    overlaps_rows = bounds.south <= last_index and bounds.north >= 0
    return not (overlaps_rows and bounds.west <= last_index and bounds.east >= 0)
