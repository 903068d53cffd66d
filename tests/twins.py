"""A twin for the simulators' tests."""

import math

import numpy as np

from cpcore.world.scene import Frame


def make_twin(time, x, y, yaw, speed=0.0):
    velocity = [[speed * math.cos(yaw), speed * math.sin(yaw)]]
    box = np.array([[x, y, yaw, 4.5, 1.8]])
    return Frame(time, ("real",), np.array(["car"]), box, np.array(velocity))


def make_circling_twin(step, radius=23.4, speed=6.0, start=0.0):
    angle = start + speed / radius * step / 10
    x, y = radius * math.cos(angle), radius * math.sin(angle)
    return make_twin(step / 10, x, y, math.remainder(angle + math.pi / 2, math.tau), speed)
