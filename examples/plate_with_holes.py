"""Steady heat in a plate that is held at 1 on its outer edge, and at 0 in four holes.

    python examples/plate_with_holes.py [EXPORT]

EXPORT is a solution to compare with, such as COMSOL's text export, with the columns x, y and u.
"""

import sys

from onward import TrainingConf, TrainState, setup
from onward.physics import (
    MLP,
    AdamThenGaussNewton,
    Box,
    Constraint,
    Disk,
    Inferencer,
    Problem,
    Validator,
    laplacian,
    load_fields,
)

conf = TrainingConf(max_steps=150, print_stats_freq=50)
setup(conf)

square = Box([-0.5, -0.5], [0.5, 0.5])
holes = [Disk((x, y), 0.1) for x in (-0.3, 0.3) for y in (-0.3, 0.3)]
plate = square
for hole in holes:
    plate -= hole

constraints = {
    "pde": Constraint(lambda model, x: laplacian(model(x), x), plate.interior(), batch_size=512),
    "edge": Constraint(None, plate.boundary(of=square), target=1, batch_size=128, weight=1e4),
    "holes": Constraint(None, plate.boundary(of=holes), target=0, batch_size=128, weight=1e4),
}
recorder = Inferencer(plate.interior("sobol")(4096))
if sys.argv[1:]:
    export = load_fields(sys.argv[1])
    recorder = Validator(export.columns("x", "y"), export["u"])

model = MLP(2, 1, width=16, depth=3).double()
state = TrainState(model, AdamThenGaussNewton(model.parameters(), damping=1e-4, memory=0.5))
Problem(constraints, conf).trainer(state, [recorder], run_dir="runs/plate").fit()
