"""What the user says about a table."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from sparktrain.tabular.columns.schema import ClassValue, TableSchema


@dataclass(frozen=True)
class Request:
    """The survey's settings.

    Attributes:
        names: The columns that may become features.
        categorical: Columns, or fields such as "address.zip", that hold categories.
        text: Those that hold free text.
        required: Columns that are refused, like those above, if they cannot be used.
        left_out: Names, such as "user.id", of fields that are no features though their struct is.
        classes: The label's values, in the order that the user wants.
        formats: The decimal mark and the order of dates, if the user chose them.
        zone: The session's time zone.
        earlier: The schema of the model that training starts from.
    """

    names: Sequence[str]
    labels: Sequence[str]
    has_classes: bool
    categorical: Collection[str] = ()
    text: Collection[str] = ()
    required: Collection[str] = ()
    left_out: Collection[str] = ()
    classes: Sequence[ClassValue] | None = None
    exposure: str | None = None
    missing_values: Collection[str] = ()
    formats: Collection[str] = ()
    most_categories: int | None = None
    lenient: bool = False
    zone: str = "UTC"
    earlier: TableSchema | None = None

    @cached_property
    def missing(self) -> list[str]:
        """As `TableSchema.missing_values`."""
        known = self.earlier.missing_values if self.earlier else []
        return sorted({str(value).strip().lower() for value in (*self.missing_values, *known)})

    @cached_property
    def _kinds(self) -> dict[str, str]:
        known = self.earlier.features if self.earlier else []
        kinds = dict.fromkeys(map(str.lower, self.categorical), "category")
        kinds |= dict.fromkeys(map(str.lower, self.text), "text")
        return kinds | {feature.name.lower(): feature.kind for feature in known}

    @cached_property
    def _left_out(self) -> set[str]:
        return {name.replace("`", "").lower() for name in self.left_out}

    def leaves_out(self, path: Sequence[str | int]) -> bool:
        """Whether a column's name and the fields below it lead into one that is left out."""
        names = (".".join(map(str, path[:depth])) for depth in range(2, len(path) + 1))
        return any(name.lower() in self._left_out for name in names)

    def leaves_out_part_of(self, column: str) -> bool:
        return any(name.startswith(f"{column.lower()}.") for name in self._left_out)

    def kind_of(self, name: str, column: str) -> str | None:
        """The kind that the user or the earlier model gives to this part of a column."""
        return self._kinds.get(name.lower()) or self._kinds.get(column.lower())
