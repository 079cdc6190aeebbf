"""The state as bytes, and as the C structs that read those bytes.

The state file is a shared library with the state appended. That way it reaches containers along
with the driver's other libraries, and the plugin need not know of it. Containers hold it as a
single-file mount, so it is edited in place and never replaced.

A table is a row of serial numbers, and then a slot for each. A serial number of 0 marks a free
slot, and any other names one entry for its lifetime. Writers of tables hold the file's flock.
"""

import fcntl
import io
import os
import random
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

from hack.simulator.state import TABLE, State

STATE_OFFSET = 256 * 1024  # past the library, and a multiple of every page size for mmap
_NUMBER = struct.Struct("=q")
_TEXT_SIZE = 128
_SERIAL_BITS = 40  # so that one fits in a handle of NVML


class _Slot(NamedTuple):
    number: int
    serial: int
    entry: Any


def create(path: Path, library: Path, state: State) -> None:
    content = library.read_bytes().ljust(STATE_OFFSET, b"\0")
    path.write_bytes(content + b"".join(_encode(State, state)))
    with path.open("r+b") as file:
        for name in _table_offsets():
            _merge(file.fileno(), name, [], getattr(state, name))


def read(path: Path) -> State:
    state: State = _decode(State, io.BytesIO(_snapshot(path)))
    return state


@contextmanager
def edit(path: Path, *, exclusive: bool = False) -> Iterator[State]:
    """Write back only what changed: NVML may be setting something else at the same time.

    With `exclusive`, NVML's calls on MIG instances wait until the block has ended.
    """
    with _locked(path) if exclusive else nullcontext():
        content = _snapshot(path)
        state: State = _decode(State, io.BytesIO(content))
        before = list(_encode(State, state))
        yield state
        after = list(_encode(State, state))
        tables = {
            name: slots
            for name in _table_offsets()
            for slots in [_slots(content, name)]
            if [slot.entry for slot in slots] != getattr(state, name)
        }
        with _locked(path) if tables and not exclusive else nullcontext(), path.open("r+b") as file:
            offset = STATE_OFFSET
            # Empty list entries are encoded field by field too, so the two sides line up.
            for old, new in zip(before, after, strict=True):
                if new != old:
                    os.pwrite(file.fileno(), new, offset)
                offset += len(new)
            for name, slots in tables.items():
                _merge(file.fileno(), name, slots, getattr(state, name))


def _snapshot(path: Path) -> bytes:
    """Read until two reads agree, as a slot may get another entry in the middle of one."""
    with path.open("rb") as file:
        earlier = None
        while (content := os.pread(file.fileno(), _size(State), STATE_OFFSET)) != earlier:
            earlier = content
    return content


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """What lock_books() in src/contexts.c takes."""
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a child forked meanwhile has the descriptor too


@cache
def _table_offsets() -> dict[str, int]:
    offsets, offset = {}, 0
    for name, kind in _fields(State).items():
        if _is_table(kind):
            offsets[name] = offset
        offset += _size(kind)
    return offsets


def _slots(content: bytes, name: str) -> list[_Slot]:
    file = io.BytesIO(content)
    file.seek(_table_offsets()[name])
    return _decode_slots(_fields(State)[name], file)


def _merge(fd: int, name: str, before: list[_Slot], after: list[Any]) -> None:
    """Make the changes from `before` to `after`, and keep what NVML has done since `before`."""
    item, capacity = _item_and_capacity(_fields(State)[name])
    start = STATE_OFFSET + _table_offsets()[name]
    row = os.pread(fd, capacity * _NUMBER.size, start)
    serials = [serial for (serial,) in _NUMBER.iter_unpack(row)]

    def set_serial(number: int, serial: int) -> None:
        serials[number] = serial
        os.pwrite(fd, _NUMBER.pack(serial), start + number * _NUMBER.size)

    def set_entry(number: int, entry: Any) -> None:
        os.pwrite(fd, b"".join(_encode(item, entry)), start + len(row) + number * _size(item))

    added = list(after)
    for slot in before:
        entry = next((each for each in added if each.key == slot.entry.key), None)
        if entry:
            added.remove(entry)
        if entry == slot.entry or serials[slot.number] != slot.serial:
            continue
        if entry:
            set_entry(slot.number, entry)
        else:
            set_serial(slot.number, 0)
    for entry in added:
        number = serials.index(0)
        set_entry(number, entry)
        set_serial(number, random.SystemRandom().randrange(1, 2**_SERIAL_BITS))


def c_header() -> str:
    lines = ["#include <stdint.h>", f"#define STATE_OFFSET {STATE_OFFSET}", *_declare(State)]
    return "\n".join(lines) + "\n"


@cache
def _fields(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


@cache
def _text_size(kind: Any) -> int:
    """0 for anything but text."""
    if kind is str:
        return _TEXT_SIZE
    return int(get_args(kind)[1]) if get_args(kind)[:1] == (str,) else 0


@cache
def _size(kind: Any) -> int:
    return sum(map(len, _encode(kind, None)))


def _item_and_capacity(kind: Any) -> tuple[Any, int]:
    items, capacity, *_ = get_args(kind)
    return get_args(items)[0], capacity


@cache
def _is_table(kind: Any) -> bool:
    return TABLE in get_args(kind)


def _encode(kind: Any, value: Any) -> Iterator[bytes]:
    """One chunk per C field. None stands for all zeros."""
    if size := _text_size(kind):
        text = (value or "").encode()
        if len(text) >= size:
            raise ValueError(f"{value!r} is too long: the state file holds {size - 1} bytes")
        yield text.ljust(size, b"\0")
    elif get_origin(kind) is Annotated:
        item, capacity = _item_and_capacity(kind)
        value = value or []
        if len(value) > capacity:
            raise ValueError(f"the state file holds at most {capacity} of {item.__name__}")
        if _is_table(kind):  # _merge() writes the entries
            yield bytes(capacity * (_NUMBER.size + _size(item)))
            return
        for entry in value:
            yield from _encode(item, entry)
        yield from list(_encode(item, None)) * (capacity - len(value))
        # The count comes last, so that a reader never sees an entry before it is written.
        yield _NUMBER.pack(len(value))
    elif isinstance(kind, type) and is_dataclass(kind):
        for name, member in _fields(kind).items():
            yield from _encode(member, getattr(value, name, None))
    else:
        yield _NUMBER.pack(value or 0)


def _decode(kind: Any, file: Any) -> Any:
    if size := _text_size(kind):
        return file.read(size).partition(b"\0")[0].decode()
    if _is_table(kind):
        return [slot.entry for slot in _decode_slots(kind, file)]
    if get_origin(kind) is Annotated:
        item, capacity = _item_and_capacity(kind)
        entries = io.BytesIO(file.read(capacity * _size(item)))
        return [_decode(item, entries) for _ in range(_decode(int, file))]
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{name: _decode(member, file) for name, member in _fields(kind).items()})
    return kind(*_NUMBER.unpack(file.read(_NUMBER.size)))


def _decode_slots(kind: Any, file: Any) -> list[_Slot]:
    item, capacity = _item_and_capacity(kind)
    serials = _NUMBER.iter_unpack(file.read(capacity * _NUMBER.size))
    entries, size = file.read(capacity * _size(item)), _size(item)
    return [
        _Slot(
            number, serial, _decode(item, io.BytesIO(entries[number * size : (number + 1) * size]))
        )
        for number, (serial,) in enumerate(serials)
        if serial
    ]


def _declare(kind: type) -> Iterator[str]:
    members = []
    for name, member in _fields(kind).items():
        if size := _text_size(member):
            members.append(f"char {name}[{size}];")
        elif get_origin(member) is Annotated:
            item, capacity = _item_and_capacity(member)
            yield from _declare(item)
            yield f"#define MAX_{name.upper()} {capacity}"
            entries = f"{_c_type(item)} {name}[{capacity}];"
            if _is_table(member):
                members.append(f"int64_t {name}_serials[{capacity}]; {entries}")
            else:
                members.append(f"{entries} int64_t {name}_count;")
        elif isinstance(member, type) and is_dataclass(member):
            yield from _declare(member)
            members.append(f"{_c_type(member)} {name};")
        else:
            members.append(f"int64_t {name};")
    yield f"{_c_type(kind)} {{ {' '.join(members)} }};"


def _c_type(kind: type) -> str:
    return "struct " + re.sub(r"(?<=.)([A-Z])", r"_\1", kind.__name__).lower()
