"""Operations on a set of particles: sample, move, weight, summarize and resample.

`particles` is a float32 array with one column per particle and the rows named below. The loops have
no trigonometry and no branches, so they compile to vector instructions; on a GPU, the lanes of one
warp divide them. Sums are accumulated in float64 and rounded to float32, so that the result does
not depend on the order of summation, which follows the processor's vector width.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy import float32, float64, int32, int64, uint32
from numpy.typing import NDArray

from cpcore.utils.jit import shared
from cpcore.utils.lanes import get_lane_range, min_lanes, sum_lanes, synchronize_lanes
from cpcore.utils.validation import FloatArray

Float32Array = NDArray[np.float32]

X, Y = 0, 1  # m from the filter's float64 origin
COS, SIN = 2, 3  # the heading as a unit vector
SCALE = 4  # true speed over measured speed
OFFSET = 5  # m by which the measured point lies ahead of the point without lateral slip
SPEED, CURVATURE = 6, 7  # m/s and 1/m; they differ between particles only while unmeasured
STATE_SIZE = 8
NEGATIVE_LOG_WEIGHT, WEIGHT = 8, 9  # 0 and 1 for the most likely particle
SCRATCH_ROW = 10  # the first of STATE_SIZE scratch rows
ROW_COUNT = SCRATCH_ROW + STATE_SIZE

BANDWIDTH = 0.4  # of the noise added after resampling, in standard deviations of the particles
WEIGHT_SCALE = float32(2**30)  # Resampling sums the weights as integers, in this fixed point.
ONE = float32(1)

shared_reduction = partial(shared, fastmath={"reassoc", "contract"})


class PoseMoments(NamedTuple):
    """The weighted mean pose, whose yaw is the circular mean, and its covariance."""

    x: float
    y: float
    yaw: float
    xx: float
    xy: float
    yy: float
    x_yaw: float
    y_yaw: float
    yaw_variance: float


@shared
def sample_noise(key: int, index: int) -> np.float32:
    """Return a near-normal sample of unit variance: the byte sum of MurmurHash3's finalizer."""
    # numba widens integer operators to 64 bits. The casts let LLVM use 32-bit vector lanes.
    bits = uint32(uint32(uint32(index) * uint32(0x9E3779B1)) ^ uint32(key & 0xFFFFFFFF))
    bits = uint32(uint32(bits ^ uint32(bits >> 16)) * uint32(0x85EBCA6B))
    bits = uint32(uint32(bits ^ uint32(bits >> 13)) * uint32(0xC2B2AE35))
    bits = uint32(bits ^ uint32(bits >> 16))
    pairs = uint32((bits & uint32(0xFF00FF)) + (uint32(bits >> 8) & uint32(0xFF00FF)))
    total = int32((pairs & uint32(0xFFFF)) + uint32(pairs >> 16))
    return (float32(total) - float32(510)) * float32(1 / 147.8)


@shared
def fill_constant(row: Float32Array, value: float) -> None:
    for i in get_lane_range(len(row)):
        row[i] = value


@shared
def fill_normal(row: Float32Array, mean: float, sigma: float, key: int) -> None:
    for i in get_lane_range(len(row)):
        row[i] = float32(mean) + float32(sigma) * sample_noise(key, i)


@shared
def copy_row(source: Float32Array, destination: Float32Array) -> None:
    for i in get_lane_range(len(source)):
        destination[i] = source[i]


@shared
def diffuse_row(row: Float32Array, sigma: float, low: float, high: float, key: int) -> None:
    """Add noise to `row`, and reflect it at the bounds `low` and `high`."""
    minimum, maximum = float32(low), float32(high)
    for i in get_lane_range(len(row)):
        value = row[i] + float32(sigma) * sample_noise(key, i)
        value = maximum - abs(maximum - value)
        row[i] = min(minimum + abs(value - minimum), maximum)


@shared
def initialize_particles(particles: Float32Array) -> None:
    """Put all particles at the origin, with equal weights and evenly spaced headings."""
    count = particles.shape[1]
    cos, sin = 1.0, 0.0
    step_cos, step_sin = math.cos(math.tau / count), math.sin(math.tau / count)
    synchronize_lanes()
    for _ in get_lane_range(1):
        for i in range(count):
            particles[X, i] = particles[Y, i] = particles[NEGATIVE_LOG_WEIGHT, i] = 0
            particles[COS, i], particles[SIN, i], particles[WEIGHT, i] = cos, sin, 1
            cos, sin = cos * step_cos - sin * step_sin, sin * step_cos + cos * step_sin
    synchronize_lanes()


@shared
def move_particles(particles: Float32Array, duration: float, turn_sigma: float, key: int) -> None:
    """Apply Ackermann motion along an arc, with noise of `turn_sigma` (rad) on the turn angle."""
    x, y, cos, sin = particles[X], particles[Y], particles[COS], particles[SIN]
    scale, offset = particles[SCALE], particles[OFFSET]
    speed, curvature = particles[SPEED], particles[CURVATURE]
    # Three short loops overlap their iterations better than one long loop.
    chord = particles[SCRATCH_ROW]
    half_cos, half_sin = particles[SCRATCH_ROW + 1], particles[SCRATCH_ROW + 2]
    fill_normal(half_sin, 0.0, turn_sigma, key)
    for i in get_lane_range(len(x)):
        distance = max(speed[i], float32(0)) * scale[i] * float32(duration)
        turn = distance * curvature[i] + half_sin[i]
        # Half the turn as a rational rotation, which has unit length for any angle.
        quarter = min(max(turn * float32(0.25), -ONE), ONE)
        square = quarter * quarter
        series = ONE + square * (float32(1 / 3) + square * float32(2 / 15))
        tangent = quarter * series
        inverse = ONE / (ONE + tangent * tangent)
        half_cos[i] = (ONE - tangent * tangent) * inverse
        half_sin[i] = (tangent + tangent) * inverse
        chord[i] = distance * series * inverse
    for i in get_lane_range(len(x)):
        c, s, forward = half_cos[i], half_sin[i], chord[i]
        mid_cos, mid_sin = cos[i] * c - sin[i] * s, sin[i] * c + cos[i] * s
        lateral = (offset[i] + offset[i]) * s
        x[i] += forward * mid_cos - lateral * mid_sin
        y[i] += forward * mid_sin + lateral * mid_cos
        # One Newton step of normalization keeps rounding errors from accumulating.
        inverse_norm = float32(1.5) - float32(0.5) * (mid_cos * mid_cos + mid_sin * mid_sin)
        cos[i] = (mid_cos * c - mid_sin * s) * inverse_norm
        sin[i] = (mid_sin * c + mid_cos * s) * inverse_norm


@shared
def update_weights(particles: Float32Array, fix_x: float, fix_y: float, precision: float) -> None:
    """Multiply the weights by a Gaussian likelihood with the inverse variance `precision`."""
    x, y = particles[X], particles[Y]
    cost, weight = particles[NEGATIVE_LOG_WEIGHT], particles[WEIGHT]
    for i in get_lane_range(len(x)):
        east, north = x[i] - float32(fix_x), y[i] - float32(fix_y)
        cost[i] += float32(0.5 * precision) * (east * east + north * north)
    # Non-negative floats sort as their bit patterns do, and an integer minimum vectorizes.
    min_bits = int32(0x7F800000)
    for i in get_lane_range(len(x)):
        min_bits = min(min_bits, float32(cost[i]).view(int32))
    min_cost = int32(min_lanes(min_bits)).view(float32)
    for i in get_lane_range(len(x)):
        cost[i] -= min_cost
        # exp(-cost) is the 32nd power of a short Taylor series.
        z = min(cost[i], float32(30)) * float32(-1 / 32)
        root = ONE + z * (ONE + z * (float32(1 / 2) + z * (float32(1 / 6) + z * float32(1 / 24))))
        for _ in range(5):
            root *= root
        weight[i] = root


@shared
def recenter_particles(particles: Float32Array, east: float, north: float, scale: float) -> None:
    """Move the origin to (`east`, `north`), and multiply the positions by `scale`."""
    x, y = particles[X], particles[Y]
    for i in get_lane_range(len(x)):
        x[i] = (x[i] - float32(east)) * float32(scale)
        y[i] = (y[i] - float32(north)) * float32(scale)


@shared_reduction
def compute_weighted_mean(row: Float32Array, weight: Float32Array) -> float:
    total = weight_sum = 0.0
    for i in get_lane_range(len(row)):
        total += float64(row[i]) * float64(weight[i])
        weight_sum += float64(weight[i])
    return float64(float32(sum_lanes(total) / sum_lanes(weight_sum)))


@shared_reduction
def compute_effective_sample_size(weight: Float32Array) -> float:
    total = square_sum = 0.0
    for i in get_lane_range(len(weight)):
        total += float64(weight[i])
        square_sum += float64(weight[i]) * float64(weight[i])
    total = sum_lanes(total)
    return float64(float32(total * total / sum_lanes(square_sum)))


@shared_reduction
def compute_position_moments(particles: Float32Array) -> tuple[float, float, float, float, float]:
    """Return the weighted mean x and y, and their covariance as xx, xy, yy."""
    x, y, weight = particles[X], particles[Y], particles[WEIGHT]
    total = sx = sy = sxx = sxy = syy = 0.0
    for i in get_lane_range(len(x)):
        w, east, north = float64(weight[i]), float64(x[i]), float64(y[i])
        wx, wy = w * east, w * north
        total, sx, sy = total + w, sx + wx, sy + wy
        sxx, sxy, syy = sxx + wx * east, sxy + wx * north, syy + wy * north
    total = sum_lanes(total)
    sx, sy = sum_lanes(sx) / total, sum_lanes(sy) / total
    xx, yy = sum_lanes(sxx) / total - sx * sx, sum_lanes(syy) / total - sy * sy
    return float64(float32(sx)), float64(float32(sy)), xx, sum_lanes(sxy) / total - sx * sy, yy


@shared_reduction
def compute_pose_moments(particles: Float32Array) -> PoseMoments:
    x, y, weight = particles[X], particles[Y], particles[WEIGHT]
    cos, sin = particles[COS], particles[SIN]
    total = sx = sy = sc = ss = xx = xy = yy = xc = xs = yc = ys = square_norm = 0.0
    for i in get_lane_range(len(x)):
        w, east, north = float64(weight[i]), float64(x[i]), float64(y[i])
        c, s = float64(cos[i]), float64(sin[i])
        wx, wy, wc, ws = w * east, w * north, w * c, w * s
        total, sx, sy, sc, ss = total + w, sx + wx, sy + wy, sc + wc, ss + ws
        xx, xy, yy = xx + wx * east, xy + wx * north, yy + wy * north
        xc, xs, yc, ys = xc + wx * c, xs + wx * s, yc + wy * c, ys + wy * s
        square_norm += wc * c + ws * s
    total = sum_lanes(total)
    sx, sy = sum_lanes(sx) / total, sum_lanes(sy) / total
    sc, ss = sum_lanes(sc) / total, sum_lanes(ss) / total
    yaw = math.atan2(ss, sc) if sc * sc + ss * ss > 1e-12 else 0.0  # Else it is rounding error.
    cos_yaw, sin_yaw = math.cos(yaw), math.sin(yaw)
    resultant_squared = min((sc * sc + ss * ss) * total / sum_lanes(square_norm), 1.0)
    return PoseMoments(
        sx,
        sy,
        yaw,
        max(sum_lanes(xx) / total - sx * sx, 0.0),
        sum_lanes(xy) / total - sx * sy,
        max(sum_lanes(yy) / total - sy * sy, 0.0),
        sum_lanes(xs * cos_yaw - xc * sin_yaw) / total,
        sum_lanes(ys * cos_yaw - yc * sin_yaw) / total,
        # Of the wrapped normal with this mean resultant length, at most that of a uniform heading.
        min(-math.log(resultant_squared + 1e-300), math.pi**2 / 3),
    )


@shared
def select_ancestors(weight: Float32Array, offset: float, ancestors: Float32Array) -> None:
    """Write the indices of systematic resampling at `offset` in [0, 1). Weights are at most 1."""
    count, total = len(weight), int64(0)
    for i in range(count):  # Integer sums are faster, and independent of their order.
        total += int32(weight[i] * WEIGHT_SCALE)
        ancestors[i] = 0
    density, first, cumulative = count / total, 1.0 - offset, int64(0)
    for i in range(count - 1):  # Mark the first copy of each particle.
        cumulative += int32(weight[i] * WEIGHT_SCALE)
        index = uint32(first + cumulative * density)
        if index < count:
            ancestors[index] = i + 1
    latest = int32(0)
    for i in range(count):
        latest = max(latest, int32(ancestors[i]))
        ancestors[i] = latest


@shared
def resample_particles(
    particles: Float32Array, row_count: int, key: int, factor: FloatArray
) -> None:
    """Resample the first `row_count` rows, and add noise that preserves their mean and covariance.

    This is Liu and West's kernel: the particles shrink towards their mean, and the noise has their
    own correlations. `factor` is (STATE_SIZE, STATE_SIZE + 1) scratch space, for the Cholesky
    factor of the covariance and, in the last column, the mean.
    """
    count, weight, ancestors = particles.shape[1], particles[WEIGHT], particles[NEGATIVE_LOG_WEIGHT]
    synchronize_lanes()
    for _ in get_lane_range(1):
        select_ancestors(weight, (key + 0.5) / 2.0**32, ancestors)
    for row in range(row_count):
        values, centered = particles[row], particles[SCRATCH_ROW + row]
        factor[row, STATE_SIZE] = mean = float32(compute_weighted_mean(values, weight))
        for i in get_lane_range(count):
            centered[i] = values[i] - mean
        for column in range(row + 1):  # Directions without variance get a factor of zero.
            other = particles[SCRATCH_ROW + column]
            for i in get_lane_range(count):
                values[i] = centered[i] * other[i]
            covariance = residual = compute_weighted_mean(values, weight)
            for k in range(column):
                residual -= factor[row, k] * factor[column, k]
            if column == row:
                is_positive = residual > 1e-4 * covariance + 1e-20
                factor[row, row] = math.sqrt(residual) if is_positive else 0.0
            else:
                pivot = factor[column, column]
                factor[row, column] = residual / pivot if pivot > 0 else 0.0
    shrinkage = float32(math.sqrt(1 - BANDWIDTH**2))
    for row in range(row_count):
        values, centered = particles[row], particles[SCRATCH_ROW + row]
        mean = float32(factor[row, STATE_SIZE])
        synchronize_lanes()
        for i in get_lane_range(count):
            values[i] = mean + shrinkage * centered[uint32(int32(ancestors[i]))]
        synchronize_lanes()
        fill_normal(centered, 0.0, BANDWIDTH, key * (2 * row + 3) + row)
        for column in range(row + 1):
            noise, coefficient = particles[SCRATCH_ROW + column], float32(factor[row, column])
            for i in get_lane_range(count):
                values[i] += coefficient * noise[i]
    cos, sin = particles[COS], particles[SIN]
    for i in get_lane_range(count):
        inverse_norm = ONE / float32(math.sqrt(cos[i] * cos[i] + sin[i] * sin[i] + float32(1e-30)))
        cos[i], sin[i] = cos[i] * inverse_norm, sin[i] * inverse_norm
    fill_constant(particles[NEGATIVE_LOG_WEIGHT], 0.0)
    fill_constant(weight, 1.0)
