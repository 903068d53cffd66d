"""The least-squares problem over the pose shifts of a group of agents, and its outlier test.

The objects are eliminated: each pair of detections of one landmark constrains two poses.
"""

import math
from typing import NamedTuple

import numpy as np

from cpcore.datatypes.detections import Detections, compute_axis_difference, compute_point_variance
from cpcore.perception.robust.landmarks import FAULT_SIGMAS, LEVER_ARM, compute_lever_arm
from cpcore.utils.jit import kernel, shared
from cpcore.utils.validation import FloatArray

OUTLIER_CHI2 = 9.0  # A pair with a larger normalized squared residual is downweighted.
POSE_CHI2_GATE = 16.3  # The 99.9% quantile of χ² with three degrees of freedom.
RESIDUAL_CHI2_GATE = 6.0  # Beyond it, an uncorrected disagreement counts as uncertainty.
TIE_RATIO = 0.9  # Test statistics within this ratio of the largest do not identify one agent.
# m. Between two agents, a smaller disagreement may come from their detectors, whose errors are
# correlated between objects, so it does not override the reported covariances.
MIN_UNATTRIBUTED_ERROR = 2.5
MAX_ANCHOR_VARIANCE_RATIO = 0.05  # To the median of the other agents' stated variances.
MAX_OUTLIER_COUNT = 8  # Per group and step.
UNIT_DISPLACEMENT = np.array([1.0, 1.0, 1 / LEVER_ARM])  # The shifts that move objects by 1 m.
# The values of `slots` for agents outside the group.
SOLVED, UNSOLVED = -1, -2


class Solution(NamedTuple):
    """The posterior of a group of `g` agents."""

    shifts: FloatArray  # (g, 3)
    joint_covariance: FloatArray  # (3g, 3g)
    relative_covariances: FloatArray  # (g, 3, 3) of each shift, given all others
    errors: FloatArray  # (g, 3) the additional error of one pose that best explains the residuals
    statistics: FloatArray  # (g,) the χ² of that error


@kernel
def build_normal_equations(
    detections: Detections,
    labels: np.ndarray,
    poses: FloatArray,
    shifts: FloatArray,
    covariances: FloatArray,
    slots: np.ndarray,
    size: int,
) -> tuple[FloatArray, FloatArray]:
    """Return the information matrix (size, size) and vector of a group, linearized at `shifts`.

    Agent a has the unknowns from 3 * slots[a]. SOLVED agents are anchors with `covariances`.
    """
    count = len(detections)
    matrix, vector = np.zeros((size, size)), np.zeros(size)
    # Per detection: its shifted x, y and yaw, their variances, and their derivatives by rotation.
    values, variances, levers = np.empty((count, 3)), np.empty((count, 3)), np.empty((count, 3))
    precisions = np.zeros((count, 3))  # Per landmark.
    heads, successors = np.empty(count, np.int64), np.empty(count, np.int64)
    for j in range(count):
        heads[j] = -1
    for i in range(count):
        d, j = detections[i], labels[i]
        a = d.agent
        if j < 0 or slots[a] == UNSOLVED:
            continue
        dx, dy = compute_lever_arm(d, poses[a], shifts[a, 2])
        values[i, 0] = poses[a, 0] + shifts[a, 0] + dx
        values[i, 1] = poses[a, 1] + shifts[a, 1] + dy
        values[i, 2], levers[i, 0], levers[i, 1], levers[i, 2] = d.yaw + shifts[a, 2], -dy, dx, 0.0
        variance, yaw_variance = d.variance, d.yaw_variance
        if slots[a] == SOLVED:
            variance += compute_point_variance(covariances[a], dx, dy)
            yaw_variance += covariances[a, 2, 2]
        for axis in range(3):
            variances[i, axis] = variance if axis < 2 else yaw_variance
            precisions[j, axis] += 1 / variances[i, axis]
        successors[i], heads[j] = heads[j], i

    for i in range(count):
        a = detections[i].agent
        row, k = 3 * slots[a], heads[labels[i]] if labels[i] >= 0 else -1
        while k >= 0 and row >= 0:
            b = detections[k].agent
            column = 3 * slots[b]
            dx, dy = values[k, 0] - values[i, 0], values[k, 1] - values[i, 1]
            angle = compute_axis_difference(values[k, 2], values[i, 2])
            for axis in range(3 if k != i else 0):
                squared_error = dx * dx + dy * dy if axis < 2 else angle * angle
                chi2 = squared_error / (variances[i, axis] + variances[k, axis])
                weight = 1 / (variances[i, axis] * variances[k, axis] * precisions[labels[i], axis])
                weight /= max(chi2 / OUTLIER_CHI2, 1.0)
                # The difference of the two detections, extrapolated to zero shifts.
                lever, other_lever = levers[i, axis], levers[k, axis]
                residual = (dx, dy, angle)[axis] + shifts[a, axis] + lever * shifts[a, 2]
                if column >= 0:
                    residual -= shifts[b, axis] + other_lever * shifts[b, 2]
                for u, gain in ((row + axis, weight), (row + 2, weight * lever)):
                    vector[u] += gain * residual
                    matrix[u, row + axis] += gain
                    matrix[u, row + 2] += gain * lever
                    if column >= 0:
                        matrix[u, column + axis] -= gain
                        matrix[u, column + 2] -= gain * other_lever
            k = successors[k]
    return matrix, vector


def get_diagonal_blocks(matrix: FloatArray) -> FloatArray:
    """Return a view (g, 3, 3) of the diagonal blocks of a (3g, 3g) matrix."""
    count = len(matrix) // 3
    return matrix.reshape(count, 3, count, 3).diagonal(0, 0, 2).transpose(2, 0, 1)


@shared
def _invert_in_place(matrix: FloatArray) -> None:
    """Invert a positive definite matrix by Gauss-Jordan elimination, which needs no pivoting."""
    for k in range(len(matrix)):
        scale, matrix[k, k] = 1 / matrix[k, k], 1.0
        for j in range(len(matrix)):
            matrix[k, j] *= scale
        for i in range(len(matrix)):
            if i != k:
                factor, matrix[i, k] = matrix[i, k], 0.0
                for j in range(len(matrix)):
                    matrix[i, j] -= factor * matrix[k, j]


@kernel
def _solve_shifts(
    matrix: FloatArray, vector: FloatArray, mean: FloatArray, prior: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray, FloatArray]:
    """Return the fields of the `Solution` for the prior `mean` (g, 3) and covariance `prior`."""
    size, count = len(vector), len(mean)
    information, joint = np.empty((size, size)), np.empty((size, size))
    shifts, errors, statistics = np.empty((count, 3)), np.zeros((count, 3)), np.empty(count)
    relative, block = np.empty((count, 3, 3)), np.empty((3, 3))
    residuals, correction = np.empty(size), np.empty(size)
    for i in range(size):
        for j in range(size):
            information[i, j] = prior[i, j]
    _invert_in_place(information)
    for i in range(size):
        residuals[i] = vector[i]
        for j in range(size):
            joint[i, j] = information[i, j] + matrix[i, j]
            residuals[i] -= matrix[i, j] * mean[j // 3, j % 3]
        for v in range(3):
            relative[i // 3, i % 3, v] = joint[i, i - i % 3 + v]
    _invert_in_place(joint)
    for i in range(size):
        correction[i] = _multiply_vectors(joint[i], residuals)
        shifts[i // 3, i % 3] = mean[i // 3, i % 3] + correction[i]

    # Baarda's data snooping. The covariance of the residuals is information @ joint @ matrix.
    product = np.empty(size)
    for a in range(count):
        for u in range(3):
            residuals[u] = _multiply_vectors(information[3 * a + u], correction)
            for j in range(size):
                product[j] = _multiply_vectors(information[3 * a + u], joint[j])
            for v in range(3):
                block[u, v] = _multiply_vectors(product, matrix[3 * a + v])
            block[u, u] += 1 / (FAULT_SIGMAS[u] * FAULT_SIGMAS[u])
        _invert_in_place(block)
        _invert_in_place(relative[a])
        for u in range(3):
            errors[a, u] = _multiply_vectors(block[u], residuals)
        statistics[a] = _multiply_vectors(errors[a], residuals)
    return shifts, joint, relative, errors, statistics


@shared
def _multiply_vectors(first: FloatArray, second: FloatArray) -> float:
    """Return the dot product of `first` and the start of `second`."""
    total = 0.0
    for i in range(len(first)):
        total += first[i] * second[i]
    return total


def solve_with_outliers(
    matrix: FloatArray,
    vector: FloatArray,
    mean: FloatArray,
    prior: FloatArray,
    stated_variances: FloatArray,
) -> tuple[Solution, list[int], dict[int, float]]:
    """Solve, and widen the priors of inconsistent agents until none remains.

    Also return the slots of the agents that the test identified alone, and the variance per axis
    (m²) of each disagreement that stays uncorrected. Agents that tie share an error in proportion
    to their `stated_variances` (g,).
    """
    solution = Solution(*_solve_shifts(matrix, vector, mean, prior))
    outliers: list[int] = []
    unattributed: dict[int, float] = {}
    for _ in range(MAX_OUTLIER_COUNT):
        statistics = solution.statistics.tolist()
        for slot in unattributed:
            statistics[slot] = 0.0
        largest = max(statistics)
        suspects = [slot for slot, value in enumerate(statistics) if value > TIE_RATIO * largest]
        is_identified = len(suspects) == 1
        if largest < (POSE_CHI2_GATE if is_identified else RESIDUAL_CHI2_GATE):
            break
        errors = solution.errors[suspects]
        block = get_diagonal_blocks(matrix)[suspects[0]]
        # The RMS distance by which the error moves the shared objects.
        displacement = math.sqrt(errors[0] @ block @ errors[0] / block[0, 0])
        fractions = stated_variances[suspects] / stated_variances[suspects].sum()
        # Whether the error would be within the stated covariance, had the filter no memory.
        is_plausible = displacement**2 < POSE_CHI2_GATE * stated_variances[suspects].max()
        is_correctable = is_identified or is_plausible or displacement > MIN_UNATTRIBUTED_ERROR
        if largest < POSE_CHI2_GATE and is_plausible:
            break
        if largest < POSE_CHI2_GATE or not is_correctable:
            # Only a difference between the agents' variances changes their weights.
            variance = displacement**2 / 2 * (1 - RESIDUAL_CHI2_GATE / largest)
            variances = (fractions - fractions.min()) * variance
            unattributed |= zip(suspects, variances, strict=True)
            continue
        peer_variance = np.median(np.delete(stated_variances, suspects[0]) if len(mean) > 1 else 0)
        is_anchor = stated_variances[suspects[0]] < MAX_ANCHOR_VARIANCE_RATIO * peer_variance
        if is_identified and is_anchor and displacement**2 < POSE_CHI2_GATE * peer_variance:
            # The peers agree with each other because they share a bias, so they are no majority.
            is_peer = stated_variances > MAX_ANCHOR_VARIANCE_RATIO * peer_variance
            prior = prior + np.kron(np.outer(is_peer, is_peer), np.diag([1, 1, 0]) * peer_variance)
        else:
            outliers += suspects * is_identified
            variances = np.zeros_like(solution.shifts)
            squared_errors = ((errors / UNIT_DISPLACEMENT) ** 2).sum(axis=1)
            variances[suspects] = np.outer(fractions * squared_errors, UNIT_DISPLACEMENT**2)
            prior = prior + np.diag(variances.ravel())
        solution = Solution(*_solve_shifts(matrix, vector, mean, prior))
    return solution, outliers, unattributed
