"""Runs several launches together, a band of an image's lines at a time, so that their results stay in the cache.

Each launch but the last writes into a ring in the thread's scratch, which holds only the lines that its reader still
needs. Kernels know nothing of rings: they address whole tensors, whose start is moved before each band.
"""

from __future__ import annotations

import array
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._codegen.control import blocks, call_address, call_c, loop, when
from .._codegen.isa import Isa
from .._codegen.jit import code_of
from .._codegen.memory import Pointer, Variable
from .._codegen.values import Number, Value, larger, smaller
from .launch import FAULT_SLOT, OFFSET_BITS, AddressTable, Flat, Int, Launch, LaunchRoutine, flattened, pointer_of
from .memory import CACHE_LINE, round_up
from .symbolic import example_of, sym_max
from .threads import NANOSECONDS, STEP_WORDS, now
from .views import Buffer, View

# The first of the result's pixels that a launch is to make, and where to stop. A launch that runs alone makes all.
BAND = View.of_constant(torch.tensor([0, 1 << 62], device="cpu"))

# Members have slots of their own: the program's first three, the band, each member's ring, and then other buffers.
_BAND_SLOT, _FIRST_RING_SLOT = FAULT_SLOT + 1, FAULT_SLOT + 2
# For each member, the first line in its ring, the lines that it makes for this band, and its time.
_TOP, _FIRST, _STOP, _SPENT, _STATE_WORDS = range(5)


class Reading(NamedTuple):
    """Line y of the result of a member so much `later` reads `reach` lines of this one's, from `y * step + start`."""

    later: Int = 0
    step: Int = 1
    start: Int = 0
    reach: Int = 1


class Member(NamedTuple):
    launch: Launch
    result: View  # (image, line, pixel, channel), which is dense unless it is the last
    most_lines: Int  # for one band
    reading: Reading


class _Head(NamedTuple):
    members: Int
    buffers: Int  # their pointers follow the members' records. The first is of the table of entries.
    images: Int
    band_lines: Int
    tasks: Int
    threads: Int
    scratch_at: Int  # of the members' own


class _Record(NamedTuple):
    words_at: Int
    tasks: Int
    lines: Int
    line_pixels: Int
    line_bytes: Int
    ring_at: Int
    later: Int  # from here on, a Reading
    step: Int
    start: Int
    reach: Int


_HEAD_WORDS, _RECORD_WORDS = len(_Head._fields), len(_Record._fields)


class _Task:
    """The scratch holds the band, the members' states and their slots, and then the rings."""

    def __init__(self, words: Pointer, slots: Pointer, scratch: Pointer) -> None:
        self.head = head = _Head(*(words[at] for at in range(_HEAD_WORDS)))
        self._words, self._scratch, self._band, self.last = words, scratch, scratch.view(torch.int64), head.members - 1
        self._slots = self.state(head.members)
        others, pointers = self._slots + (_FIRST_RING_SLOT + head.members), self._record_at(head.members)
        for slot in range(_BAND_SLOT):
            self._slots[slot] = slots[slot]
        self._slots[_BAND_SLOT] = self._band.address
        with loop(0, head.buffers) as at:
            others[at] = pointer_of(pointers[at], slots, torch.uint8).address
        self._entries = Pointer.at(others[0], torch.int64)

    def _record_at(self, member: Number) -> Pointer:
        return self._words + (_HEAD_WORDS + _RECORD_WORDS * member)

    def record(self, member: Value) -> _Record:
        return _Record(*(self._record_at(member)[at] for at in range(_RECORD_WORDS)))

    def state(self, member: Value) -> Pointer:
        return self._band + (2 + _STATE_WORDS * member)

    def prepare(self, first: Value, stop: Value) -> None:
        """From the last member's lines backwards. Lines of the band before that are still needed move to the top."""
        self.state(self.last)[_FIRST], self.state(self.last)[_STOP] = first, stop
        with loop(1, self.head.members) as back:
            record, state = self.record(self.last - back), self.state(self.last - back)
            reader, ring = self.state(self.last - back + record.later), self._scratch + record.ring_at
            top = smaller(larger(reader[_FIRST] * record.step + record.start, 0), record.lines)
            bottom = smaller((reader[_STOP] - 1) * record.step + record.start + record.reach, record.lines)
            kept = larger(state[_STOP] - top, 0)
            with when(kept > 0):
                call_c("memmove", ring, ring + (top - state[_TOP]) * record.line_bytes, kept * record.line_bytes)
            state[_TOP], state[_FIRST], state[_STOP] = top, top + kept, larger(bottom, top + kept)

    def run(self, image: Value, step: Pointer) -> None:
        clock = Variable(now())
        with loop(0, self.head.members) as member:
            record, state = self.record(member), self.state(member)
            above = image * record.lines
            ring = self._scratch + record.ring_at
            self._slots[member + _FIRST_RING_SLOT] = ring.address - (above + state[_TOP]) * record.line_bytes
            self._band[0], self._band[1] = ((above + state[at]) * record.line_pixels for at in (_FIRST, _STOP))
            words, scratch = self._words + record.words_at, self._scratch + self.head.scratch_at
            with when(state[_FIRST] < state[_STOP]), loop(0, record.tasks) as task:
                call_address(self._entries[member], words, self._slots, task, scratch, step)
            ended = now()
            state[_SPENT] += ended - clock.value
            clock.value = ended


@dataclass(frozen=True)
class _InBands:
    """A task takes a share of the last member's lines, and makes all that they need, some of which others make too."""

    signature = LaunchRoutine.signature

    def emit(self, words: Pointer, slots: Pointer, number: Value, scratch: Pointer, step: Pointer) -> None:
        task = _Task(words, slots, scratch)
        head, lines = task.head, task.record(task.last).lines
        first, stop = (each * head.images * lines // head.tasks for each in (number, number + 1))
        with loop(0, head.members) as member:
            task.state(member)[_SPENT] = 0
        with loop(first // lines, (stop + lines - 1) // lines) as image:
            with loop(0, head.members) as member:
                task.state(member)[_STOP] = 0
            own = larger(first - image * lines, 0), smaller(stop - image * lines, lines)
            with blocks(*own, head.band_lines) as (line, count):
                task.prepare(line, line + count)
                task.run(image, step)
        with loop(0, task.last) as member:
            idle_step = step + (member - task.last) * STEP_WORDS
            (idle_step + NANOSECONDS).fetch_add(task.state(member)[_SPENT] // head.threads)


def _words_of(flat: Flat, slots: dict[Buffer, int]) -> list[Any]:
    words: list[Any] = array.array("q", flat.words).tolist()
    for at, word in flat.symbolic:
        words[at] = word
    for at, buffer in zip(flat.pointers, flat.buffers):
        words[at] += slots[buffer] << OFFSET_BITS
    return words


def in_bands(members: Sequence[Member], tasks: int, threads: int, isa: Isa) -> list[Launch]:
    """A launch in place of each member's. The last does all the work, on at most so many threads."""
    last = members[-1]
    flats: list[Any] = [flattened(member.launch, isa).args for member in members]
    slots = {member.result.buffer: _FIRST_RING_SLOT + at for at, member in enumerate(members[:-1])}
    slots[BAND.buffer] = _BAND_SLOT
    used = dict.fromkeys(buffer for flat in flats for buffer in flat.buffers if buffer not in slots)
    others = [AddressTable([flat.entry for flat in flats]), *used]
    slots |= {buffer: _FIRST_RING_SLOT + len(members) + at for at, buffer in enumerate(others)}

    pointers_at = _HEAD_WORDS + _RECORD_WORDS * len(members)
    room = round_up(8 * (2 + _STATE_WORDS * len(members) + max(slots.values()) + 1), CACHE_LINE)
    records: list[Any] = []
    own_words: list[Any] = []
    for member, flat in zip(members, flats):
        _, lines, pixels, channels = member.result.shape
        line_bytes = pixels * channels * member.result.dtype.itemsize
        words_at = pointers_at + len(others) + len(own_words)
        records += _Record(words_at, member.launch.tasks, lines, pixels, line_bytes, room, *member.reading)
        own_words += _words_of(flat, slots)
        # The spare line lets a kernel read a whole lane at the end of a ring of narrow numbers.
        room += 0 if member is last else round_up(member.most_lines * line_bytes, CACHE_LINE) + CACHE_LINE
    head = _Head(len(members), len(others), last.result.shape[0], last.most_lines, tasks, threads, room)
    words = [*head, *records, *[0] * len(others), *own_words]
    entry, kernel = code_of(_InBands(), isa), last.launch.kernel
    flat = Flat.of(entry, words, list(range(pointers_at, pointers_at + len(others))), others)
    idle = [Launch(member.launch.kernel, Flat.of(entry, [], [], []), 0) for member in members[:-1]]
    return [*idle, Launch(kernel, flat, tasks, room + sym_max(*(member.launch.scratch_bytes for member in members)))]


def idle_steps(steps: Sequence[object]) -> dict[int, slice]:
    """By the place of each step that does the work of idle ones. Its time includes theirs."""
    busy = [at for at, step in enumerate(steps) if not (isinstance(step, Launch) and example_of(step.tasks) == 0)]
    return {at: slice(before + 1, at) for before, at in itertools.pairwise([-1, *busy]) if before + 1 < at}
