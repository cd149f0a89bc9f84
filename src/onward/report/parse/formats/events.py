"""TensorBoard's event files, through TensorBoard's own reader."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from onward.errors import import_extra
from onward.report.parse.assemble import runs_from
from onward.report.parse.columns import LogRows
from onward.report.parse.log_file import LogFile
from onward.report.parse.run_log import RunLog


def is_event_file(path: Path) -> bool:
    with path.open("rb") as file:
        return b"\x1a\rbrain.Event:" in file.read(64)


def read(source: LogFile, later_files: Sequence[Path] = ()) -> list[RunLog]:
    """Every launch of a run writes a new file in the same folder. `later_files` are those after the first."""
    if not is_event_file(source.path):
        return []
    rows = LogRows(source)
    scalars = (scalar for path in (source.path, *later_files) for scalar in _scalars(path))
    for place, (tag, *cells) in enumerate(scalars, 1):
        if not tag.endswith(" vs samples"):  # Megatron writes each figure again, with samples in place of the step
            rows.add(place, ("global step", "timestamp", tag), cells)
    return runs_from(rows, "tensorboard_events")


def _scalars(path: Path) -> Iterator[tuple[str, int, float, float]]:
    purpose = f"Reading the event file {path}"
    loader = import_extra("tensorboard.backend.event_processing.event_file_loader", "tensorboard", purpose)
    tensors = import_extra("tensorboard.util.tensor_util", "tensorboard", purpose)
    for event in loader.LegacyEventFileLoader(str(path)).Load():
        for value in event.summary.value:
            if value.HasField("simple_value"):
                yield value.tag, event.step, event.wall_time, value.simple_value
            elif value.HasField("tensor") and not value.tensor.tensor_shape.dim:
                tensor = tensors.make_ndarray(value.tensor)
                if tensor.dtype.kind in "fiu":
                    yield value.tag, event.step, event.wall_time, float(tensor)
