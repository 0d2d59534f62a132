"""What a shape has to provide in order to be sampled, measured and combined."""

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor

from onward.errors import InputError
from onward.physics.geometry.sampling import Candidates, Spread


class Region:
    """A shape as the other modules see it. Domain adds what users call.

    Points are float64 on the CPU, except those of `_distance`.
    """

    dim: int

    @cached_property
    def bounds(self) -> tuple[Tensor, Tensor]:
        """The lower and the upper corner of a box around the region."""
        raise self._lacks("bounds")

    @cached_property
    def volume(self) -> float:
        """The measure of the inside: a length, an area or a volume."""
        raise self._lacks("volume")

    @cached_property
    def surface_area(self) -> float:
        """The measure of the boundary: a number of ends, a perimeter or an area."""
        raise self._lacks("surface_area")

    def _inside(self, unit: Tensor) -> Tensor:
        """A map from the unit cube that keeps an even spread even."""
        raise self._lacks("_inside")

    def _surface(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        """The same onto the boundary, with outward unit normals."""
        raise self._lacks("_surface")

    def _distance(self, x: Tensor) -> Tensor:
        """The signed distance, in the dtype and on the device of `x`."""
        raise self._lacks("_distance")

    def _interior(self) -> Spread:
        def volume() -> float:
            return self.volume

        return Spread(self.dim, lambda unit: Candidates.of(self._inside(unit)), volume, volume)

    def _boundary(self, of: Sequence["Region"] = ()) -> Spread:
        """The boundary, or the part of it that it shares with any of some shapes."""

        def area() -> float:
            return self.surface_area

        def place(unit: Tensor) -> Candidates:
            return Candidates.of(*self._surface(unit))

        whole = Spread(self.dim, place, area, area, discrete=self.dim == 1)
        return whole if self in of else self._along(whole, of)

    def _along(self, spread: Spread, shapes: Sequence["Region"]) -> Spread:
        def touches_any(x: Tensor) -> Tensor:
            first, *others = (
                shape._touches(x, max(self._tolerance, shape._tolerance)) for shape in shapes
            )
            return sum(others, first)

        return spread.where(touches_any if shapes else None)

    def _contains(self, x: Tensor) -> Tensor:
        """Points of the boundary may come out either way."""
        return self._distance(x) <= 0

    def _touches(self, x: Tensor, tolerance: float) -> Tensor:
        return self._distance(x).abs() <= tolerance

    @cached_property
    def _magnitude(self) -> float:
        """The largest coordinate, which sets the size of rounding errors."""
        return max(float(corner.abs().max()) for corner in self.bounds)

    @cached_property
    def _tolerance(self) -> float:
        """Faces nearer than this coincide. It allows for float32, in which STL files are saved."""
        return min(3e-7 * self._magnitude, 1e-4 * self._thinnest_side())

    def _thinnest_side(self) -> float:
        lower, upper = self.bounds
        return float((upper - lower).min())

    def _lacks(self, name: str) -> InputError:
        return InputError(
            f"This needs {name}, which the class {type(self).__name__} doesn't define. "
            "See 'A shape of your own' in docs/reference/geometry.md."
        )
