"""Finds chains of steps that pass large images to one another, and runs each chain in bands."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from ..._kernels.machine import Machine, ceil_div
from ..._runtime.bands import Member, Reading, in_bands
from ..._runtime.launch import Launch, flattened
from ..._runtime.symbolic import sym_call, sym_max, sym_min
from ..._runtime.views import View, dense_strides
from ..._system import l2_bytes
from ..planner import ByLines, Planner

# Shares of one core's L2: an image of which each thread has less gains nothing, and the rings and weights must fit.
_LARGE, _ROOM = 0.1, 0.75
_LEAST_PIXELS = 48  # in a band
_LEAST_LINES = 4  # for each thread
# Shares of the work that may be done twice: for more tasks than threads, and at all.
_LITTLE_TWICE, _MOST_TWICE = 0.03, 0.12


def _is_large(machine: Machine, image: View) -> bool:
    return image.numel * image.dtype.itemsize > machine.threads * int(l2_bytes() * _LARGE)


def offer_by_lines(planner: Planner, step: ByLines) -> None:
    """Of the last step so far."""
    if any(_is_large(planner.machine, image) for image in (step.result, *(view for view, _ in step.reads))):
        planner.by_lines[len(planner.steps) - 1], planner.is_repeatable = step, False


def _line_bytes(image: View) -> int:
    return image.shape[2] * image.shape[3] * image.dtype.itemsize


def _is_whole(view: View, image: View) -> bool:
    is_same = (view.buffer, view.dtype, view.offset, view.shape) == (image.buffer, image.dtype, 0, image.shape)
    return is_same and view.has_strides(dense_strides(image.shape))


class _Chain(NamedTuple):
    """Steps from the last backwards. The result of each but that one has a single reader, which is among them."""

    steps: list[ByLines]
    readings: list[Reading]

    def with_step(self, step: ByLines) -> _Chain | None:
        """None unless one of the chain's steps reads its result just as it was written."""
        for place, reader in enumerate(self.steps):
            for view, window in reader.reads:
                if _is_whole(view, step.result) and _is_whole(step.result, view):
                    reach = (window.taps - 1) * window.dilation + 1
                    reading = Reading(len(self.steps) - place, window.step, window.start, reach)
                    return _Chain([*self.steps, step], [*self.readings, reading])
        return None

    def _lines(self, band: int) -> list[int]:
        """The most that each step makes for a band of the last one's."""
        counts = [band]
        for reading in self.readings[1:]:
            counts.append((counts[-reading.later] - 1) * reading.step + reading.reach)
        return counts

    def _bytes(self, lines: list[int]) -> int:
        return sum(count * _line_bytes(step.result) for step, count in zip(self.steps, lines))

    def _tallest_band(self) -> int:
        room = int(l2_bytes() * _ROOM) - sum(step.weight_bytes for step in self.steps)
        fixed, with_one = (self._bytes(self._lines(band)) for band in (0, 1))
        return (room - fixed) // (with_one - fixed)

    def _twice(self) -> float:
        """What share of an image's work is done twice at a cut between two tasks."""
        shared = self._bytes([sym_max(count, 0) for count in self._lines(0)])
        return shared / self._bytes([step.result.shape[1] for step in self.steps])

    def pays(self, machine: Machine) -> bool:
        images, lines, pixels, _ = self.steps[0].result.shape
        return sym_call(_pays, machine.threads, images, lines, self._twice(), self._tallest_band() * pixels)

    def launches(self, machine: Machine) -> list[Launch]:
        images, lines, _, _ = self.steps[0].result.shape
        tasks = sym_call(_task_count, machine.threads, images, lines, self._twice())
        most = sym_min(ceil_div(images * lines, tasks), lines)
        band = ceil_div(most, ceil_div(most, self._tallest_band()))
        members = [
            Member(step.launch(Machine(machine.isa, 1), count), step.result, count, reading)
            for step, count, reading in zip(self.steps, self._lines(band), self.readings)
        ]
        return in_bands(members[::-1], tasks, sym_min(tasks, machine.threads), machine.isa)


def _cuts(images: int, tasks: int) -> float:
    """How many fall inside an image, on average."""
    return sum(task * images % tasks > 0 for task in range(tasks)) / images


def _pays(threads: int, images: int, lines: int, twice: float, band_pixels: int) -> bool:
    is_shared_well = images * lines >= _LEAST_LINES * threads and _cuts(images, threads) * twice <= _MOST_TWICE
    return is_shared_well and band_pixels >= _LEAST_PIXELS


def _task_count(threads: int, images: int, lines: int, twice: float) -> int:
    """Several a thread, so that a late thread can be helped, where that repeats little."""
    counts = [each * threads for each in (4, 2) if threads > 1 and each * threads <= images * lines]
    return next((count for count in counts if _cuts(images, count) * twice <= _LITTLE_TWICE), threads)


def run_in_bands(planner: Planner) -> None:
    """Once all steps are known. Each keeps its place in the list."""
    offers, machine = planner.by_lines, planner.machine
    if not any(at - 1 in offers for at in offers):
        return
    steps: list[Any] = [flattened(each, machine.isa) if isinstance(each, Launch) else each for each in planner.steps]
    uses = Counter(buffer for step in steps if isinstance(step, Launch) for buffer in step.args.buffers)  # type: ignore[attr-defined]
    first = len(steps)
    for last in sorted(offers, reverse=True):
        if last >= first:
            continue
        chain, first = _Chain([offers[last]], [Reading()]), last
        while (step := offers.get(first - 1)) and step.result.buffer.in_arena and uses[step.result.buffer] == 2:
            longer = chain.with_step(step) if _is_large(machine, step.result) else None
            if longer is None or not longer.pays(machine):
                break
            chain, first = longer, first - 1
        if first < last:
            steps[first : last + 1] = chain.launches(machine)
    planner.steps = steps
