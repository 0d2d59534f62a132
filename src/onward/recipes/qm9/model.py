"""An SE(3)-equivariant attention network on scalar and vector features.

Each atom has scalars s, which ignore rotations, and vectors v, which turn with the molecule.
Vectors are only ever scaled, added and multiplied into dot products, and positions enter only as
differences, so the prediction depends on neither the frame nor the order of the atoms.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onward.errors import InputError
from onward.recipes.qm9.molecules import ELEMENTS

_TYPICAL_ATOMS = 18


def radial_basis(positions: Tensor, present: Tensor, count: int, cutoff: float) -> Tensor:
    """[B, count, N, N]: bells over each pair's distance, narrowest at the lengths of bonds.
    They fade to 0 at the cutoff, and are 0 for padding and for an atom with itself."""
    distance = torch.cdist(positions, positions, compute_mode="donot_use_mm_for_euclid_dist")
    others = ~torch.eye(present.shape[1], dtype=torch.bool, device=present.device)
    near = present[:, :, None] & present[:, None] & others & (distance < cutoff)
    fade = near * (1 + torch.cos(distance * (math.pi / cutoff))) / 2
    place = (distance.clamp(min=0.1) / 0.9).log() * ((count - 1) / math.log(cutoff / 0.9))
    centres = torch.arange(count, device=present.device)[:, None, None]
    # Without the clamp, the tails are subnormal numbers, on which a CPU is very slow.
    bells = (place[:, None] - centres).square_().mul_(-0.5).clamp_(min=-20).exp_()
    return bells * fade[:, None]


class Block(nn.Module):
    """Attention between atoms, then an exchange between each atom's scalars and vectors."""

    def __init__(self, width: int, vectors: int, heads: int, radial: int) -> None:
        super().__init__()
        self.heads, self.sizes = heads, [width, width, width, vectors]
        self.norm, self.mix_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project = nn.Linear(width, sum(self.sizes))
        self.filter = nn.Linear(radial, heads, bias=False)
        self.output = nn.Linear(width, width)
        self.pair = nn.Linear(vectors, 2 * vectors, bias=False)
        self.mix = nn.Sequential(
            nn.Linear(width + 2 * vectors, 2 * width),
            nn.SiLU(),
            nn.Linear(2 * width, width + vectors),
        )

    def forward(self, s: Tensor, v: Tensor, x: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
        """s is [B, N, width], v is [B, N, 3, vectors] and x is [B, N, 3, 1]."""
        s, v = self.attend(s, v, x, basis)
        left, right = self.pair(v).chunk(2, -1)
        lengths = (left.square().sum(2) + 1e-2).sqrt()
        update = self.mix(torch.cat([self.mix_norm(s), lengths, (left * right).sum(2)], -1))
        change, gate = update.split([s.shape[-1], v.shape[-1]], -1)
        return s + change, v + gate[:, :, None] * right

    def attend(self, s: Tensor, v: Tensor, x: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
        def by_head(features: Tensor) -> Tensor:
            return torch.unflatten(features, -1, (self.heads, -1)).movedim(-2, 1)

        query, key, value, pull = self.project(self.norm(s)).split(self.sizes, -1)
        query, key = by_head(query), by_head(key)
        # A sigmoid rather than a softmax, so that an atom can count its neighbours.
        attention = torch.sigmoid(query / math.sqrt(query.shape[-1]) @ key.mT)
        filters = torch.bmm(self.filter.weight.expand(len(s), -1, -1), basis.flatten(2))
        attention = attention * filters.view_as(attention)
        # Atom j sends atom i the vector v_j + pull_j (x_j - x_i). Taking x_i out of the sum over
        # j leaves one matrix product, and no features for each pair.
        parts = [by_head(value), by_head(pull), by_head(v + pull[:, :, None] * x).flatten(3)]
        received = (attention @ torch.cat(parts, -1)).split([p.shape[-1] for p in parts], -1)
        value, pull = (part.movedim(1, -2).flatten(2) for part in received[:2])
        vectors = received[2].unflatten(-1, (3, -1)).movedim(1, -2).flatten(3)
        return s + self.output(value), v + vectors - pull[:, :, None] * x


class EquivariantAttention(nn.Module):
    """Predicts a property in its real unit: a sum of reference values over the atoms, plus the
    network's output times `scale`."""

    elements: Tensor
    reference: Tensor
    scale: Tensor

    def __init__(
        self, width: int, vectors: int, heads: int, layers: int, radial: int, cutoff: float
    ) -> None:
        super().__init__()
        if min(width, vectors, heads, radial - 1, cutoff - 1) <= 0:
            raise InputError("The model's sizes must be above 0, and radial and cutoff above 1.")
        if width % heads or vectors % heads:
            raise InputError(f"model.width and model.vectors must be multiples of {heads} heads.")
        self.vectors, self.radial, self.cutoff = vectors, radial, cutoff
        self.embed = nn.Linear(len(ELEMENTS) * (1 + radial), width)
        self.blocks = nn.ModuleList(Block(width, vectors, heads, radial) for _ in range(layers))
        self.head = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 3)
        )
        self.register_buffer("elements", torch.tensor([*ELEMENTS.values()]), persistent=False)
        # In single precision, a total energy of 10,000 eV would be rounded to a meV.
        self.register_buffer("reference", torch.zeros(len(ELEMENTS) + 1, dtype=torch.float64))
        self.register_buffer("scale", torch.ones((), dtype=torch.float64))

    def standardise(self, z: Tensor, targets: Tensor) -> None:
        """Fit a value for each element and a constant, and scale what they leave to variance 1."""
        counts, values = self._composition(z).cpu().numpy(), targets.numpy()
        reference = np.linalg.lstsq(counts, values, rcond=None)[0]
        self.reference.copy_(torch.from_numpy(reference))
        self.scale.fill_(max((values - counts @ reference).std(), 1e-3))

    def _composition(self, z: Tensor) -> Tensor:
        counts = (z.to(self.elements.device)[..., None] == self.elements).sum(1)
        return F.pad(counts, (0, 1), value=1).double()

    def forward(self, z: Tensor, positions: Tensor) -> Tensor:
        """z is [B, N], padded at the end with 0, and positions are [B, N, 3], in Å."""
        present = z > 0
        kinds = (z[..., None] == self.elements).to(positions.dtype)
        basis = radial_basis(positions, present, self.radial, self.cutoff)
        # An atom starts from its element, and from how far away the atoms of each element are.
        around = (basis.flatten(1, 2) @ kinds).unflatten(1, (self.radial, -1)).movedim(1, 2)
        s = self.embed(torch.cat([4 * kinds, around.flatten(2)], -1))
        v = s.new_zeros(*z.shape, 3, self.vectors)
        x = (positions - positions[:, :1])[..., None]  # Small numbers round less.
        for block in self.blocks:
            s, v = block(s, v, x, basis)
        # Energies add up over the atoms, whereas an orbital sits on a few of them.
        share, level, score = self.head(s).unbind(-1)
        weights = score.masked_fill(~present, -math.inf).softmax(1)
        output: Tensor = (share * present / _TYPICAL_ATOMS + weights * level).sum(1)
        return self._composition(z) @ self.reference + self.scale * output.double()
