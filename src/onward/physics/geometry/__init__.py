"""Domains, and samplers for their inside and their boundary. See docs/reference/geometry.md."""

from onward.physics.geometry.domain import Box, Domain, Interval, SpaceTime, product
from onward.physics.geometry.mesh import Mesh
from onward.physics.geometry.polygon import Polygon
from onward.physics.geometry.sampling import DomainSampler, Sampler
from onward.physics.geometry.shapes import Cylinder, Disk, Sphere

__all__ = [
    "Box",
    "Cylinder",
    "Disk",
    "Domain",
    "DomainSampler",
    "Interval",
    "Mesh",
    "Polygon",
    "Sampler",
    "SpaceTime",
    "Sphere",
    "product",
]
