"""The kernels, with functions that describe their launches without running them.

A launch depends on tensors' shapes and addresses alone. What changes from step to step is read
from the step's inputs on the device, so one list of launches serves every step of a size.
"""
