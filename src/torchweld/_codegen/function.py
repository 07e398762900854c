"""The LLVM function that is being written. Only the language's own modules emit into it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .. import _system
from .isa import Isa


class Function:
    def __init__(self, isa: Isa, portable: bool) -> None:
        self.isa = isa
        self.portable = portable  # special instructions give way to their plain definitions
        self.runs_on_arm = _system.is_arm() if portable else isa.is_arm
        self.fault_flag = ""  # a pointer, in kernels that may report bad values
        self.declarations: dict[str, str] = {}
        self._entry: list[str] = []
        self._body: list[str] = []
        self._names = 0

    def fresh(self) -> str:
        self._names += 1
        return f"%v{self._names}"

    def emit(self, instruction: str) -> None:
        self._body.append(instruction)

    def assign(self, instruction: str) -> str:
        name = self.fresh()
        self.emit(f"{name} = {instruction}")
        return name

    def allocate(self, llvm_type: str) -> str:
        """Stack slots go in the entry block, where LLVM promotes them to registers."""
        name = self.fresh()
        self._entry.append(f"{name} = alloca {llvm_type}, align 64")
        return name

    def start_block(self, label: str) -> None:
        self.emit(f"{label[1:]}:")

    def text(self, name: str, parameters: list[str]) -> str:
        attributes = f'nounwind "min-legal-vector-width"="{32 * self.isa.lanes}"'
        head = f"define void @{name}({', '.join(parameters)}) {attributes} {{"
        return "\n".join([*self.declarations.values(), head, *self._entry, *self._body, "ret void", "}"])


_current: ContextVar[Function] = ContextVar("torchweld_function")
current = _current.get


@contextmanager
def writing(function: Function) -> Iterator[Function]:
    token = _current.set(function)
    try:
        yield function
    finally:
        _current.reset(token)
