"""The ground truth (scenes and simulators), and the sensor and channel models."""
