"""Domains, and samplers for their inside and their boundary. See docs/geometry.md."""

from onward.physics.geometry.domain import Domain, SpaceTime
from onward.physics.geometry.mesh import Mesh
from onward.physics.geometry.polygon import Polygon
from onward.physics.geometry.sampling import DomainSampler, Sampler
from onward.physics.geometry.shapes import Box, Cylinder, Disk, Interval, Sphere, product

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
