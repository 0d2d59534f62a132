"""Physics-informed training on the ordinary Trainer. See docs/physics.md."""

from onward.physics.constraints import Constraint
from onward.physics.derivatives import divergence, gradient, hessian, laplacian
from onward.physics.geometry import Box, Disk, Interval
from onward.physics.optimizer import AdamThenLBFGS
from onward.physics.problem import Problem
from onward.physics.recorders import ConstraintRecorder, Inferencer, Monitor, Validator
from onward.physics.weak import WeakConstraint
from onward.physics.weighting import gradient_norm_weights, ntk_weights, plain_sum

__all__ = [
    "AdamThenLBFGS",
    "Box",
    "Constraint",
    "ConstraintRecorder",
    "Disk",
    "Inferencer",
    "Interval",
    "Monitor",
    "Problem",
    "Validator",
    "WeakConstraint",
    "divergence",
    "gradient",
    "gradient_norm_weights",
    "hessian",
    "laplacian",
    "ntk_weights",
    "plain_sum",
]
