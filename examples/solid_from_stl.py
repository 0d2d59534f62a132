"""Laplace's equation inside a solid from an STL or OBJ file, by default a ring.

    python examples/solid_from_stl.py [MESH]

The surface is held at the potential of a charge outside it. So that is the solution inside too,
whatever the shape is, and the error can be measured. ParaView opens the run's .vtu files.
"""

import sys

import trimesh

from onward import TrainingConf, TrainState, setup
from onward.physics import MLP, AdamThenGaussNewton, Constraint, Mesh, Problem, Validator, laplacian

conf = TrainingConf(max_steps=60, print_stats_freq=20)
setup(conf)

if not sys.argv[1:]:
    trimesh.creation.torus(major_radius=30, minor_radius=10).export("ring.stl")
solid = Mesh(sys.argv[1] if sys.argv[1:] else "ring.stl")
lower, upper = solid.bounds
centre, size = (lower + upper) / 2, float((upper - lower).max()) / 2


class Potential(MLP):
    def forward(self, x):  # A network wants inputs near [−1, 1], whatever the file's units are.
        return super().forward((x - centre.to(x)) / size)


def of_the_charge(x):
    return size / (x - (centre + 1.2 * size).to(x)).norm(dim=1)


def laplace(model, x):
    return size**2 * laplacian(model(x), x)


constraints = {
    "pde": Constraint(laplace, solid.interior(), batch_size=384),
    "surface": Constraint(None, solid.boundary(), target=of_the_charge, batch_size=256, weight=100),
}
score = Validator(solid.interior("sobol")(4096), of_the_charge)
model = Potential(3, 1, width=16, depth=2).double()
state = TrainState(model, AdamThenGaussNewton(model.parameters(), memory=0.5))
Problem(constraints, conf).trainer(state, [score], run_dir="runs/solid").fit()
