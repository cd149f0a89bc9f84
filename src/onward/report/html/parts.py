"""What a page is made of. All text is shown as text: none of it is taken as HTML."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from numpy.typing import ArrayLike

from onward.report.wording import figure

Tone = Literal["", "good", "bad", "note"]


@dataclass(frozen=True)
class Paragraph:
    """A sentence or a table's cell that is more than a plain string."""

    text: str
    tone: Tone = ""
    label: str = ""  # stands in front of a sentence


@dataclass(frozen=True)
class Sentences:
    items: Sequence[str | Paragraph]


@dataclass(frozen=True)
class Facts:
    """Headline figures by their labels."""

    items: Mapping[str, str]
    title: str = ""


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str | Paragraph]]
    title: str = ""


@dataclass(frozen=True)
class Excerpt:
    """Text that keeps its line breaks, with a remark under it."""

    text: str
    remark: str = ""
    tone: Tone = ""  # of the remark


@dataclass(frozen=True)
class Excerpts:
    """A table of running text, in columns of equal width."""

    header: Sequence[str]
    rows: Sequence[Sequence[Excerpt]]
    title: str = ""


@dataclass(frozen=True)
class Line:
    label: str  # for the legend, which is left out if no line has one
    x: ArrayLike
    y: ArrayLike
    colour: int | None = None  # a place in the palette, to keep a run's colour across charts
    dashed: int = 0  # 0 is solid, and each further number is another pattern


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    label: str = ""


@dataclass(frozen=True)
class Rules:
    """Dotted lines across the whole height of a chart."""

    label: str
    x: Sequence[float]
    colour: int


@dataclass(frozen=True)
class LineChart:
    """The labels of the axes name their units. Values that are not finite are left out."""

    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    marks: Sequence[Mark] = ()
    from_zero: bool = False
    allow_log: bool = False  # a logarithmic y axis, if the values span a wide range
    rules: Sequence[Rules] = ()
    scales_to_late: bool = False  # whether the first steps may run off the top


@dataclass(frozen=True)
class AreaChart:
    """Layers stacked from the first upwards, with the peak of their sum marked."""

    title: str
    x_label: str
    y_label: str
    x: ArrayLike
    layers: Mapping[str, ArrayLike]
    peak_label: str = ""  # by default, the peak's value


@dataclass(frozen=True)
class BarChart:
    title: str
    unit: str
    bars: Mapping[str, float]
    write: Callable[[float], str] = figure


PagePart = Sentences | Facts | Table | Excerpts | LineChart | AreaChart | BarChart


@dataclass(frozen=True)
class Section:
    title: str
    parts: Sequence[PagePart]
