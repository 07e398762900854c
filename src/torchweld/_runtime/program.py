"""A program: launches and torch calls in order, for one set of input shapes, over one arena."""

from __future__ import annotations

import ctypes
import time
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from .._codegen.isa import Isa
from .._torch import empty_strided_cpu
from . import forks
from .bands import idle_steps
from .launch import ABSOLUTE_SLOT, ARENA_SLOT, FAULT, FAULT_SLOT, OFFSET_BITS, AddressTable, Launch, flattened
from .memory import CACHE_LINE, map_pages, plan_arena, round_up
from .symbolic import Symbolic, Values, resolved, sym_max
from .threads import ENTRY, NANOSECONDS, STEP_WORDS, TASKS, WORDS, counter_bytes, runner
from .views import Buffer, View

_Copied = TypeVar("_Copied")


class IndexFault(Exception):
    """A kernel raised the fault flag. The program's results are void."""


class TorchCall(NamedTuple):
    """A step that runs in Python. `function` takes and gives one tensor for each buffer."""

    function: Callable[..., Sequence[torch.Tensor]]
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    pauses: bool = False  # the function is a generator, and `Program.walk` passes on what it yields
    sized: tuple[Any, ...] = ()  # its first arguments, which follow symbolic sizes


@dataclass
class _Stage:
    """A run of launches or one torch call, with the external tensors that it makes and lets go."""

    first: int
    count: int
    call: TorchCall | None = None
    threads: int = 1
    makes: list[tuple[int, View]] = field(default_factory=list)
    binds: set[int] = field(default_factory=set)
    drops: list[int] = field(default_factory=list)

    def resized(self, values: Values) -> _Stage:
        call = self.call and self.call._replace(sized=resolved(self.call.sized, values))
        makes = [(slot, resolved(view, values)) for slot, view in self.makes]
        return _Stage(self.first, self.count, call, self.threads, makes, self.binds, self.drops)


def shallow_copy(value: _Copied) -> _Copied:
    """`copy.copy` goes by way of pickle's protocol, which is slow."""
    twin = object.__new__(type(value))
    vars(twin).update(vars(value))
    return twin


def _address_of(tensor: torch.Tensor) -> int:
    return tensor.const_data_ptr()  # type: ignore[attr-defined]


class _Blanks:
    """Places in an array that lack a symbolic term."""

    def __init__(self, terms: Sequence[tuple[int, Symbolic]]) -> None:
        self._places = np.array([at for at, _ in terms], np.intp)
        distinct, self._picks = np.unique(np.array([term.index for _, term in terms], np.intp), return_inverse=True)
        self._indices = distinct.tolist()

    def fill(self, array: np.ndarray, values: Values) -> None:
        if self._indices:
            terms = np.array([values[index] for index in self._indices], np.int64)[self._picks]
            np.add.at(array, self._places, terms)  # a pointer may lack both its buffer's start and its offset


def _with_blanks(numbers: list[Any], places: Sequence[int]) -> tuple[np.ndarray, list[tuple[int, Symbolic]]]:
    """The numbers with zero for each symbolic one, and those with their places."""
    terms = [(at, number) for at, number in zip(places, numbers) if type(number) is Symbolic]
    return np.array([0 if type(number) is Symbolic else number for number in numbers], np.int64), terms


class _Workspace:
    """The arena, scratch and counters of one call in flight. All programs draw on one pool of these."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._pages = map_pages(nbytes)
        self.address = self._pages.data_ptr()


_idle_workspaces: list[_Workspace] = []


def _take_workspace(nbytes: int) -> _Workspace:
    try:
        workspace = _idle_workspaces.pop()
    except IndexError:
        return _Workspace(nbytes)
    return workspace if workspace.nbytes >= nbytes else _Workspace(max(nbytes, 2 * workspace.nbytes))


def release_workspaces_with(owner: object) -> None:
    """The pool does not know whose needs made a workspace large. Those who are left make their own again."""
    weakref.finalize(owner, _idle_workspaces.clear)


class Program:
    """Never changes once built, apart from its timings, so any number of threads may run it."""

    def __init__(
        self,
        steps: Sequence[Launch | TorchCall],
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        exported: Sequence[View],
        isa: Isa,
        threads: int,
    ) -> None:
        """`exported` lists the external tensors that launches write, which each call allocates."""
        forks.prepare()
        self._run_native = runner(isa)
        self._slots: dict[Buffer, int] = {FAULT.buffer: FAULT_SLOT}
        self._inputs = [self._slot(buffer) for buffer in inputs]
        self._outputs = [self._slot(buffer) for buffer in outputs]
        touched, arena_bytes = self._encode(steps, isa)
        self._stages = self._split(steps, touched, {view.buffer: view for view in exported}, threads)
        scratch = sym_max(0, *(step.scratch_bytes for step in steps if isinstance(step, Launch)))
        self._scratch_bytes = round_up(scratch, CACHE_LINE) + CACHE_LINE
        self._arena_at = counter_bytes(len(steps), threads) + threads * self._scratch_bytes
        self._scratch_at = counter_bytes(len(steps), threads)
        self._workspace_bytes = self._arena_at + arena_bytes
        self._addresses = ctypes.c_int64 * (FAULT_SLOT + len(self._slots) + 1)
        self._idle, self.runs = idle_steps(steps), 0

    def _slot(self, buffer: Buffer) -> int:
        return self._slots.setdefault(buffer, FAULT_SLOT + len(self._slots))

    def _encode(self, steps: Sequence[Launch | TorchCall], isa: Isa) -> tuple[list[Sequence[Buffer]], int]:
        """Fills the table and the words. Gives the buffers that each step touches, and the arena's size."""
        words, rows = bytearray(), []
        open_words: list[tuple[int, Symbolic]] = []
        pointers: list[int] = []
        buffers: list[Buffer] = []
        touched: list[Sequence[Buffer]] = []
        for step in [each if isinstance(each, TorchCall) else flattened(each, isa) for each in steps]:
            row = [0] * STEP_WORDS
            rows.append(row)
            if isinstance(step, TorchCall):
                touched.append([*step.reads, *step.writes])
                continue
            flat: Any = step.args
            row[ENTRY], row[TASKS], row[WORDS] = flat.entry.address(), step.tasks, len(words)
            open_words += [(len(words) // 8 + at, word) for at, word in flat.symbolic]
            pointers += map((len(words) // 8).__add__, flat.pointers)
            words += flat.words
            buffers += flat.buffers
            touched.append(flat.buffers)
        last = {buffer: index for index, each in enumerate(touched) for buffer in each}
        first = {buffer: index for index in reversed(range(len(steps))) for buffer in touched[index]}
        offsets, arena_bytes = plan_arena({each: (first[each], at) for each, at in last.items() if each.in_arena})
        starts = {buffer: (ARENA_SLOT << OFFSET_BITS) + offset for buffer, offset in offsets.items()}
        self._constants: dict[Buffer, torch.Tensor] = {}  # the words point into these
        for buffer in last:
            if type(buffer) is AddressTable:
                buffer.fill()
            if buffer.constant is not None:
                starts[buffer] = (ABSOLUTE_SLOT << OFFSET_BITS) + _address_of(buffer.constant)
                self._constants[buffer] = buffer.constant
            elif buffer.external:
                starts[buffer] = self._slot(buffer) << OFFSET_BITS
        self._uses: dict[Buffer, list[int]] = {buffer: [] for buffer in self._constants}  # which of the words
        for at, buffer in zip(pointers, buffers):
            if buffer.constant is not None:
                self._uses[buffer].append(at)
        placed, open_starts = _with_blanks([starts[buffer] for buffer in buffers], pointers)
        cells, self._table_at = [cell for row in rows for cell in row], len(words) // 8
        table, open_cells = _with_blanks(cells, range(self._table_at, self._table_at + len(cells)))
        self._blanks, self._words_address = _Blanks([*open_words, *open_starts, *open_cells]), 0
        self._take_words(np.concatenate([np.frombuffer(words, np.int64), table]))
        self._words[pointers] += placed
        self.nbytes = self._words.nbytes
        return touched, arena_bytes

    def _take_words(self, words: np.ndarray) -> None:
        """The launches' words, and after them the table, whose rows are made to point into this array."""
        address = words.ctypes.data
        self._words, self._table = words, words[self._table_at :].reshape(-1, STEP_WORDS)
        self._table[:, WORDS] += address - self._words_address
        self._words_address, self._table_address = address, address + 8 * self._table_at

    def _split(
        self,
        steps: Sequence[Launch | TorchCall],
        touched: list[Sequence[Buffer]],
        unmade: dict[Buffer, View],
        threads: int,
    ) -> list[_Stage]:
        stages: list[_Stage] = []
        last_use: dict[int, _Stage] = {}
        for index, step in enumerate(steps):
            if isinstance(step, TorchCall):
                stages.append(_Stage(index, 1, step))
            else:
                if not stages or stages[-1].call:
                    stages.append(_Stage(index, 0))
                stages[-1].count += 1
            stage = stages[-1]
            for buffer in touched[index]:
                if buffer.external and buffer is not FAULT.buffer:
                    slot = self._slot(buffer)
                    last_use[slot] = stage
                    stage.binds.add(slot)
                    if buffer in unmade:
                        stage.makes.append((slot, unmade.pop(buffer)))
        for stage in stages:
            launches: Any = () if stage.call else steps[stage.first : stage.first + stage.count]
            stage.threads = threads if sym_max(1, *(launch.tasks for launch in launches)) > 1 else 1
        for slot, stage in last_use.items():
            if slot not in self._outputs:
                stage.drops.append(slot)
        return stages

    def relinked(self, own: Mapping[Buffer, torch.Tensor]) -> Program:
        """The same steps on these constants, and on the present tensors of the others. Calls in flight keep the old."""
        present: Any = {buffer: buffer.constant for buffer in self._constants}
        return self._copy_on({**present, **own})

    def resized(self, values: Values, own: Mapping[Buffer, torch.Tensor]) -> Program:
        """Of a program over symbolic sizes, which cannot run itself. `own` are the constants that follow from them."""
        program = self._copy_on(own)
        self._blanks.fill(program._words, values)
        sizes = self._scratch_bytes, self._arena_at, self._workspace_bytes
        program._scratch_bytes, program._arena_at, program._workspace_bytes = resolved(sizes, values)
        program._stages = [stage.resized(values) for stage in self._stages]
        return program

    def _copy_on(self, constants: Mapping[Buffer, torch.Tensor]) -> Program:
        program = shallow_copy(self)
        program._take_words(self._words.copy())
        program._constants = dict(self._constants)
        for buffer, new in constants.items():
            old = self._constants.get(buffer, new)
            if new is not old:
                program._words[self._uses[buffer]] += _address_of(new) - _address_of(old)
                program._constants[buffer] = new
        return program

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The inputs must have the dtypes, shapes and strides that the steps were planned for."""
        tensors: dict[int, torch.Tensor] = dict(zip(self._inputs, inputs))
        workspace = _take_workspace(self._workspace_bytes)
        try:
            self._run_stages(self._stages, tensors, self._begin_run(workspace), workspace)
        finally:
            _idle_workspaces.append(workspace)
        return [tensors[slot] for slot in self._outputs]

    def walk(self, inputs: Sequence[torch.Tensor]) -> Generator[Any, Any, list[torch.Tensor]]:
        """As `run`, for a program with a pause. It holds its workspace until it ends or is dropped."""
        tensors: dict[int, torch.Tensor] = dict(zip(self._inputs, inputs))
        before, (pause, *after) = self._stages[: self._pause_at()], self._stages[self._pause_at() :]
        assert pause.call
        workspace = _take_workspace(self._workspace_bytes)
        try:
            addresses = self._begin_run(workspace)
            self._run_stages(before, tensors, addresses, workspace)
            exchange: Any = pause.call.function(*self._reads(pause.call, tensors))
            tensors.update(zip(map(self._slots.__getitem__, pause.call.writes), (yield from exchange)))
            for slot in pause.drops:
                del tensors[slot]
            self._run_stages(after, tensors, addresses, workspace)
        finally:
            _idle_workspaces.append(workspace)
        return [tensors[slot] for slot in self._outputs]

    def inputs_after_pause(self) -> list[int]:
        """The indices of the inputs that are read then."""
        slots = {slot for stage in self._stages[self._pause_at() :] for slot in stage.binds}
        return [index for index, slot in enumerate(self._inputs) if slot in slots]

    def _pause_at(self) -> int:
        return next(index for index, stage in enumerate(self._stages) if stage.call and stage.call.pauses)

    def _run_stages(
        self, stages: list[_Stage], tensors: dict[int, Any], addresses: object, workspace: _Workspace
    ) -> None:
        for stage in stages:
            if stage.call:
                self._run_call(stage, stage.call, tensors)
            else:
                self._run_launches(stage, tensors, addresses, workspace)
            for slot in stage.drops:
                del tensors[slot]

    def _begin_run(self, workspace: _Workspace) -> ctypes.Array[ctypes.c_int64]:
        self.runs += 1
        addresses = self._addresses()
        addresses[ARENA_SLOT] = workspace.address + self._arena_at
        addresses[FAULT_SLOT] = ctypes.addressof(addresses) + 8 * (len(addresses) - 1)
        return addresses

    def _reads(self, call: TorchCall, tensors: dict[int, torch.Tensor]) -> list[torch.Tensor]:
        return [tensors[self._slots[buffer]] if buffer.external else self._constants[buffer] for buffer in call.reads]

    def _run_call(self, stage: _Stage, call: TorchCall, tensors: dict[int, torch.Tensor]) -> None:
        started = time.perf_counter_ns()
        results = call.function(*call.sized, *self._reads(call, tensors))
        tensors.update(zip(map(self._slots.__getitem__, call.writes), results))
        self._table[stage.first, NANOSECONDS] += time.perf_counter_ns() - started

    def _run_launches(self, stage: _Stage, tensors: dict[int, Any], addresses: Any, workspace: _Workspace) -> None:
        for slot, view in stage.makes:
            tensors[slot] = empty_strided_cpu(view.shape, view.strides, view.dtype)
        for slot in stage.binds:
            addresses[slot] = tensors[slot].data_ptr()
        self._run_native(
            self._table_address + stage.first * STEP_WORDS * 8,
            stage.count,
            ctypes.addressof(addresses),
            workspace.address,
            workspace.address + self._scratch_at,
            self._scratch_bytes,
            stage.threads,
        )
        if addresses[-1]:
            raise IndexFault

    def tasks(self) -> list[int]:
        """Of each step."""
        return self._table[:, TASKS].tolist()

    def seconds(self) -> np.ndarray:
        """The time that each step has taken, over all runs."""
        seconds = self._table[:, NANOSECONDS] / 1e9
        for at, idle in self._idle.items():
            seconds[at] = max(seconds[at] - seconds[idle].sum(), 0)  # a call in flight has added only to the idle ones
        return seconds
