"""The time that a shape takes to draw points, and to give their distances."""

import time
from functools import partial
from statistics import median

import torch
import trimesh

from benchmarks.measure import alternate, print_table
from onward.physics import Box, Disk, Mesh

POINTS = 2000
MOST_ROUNDS = 5  # A round of the largest mesh takes seconds.


def plate():
    shape = Box([-1, -1], [1, 1])
    for x in (-0.5, 0.5):
        for y in (-0.5, 0.5):
            shape -= Disk((x, y), 0.2)
    return shape


def shapes():
    """Each shape's name, and the function that builds it."""
    yield "A plate with four holes", plate
    tilt = trimesh.transformations.rotation_matrix(0.7, [1, 1, 0])
    meshes = [
        ("A ball of {:,} triangles", trimesh.creation.icosphere(4)),
        ("A torus of {:,} triangles", trimesh.creation.torus(1, 0.1, 64, 40)),
        ("A tilted pipe of {:,} slivers", trimesh.creation.annulus(0.8, 1, 3, 600, tilt)),
        ("A ball of {:,} triangles", trimesh.creation.icosphere(7)),
    ]
    for name, mesh in meshes:
        yield name.format(len(mesh.faces)), partial(Mesh, mesh)


def cpu_time(work, *arguments):
    started = time.process_time()
    work(*arguments)
    return time.process_time() - started


def row(name, build, rounds):
    started = time.process_time()
    shape = build()
    building = time.process_time() - started
    turns = {
        "interior": partial(cpu_time, shape.interior(), POINTS),
        "boundary": partial(cpu_time, shape.boundary(), POINTS),
        "signed_distance": partial(cpu_time, shape.signed_distance, shape.interior()(POINTS)),
    }
    seconds = [building, *map(median, alternate(turns, rounds).values())]
    return [name, *(f"{1e3 * value:,.{1 if value < 0.01 else 0}f} ms" for value in seconds)]


def geometry(options):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    Mesh(trimesh.creation.box())  # loads whatever is imported late
    print(f"CPU time for {POINTS:,} points, after the first call:\n")
    rows = (row(name, build, min(options.rounds, MOST_ROUNDS)) for name, build in shapes())
    print_table(["Shape", "Building it", "`interior`", "`boundary`", "`signed_distance`"], rows)
