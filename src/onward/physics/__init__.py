"""Physics-informed training on the ordinary Trainer."""

from onward.physics.adaptive import CausalWeights, ResidualSampling
from onward.physics.constraints import Constraint, IntegralConstraint, PeriodicConstraint
from onward.physics.datafiles import FieldData, load_fields
from onward.physics.derivatives import divergence, gradient, hessian, laplacian
from onward.physics.geometry import Box, Cylinder, Disk, Domain, Interval, Mesh, Polygon, Sphere
from onward.physics.networks import MLP, FourierFeatures, PeriodicFeatures, PirateNet
from onward.physics.optimizer import AdamThenGaussNewton, AdamThenLBFGS
from onward.physics.problem import Problem
from onward.physics.recorders import ConstraintRecorder, Inferencer, Monitor, Validator
from onward.physics.weak import WeakConstraint
from onward.physics.weighting import gradient_norm_weights, ntk_weights, plain_sum

__all__ = [
    "MLP",
    "AdamThenGaussNewton",
    "AdamThenLBFGS",
    "Box",
    "CausalWeights",
    "Constraint",
    "ConstraintRecorder",
    "Cylinder",
    "Disk",
    "Domain",
    "FieldData",
    "FourierFeatures",
    "Inferencer",
    "IntegralConstraint",
    "Interval",
    "Mesh",
    "Monitor",
    "PeriodicConstraint",
    "PeriodicFeatures",
    "PirateNet",
    "Polygon",
    "Problem",
    "ResidualSampling",
    "Sphere",
    "Validator",
    "WeakConstraint",
    "divergence",
    "gradient",
    "gradient_norm_weights",
    "hessian",
    "laplacian",
    "load_fields",
    "ntk_weights",
    "plain_sum",
]
