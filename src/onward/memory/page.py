"""What a page says about a trace."""

import re
from collections import defaultdict

import numpy as np

from onward.console import format_bytes
from onward.memory.storage_tracker import KINDS
from onward.memory.trace import LiveTensor, MemoryTrace, in_words
from onward.report.html.parts import AreaChart, Facts, Section, Table

_MOST_ROWS = 30
# Those that last lie at the bottom, so that the chart's layers stay flat.
# Empty ones are drawn too, so that a kind has the same colour on every page.
_LAYERS = ("weights", "masters", "optimizer", "gradients", "other", "activations")


def trace_sections(trace: MemoryTrace) -> list[Section]:
    return [
        Section("Live tensors", [_headline(trace), _chart(trace)]),
        Section("Alive at the peak", [_tensors(trace)]),
        Section("The peak of each phase", [_phases(trace)]),
    ]


def _headline(trace: MemoryTrace) -> Facts:
    kinds = {kind.capitalize(): format_bytes(size) for kind, size in trace.peak_by_kind.items() if size}
    return Facts({"Peak": format_bytes(trace.peak_bytes), **kinds, "Reached at": in_words(trace.peak_place)})


def _chart(trace: MemoryTrace) -> AreaChart:
    size, unit = (2**30, "GiB") if trace.peak_bytes >= 2**31 else (2**20, "MiB")
    layers = {kind: trace.by_kind[:, KINDS.index(kind)] / size for kind in _LAYERS}
    operations = np.arange(len(trace.places))
    return AreaChart("Memory by kind", "operation", unit, operations, layers, f"peak {format_bytes(trace.peak_bytes)}")


def _tensors(trace: MemoryTrace) -> Table:
    """A model repeats its blocks, so tensors that differ only in the block's number share a row."""
    alike: dict[tuple[str, ...], list[LiveTensor]] = defaultdict(list)
    for tensor in trace.at_peak:
        made_by = "" if tensor.origin.phase == "start" or tensor.name else _short(tensor.origin.operation)
        owner = re.sub(r"(?<![^.])\d+(?=\.)", "*", tensor.name or tensor.origin.module)
        alike[tensor.kind, owner, made_by, str(list(tensor.shape)), tensor.dtype].append(tensor)
    groups = sorted(alike.items(), key=lambda group: -sum(tensor.size for tensor in group[1]))
    if rest := [tensor for _, tensors in groups[_MOST_ROWS:] for tensor in tensors]:
        groups[_MOST_ROWS:] = [(("", "all the rest", "", "", ""), rest)]
    rows = []
    for words, tensors in groups:
        size = sum(tensor.size for tensor in tensors)
        rows.append([format_bytes(size), f"{size / trace.peak_bytes:.1%}", f"{len(tensors):,}", *words])
    return Table(["Size", "Share", "Tensors", "Kind", "Weight or module", "Made by", "Shape", "Dtype"], rows)


def _short(operation: str) -> str:
    """The full names of the attention kernels would squeeze every other column."""
    return re.sub(r"^scaled_dot_product_|_for_cpu", "", operation.lstrip("_"))


def _phases(trace: MemoryTrace) -> Table:
    peaks = trace.peak_by_phase
    steps, phases = (list(dict.fromkeys(keys)) for keys in zip(*peaks, strict=True))
    rows = [
        [str(step), *(format_bytes(peaks[step, phase]) if (step, phase) in peaks else "" for phase in phases)]
        for step in steps
    ]
    return Table(["Step", *phases], rows)
