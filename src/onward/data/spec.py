"""Data: a dataset, and how to batch it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

from torch.utils.data import DataLoader

from onward.checks import whole_number
from onward.data import loaders
from onward.data.kinds import is_indexed, refuse_a_tuple_of_tensors
from onward.data.mixing.mixture import Mixture
from onward.errors import InputError


@dataclass(frozen=True, eq=False)
class Data:
    """A dataset, and how to order and batch it. Pass it to a `Trainer` in place of the dataset.

    Args:
        dataset: has `__len__` and `__getitem__`, or else is iterable (a stream). It may also be a
            `Mixture`, or a `DataLoader`, from which the options are taken.
        collate_fn: makes a batch from a list of examples; torch's by default.
        shuffle: by default training data is shuffled anew each epoch, and other data is not.
        order: `order(epoch)` returns that epoch's indices; a sampler or a list does too. The
            global generators are seeded for it. Every epoch must have the same length.
        batches: a batch sampler, or `batches(epoch)`: lists of indices, each of which is a batch
            whatever `batch_size` is. Epochs may differ in length.
        transform: a function of each example. It runs in the workers, seeded by its position.
        shuffle_buffer: shuffle a stream through a buffer of this many examples.
        drop_last: leave out an epoch's last step if it is short.
        batch_size: for validation and prediction; by default the config's.
        per_rank: whether each rank's stream holds only its own examples. By default the ranks
            compare their first example to find out.
        first_step: the step that a stream's first example belongs to. A fit that begins at a
            later step passes over the examples of the steps between.
    """

    dataset: Any
    _: KW_ONLY
    collate_fn: Callable[[list[Any]], Any] | None = None
    shuffle: bool | None = None
    order: Callable[[int], Any] | Iterable[int] | None = None
    batches: Callable[[int], Any] | Iterable[Any] | None = None
    transform: Callable[[Any], Any] | None = None
    shuffle_buffer: int | None = None
    drop_last: bool = False
    batch_size: int | None = None
    per_rank: bool | None = None
    first_step: int = 0
    loader: DataLoader[Any] | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.dataset, DataLoader):
            self._take_from(self.dataset)
        self._check_dataset()
        object.__setattr__(self, "first_step", whole_number(self.first_step, "first_step", 0))
        for key in ("batch_size", "shuffle_buffer"):
            if (value := getattr(self, key)) is not None:
                object.__setattr__(self, key, whole_number(value, key))
        self._check_options()

    def _take_from(self, loader: DataLoader[Any]) -> None:
        options = loaders.options_of(loader)
        for key in fields(self):
            if key.name in loaders.LOADER_OPTIONS and getattr(self, key.name) is not key.default:
                raise InputError(f"Give {key.name} to the DataLoader, or pass its dataset to Data.")
        for name, value in {**options, "loader": loader}.items():
            object.__setattr__(self, name, value)

    def _check_dataset(self) -> None:
        dataset = self.dataset
        refuse_a_tuple_of_tensors(dataset)
        known = is_indexed(dataset) or self.is_stream or self.is_mixture
        if isinstance(dataset, str | bytes | dict) or not known:
            raise InputError(
                f"A {type(dataset).__name__} is no dataset: that has __len__ and __getitem__ "
                "with integer indices, or is an iterable of examples."
            )
        if is_indexed(dataset) and len(dataset) == 0:
            raise InputError(f"The {type(dataset).__name__} is empty. Check its path and filters.")

    def _check_options(self) -> None:
        own_order = self.order is not None or self.batches is not None
        if self.is_stream and (self.shuffle or own_order):
            raise InputError("A stream comes in its own order. To shuffle it, use shuffle_buffer.")
        if self.is_mixture and own_order:
            raise InputError("A Mixture has its own order, so it takes neither order nor batches.")
        if not self.is_stream and self.per_rank:
            raise InputError("per_rank is for streams. Give every rank the whole indexed dataset.")
        if not self.is_stream and self.first_step:
            raise InputError("first_step is for streams. An indexed dataset follows the step.")
        if not self.is_stream and self.shuffle_buffer:
            raise InputError("shuffle_buffer is for streams. An indexed dataset is shuffled whole.")
        if self.shuffle and self.order is not None:
            raise InputError("Give shuffle or order, not both: an order does its own shuffling.")
        if self.batches is not None and (self.shuffle or self.order is not None or self.batch_size):
            raise InputError(
                "batches decides all batches: leave out shuffle, order and batch_size."
            )
        for key in ("batches", "transform"):
            value, listed = getattr(self, key), key == "batches"
            if not (value is None or callable(value) or (listed and isinstance(value, Iterable))):
                wanted = "a batch sampler or a function" if listed else "a function of an example"
                raise InputError(f"{key} must be {wanted}, not {value!r:.80}.")
        if isinstance(self.batches, Iterator):
            raise InputError("batches is an iterator, good for one epoch. Pass what makes it.")

    @property
    def is_stream(self) -> bool:
        """Whether the dataset can only be iterated, and not indexed."""
        return not is_indexed(self.dataset) and isinstance(self.dataset, Iterable)

    @property
    def is_mixture(self) -> bool:
        """Whether the dataset is a `Mixture`."""
        return isinstance(self.dataset, Mixture)

    @property
    def workers(self) -> int:
        """How many workers a given `DataLoader` asks for. It is 0 without a loader, and for one
        that starts its own."""
        if self.loader is None or self.dataset is not self.loader.dataset:
            return 0
        return self.loader.num_workers


def as_data(data: Any) -> Data:
    return data if isinstance(data, Data) else Data(data)


def as_finite_data(data: Any) -> Data:
    """Data for validation or prediction, which must come to an end."""
    if (checked := as_data(data)).is_mixture:
        raise InputError(
            "A Mixture has no end, so it can only be trained on. Validate on its sources instead, "
            'as in validation={"web": a, "code": b}.'
        )
    return checked


def as_named_data(data: Any) -> dict[str, Data]:
    """Validation's sets by name. A lone one has the name ""."""
    if not isinstance(data, dict):
        return {"": as_finite_data(data)}
    if not data or not all(isinstance(name, str) and name and "/" not in name for name in data):
        raise InputError(
            'Validation sets need names without a slash, as in {"web": a, "code": b}, '
            f"but the keys are {[*data][:5]}."
        )
    sets = {}
    for name, dataset in data.items():
        try:
            sets[name] = as_finite_data(dataset)
        except InputError as error:
            raise InputError(f"The validation set {name!r}: {error}") from None
    return sets
