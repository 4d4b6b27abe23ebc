"""Find what a layer's code could do that no probe triggers: an unknown symbol, a threshold or a further branch.

The analysis reads bytecode, because an interactive session has no source. Each version of Python compiles the same
source differently, so this file imports nothing of PyTorch and is tested on several.
"""

import builtins
import contextlib
import dis
import inspect
import linecache
import types
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

# No threshold hides the effect of these, so a probe that runs one sees what it does. Absent on purpose: clamps,
# rounding, casts to bool or to 16 bits, random draws, hooks, and whatever cuts a gradient.
_PROBED_OPERATIONS = """
    view reshape contiguous transpose permute t T mT squeeze unsqueeze expand expand_as view_as repeat flatten clone
    size shape dim ndim len cat concat stack split chunk unbind bmm mm matmul einsum linear add mul sum mean exp sqrt
    tanh sigmoid softmax log_softmax argmax max topk indices masked_fill masked_fill_ where inf one_hot scatter scatter_
    zeros zeros_like new_zeros zero_ ones ones_like new_ones full full_like new_full empty new fill_ arange
    Tensor FloatTensor LongTensor to type_as cuda device dtype float float32 long int64 int32 nn functional
    super range enumerate zip next list tuple dict append isinstance print
"""
_PROBED_ATTRIBUTES = "device", "parameters"
_PRINTED_OPERATIONS = "item", "tolist", "min", "norm", "std", "abs", "detach", "data", "cpu", "numpy", "format", "str"
PROBED_NUMBERS = range(-3, 4)  # axes, and indices that the probes' steps and sizes exceed
_LIBRARIES = "torch", "numpy", "math", "builtins"
_FRAMEWORK_MODULES = "torch.nn.modules.module", "builtins"  # of nn.Module and object
_CONSTANT_LOADS = "LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST", "LOAD_COMMON_CONSTANT"
_COMPARISONS = "COMPARE_OP", "CONTAINS_OP", "IS_OP"
_IGNORED_OPCODES = "EXTENDED_ARG", "TO_BOOL", "NOP", "NOT_TAKEN", "COPY", "SWAP"


class AllowedSymbols(NamedTuple):
    """What the known layer's code uses beyond the probed operations."""

    attributes: Collection[str] = ()  # of the layer
    operations: Collection[str] = ()
    numbers: Collection[float] = ()
    branch_count: int = 0  # as `_find_branches` counts


class SourceLine(NamedTuple):
    filename: str
    number: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.number}: {linecache.getline(self.filename, self.number).strip()}".rstrip(": ")


class CodeAnalysis:
    """What the methods `entries` of `layer_class` use, through every function that they reach.

    Methods and functions that `allowed` names are not entered. Without `allowed`, no lazy import is resolved.
    """

    def __init__(self, layer_class: type, entries: Iterable[str], allowed: AllowedSymbols | None = None) -> None:
        self.layer_class, self.allowed, self._may_import = layer_class, allowed or AllowedSymbols(), allowed is not None
        self._known_names = {*self.allowed.attributes, *self.allowed.operations}
        self._line = SourceLine(layer_class.__qualname__, 0)
        self.methods: list[str] = []
        self.functions: dict[types.FunctionType, types.CodeType] = {}
        self.attributes: dict[str, SourceLine] = {}
        self.operations: dict[str, SourceLine] = {}
        self.numbers: dict[complex, SourceLine] = {}
        self.branches: list[SourceLine] = []
        for entry in entries:
            self._read_method(entry, is_entry=True)

    def find_unknown_symbol(self) -> str | None:
        return next(self.describe_unknown_symbols(), None)

    def describe_unknown_symbols(self) -> Iterator[str]:
        """Describe each thing that the code uses and the known layer's does not, with its line."""
        for prefix, used, known in (
            ("the attribute ", self.attributes, {*self._known_names, *_PROBED_ATTRIBUTES}),
            ("", self.operations, {*self._known_names, *_PROBED_OPERATIONS.split()}),
            ("the constant ", self.numbers, {*self.allowed.numbers, *PROBED_NUMBERS}),
        ):
            for symbol, line in used.items():
                if symbol not in known:
                    yield f"its code uses {prefix}{symbol}, which the known layer's does not, at {line}"
        if len(self.branches) > self.allowed.branch_count:
            counts = f"{len(self.branches)} against {self.allowed.branch_count}"
            lines = "".join(f"\n    {line}" for line in dict.fromkeys(self.branches))
            yield f"its code has more branches, loops or cut gradients than the known layer's, {counts}:{lines}"

    def list_instructions(self) -> list[str]:
        """Return a listing of the code that is the same in every process, whatever its file and line numbers."""
        listing, codes = [*self.attributes, *self.operations, *map(repr, self.numbers)], [*self.functions.values()]
        listing += [repr((function.__defaults__, function.__kwdefaults__)) for function in self.functions]
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
            listing += [code.co_code.hex(), *code.co_names, *code.co_varnames]
            listing += [repr(constant) for constant in code.co_consts if not isinstance(constant, types.CodeType)]
        return listing

    def _find_definitions(self, name: str) -> Iterator[object]:
        """Yield a method's function, and then those that it overrides."""
        for base in self.layer_class.__mro__:
            if name in vars(base) and base.__module__ not in _FRAMEWORK_MODULES:
                yield getattr(vars(base)[name], "__func__", vars(base)[name])

    def _read_method(self, name: str, is_entry: bool = False) -> None:
        self.methods.append(name)
        base_names = {"super", *(base.__name__ for base in self.layer_class.__mro__)}
        for index, function in enumerate(self._find_definitions(name)):
            self._read_function(function, is_method=True, reads_defaults=not is_entry or index > 0)
            if not inspect.isfunction(function) or base_names.isdisjoint(function.__code__.co_names):
                break

    def _read_function(self, function: object, is_method: bool = False, reads_defaults: bool = True) -> None:
        if not isinstance(function, types.FunctionType):
            self.operations.setdefault(type(function).__name__, self._line)
        elif function not in self.functions:
            code = self.functions[function] = function.__code__
            self._line = SourceLine(code.co_filename, code.co_firstlineno)
            for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
                if reads_defaults and not isinstance(default, int):  # an integer needs a branch to be a threshold
                    self._read_constant(default)
            self._read_code(code, function, code.co_varnames[:1] if is_method else ())

    def _read_code(self, code: types.CodeType, function: types.FunctionType, self_names: Collection[str]) -> None:
        if code.co_name == "__annotate__":  # an inner function's annotations, which no call evaluates
            return
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        instructions = _drop_printed_values(list(_get_instructions(code)), "print" not in function.__globals__)
        self.branches += [_get_line(code, instruction) for instruction in _find_branches(instructions)]
        for previous, instruction in zip([None, *instructions], instructions, strict=False):
            opname, argument, self._line = instruction.opname, instruction.argval, _get_line(code, instruction)
            if opname in ("LOAD_ATTR", "STORE_ATTR", "DELETE_ATTR", "LOAD_SUPER_ATTR"):
                self._read_attribute(argument, _get_variable(previous) in self_names)
            elif opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                self._read_name(argument, function.__globals__.get(argument, getattr(builtins, argument, None)))
            elif opname == "LOAD_DEREF" and argument in cells and argument != "__class__":
                self._read_name(argument, _get_contents(cells[argument]))
            elif opname in ("STORE_GLOBAL", "IMPORT_NAME") or (opname == "STORE_DEREF" and argument in cells):
                self.operations.setdefault(f"the variable {argument}", self._line)
            elif opname == "BINARY_OP" and instruction.argrepr == "@":
                self.operations.setdefault("matmul", self._line)
            elif isinstance(argument, types.CodeType):
                self._read_code(argument, function, self_names)
            elif opname in _CONSTANT_LOADS and not callable(constant := _get_constant(instruction)):  # as for `assert`
                self._read_constant(constant)

    def _read_attribute(self, name: str, is_on_self: bool) -> None:
        if name not in self._known_names and inspect.isfunction(next(self._find_definitions(name), None)):
            self._read_method(name)
        else:
            (self.attributes if is_on_self else self.operations).setdefault(name, self._line)

    def _read_name(self, name: str, value: object) -> None:
        lazy_type = getattr(types, "LazyImportType", None)
        if type(value) is lazy_type and self._may_import:
            with contextlib.suppress(Exception):  # the call that needs it will raise
                value = value.resolve()  # type: ignore[attr-defined]
        is_module = isinstance(value, types.ModuleType)
        if name in self._known_names or name == "device" or any(value is base for base in self.layer_class.__mro__):
            if inspect.isfunction(value):
                self.functions[value] = value.__code__
        elif type(value) is lazy_type:
            self.operations.setdefault(name, self._line)
        elif (getattr(value, "__name__" if is_module else "__module__", None) or "").partition(".")[0] in _LIBRARIES:
            if not is_module:  # the builtin `max` compares numbers, unlike a tensor's
                symbol = "builtins.max" if value is max else getattr(value, "__name__", name)
                self.operations.setdefault(symbol, self._line)
        elif inspect.isfunction(value):
            self._read_function(value)
        else:
            self.operations.setdefault(f"the variable {name}", self._line)  # it could get another value later

    def _read_constant(self, constant: object) -> None:
        if isinstance(constant, slice):
            constant = constant.start, constant.stop, constant.step
        if isinstance(constant, (tuple, frozenset)):
            for element in constant:
                self._read_constant(element)
        elif isinstance(constant, (int, float, complex)):
            self.numbers.setdefault(constant, self._line)
        elif constant == "cpu":  # the probes run there, so they would not see a tensor move
            self.operations.setdefault("cpu", self._line)
        elif not isinstance(constant, (str, bytes, types.NoneType, types.EllipsisType)):
            self.operations.setdefault(f"a default argument of type {type(constant).__name__}", self._line)


def _get_line(code: types.CodeType, instruction: dis.Instruction) -> SourceLine:
    return SourceLine(code.co_filename, getattr(instruction.positions, "lineno", None) or code.co_firstlineno)


def _get_span(instruction: dis.Instruction) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Return the line and column of the start and of the end of an instruction's expression, if they are recorded."""
    span = instruction.positions
    if span is None or span.col_offset is None or span.end_col_offset is None:
        return None
    return (span.lineno or 0, span.col_offset), (span.end_lineno or 0, span.end_col_offset)


def _get_variable(instruction: dis.Instruction | None) -> str | None:
    """Return the variable that `instruction` loads last. One instruction may load two, or store one first."""
    if instruction is None or not ("LOAD_FAST" in instruction.opname or instruction.opname == "LOAD_DEREF"):
        return None
    return instruction.argval[-1] if isinstance(instruction.argval, tuple) else instruction.argval


def _get_contents(cell: types.CellType) -> object:
    with contextlib.suppress(ValueError):  # the variable has not been set
        return cell.cell_contents
    return None


def _get_constant(instruction: dis.Instruction) -> object:
    if instruction.opname == "LOAD_COMMON_CONSTANT":
        return dis._common_constants[instruction.arg]  # type: ignore[attr-defined]
    return instruction.argval


def _get_instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions that stand for something in the source.

    From Python 3.14, `any(generator)` and its like compile to an inlined loop and to a call. The loop is skipped.
    """
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _IGNORED_OPCODES]
    resume_offset = 0
    for index, instruction in enumerate(instructions):
        loads_builtin = instruction.opname == "LOAD_COMMON_CONSTANT" and callable(_get_constant(instruction))
        if loads_builtin and instructions[index + 1].opname == "IS_OP":
            resume_offset = max(resume_offset, instructions[index + 2].argval)
        is_data = (instruction.opname, instruction.argval) == ("LOAD_ATTR", "data")
        is_harmless_data = is_data and instructions[index + 1].argval in ("new", "masked_fill_")  # it detaches no value
        if instruction.offset >= resume_offset and not is_harmless_data:
            yield instruction


def _drop_printed_values(instructions: list[dis.Instruction], is_builtin: bool) -> list[dis.Instruction]:
    """Remove the constants, operators and read-only methods from the arguments of a `print` that assigns nothing."""
    spans = {each.offset: span for each in instructions if (span := _get_span(each))}
    loads = [each for each in instructions if is_builtin and (each.opname, each.argval) == ("LOAD_GLOBAL", "print")]
    for start in [spans[load.offset][0] for load in loads if load.offset in spans]:
        call_spans = [spans[each.offset] for each in instructions if "CALL" in each.opname and each.offset in spans]
        end = min((span[1] for span in call_spans if span[0] == start), default=start)
        inside = [each for each in instructions if each.offset in spans and start < spans[each.offset][0] < end]
        if not any("STORE" in each.opname or str(each.argval).endswith("_") for each in inside):
            dropped = {
                each.offset
                for each in inside
                if (each.opname in _CONSTANT_LOADS and not isinstance(each.argval, types.CodeType))
                or each.opname in (*_COMPARISONS, "BINARY_OP")
                or each.argval in _PRINTED_OPERATIONS
            }
            instructions = [each for each in instructions if each.offset not in dropped]
    return instructions


def _find_branches(instructions: list[dis.Instruction]) -> list[dis.Instruction]:
    """Return one instruction for each test, loop, `%`, `//`, slice with a computed bound and cut of a gradient.

    A comparison and the branch on it are one test, and a comparison with a string is none: it selects an option. The
    compiler copies code, so tests are identified by their source positions.
    """
    branches: dict[object, dis.Instruction] = {}
    for index, instruction in enumerate(instructions[1:], 1):
        opname, previous = instruction.opname, instructions[index - 1]
        if opname in _COMPARISONS:
            is_branch = opname == "IS_OP" or not _loads_strings(previous)
        elif opname.endswith("_SLICE"):
            is_branch = any(
                each.opname not in _CONSTANT_LOADS for each in instructions[index - (instruction.arg or 2) : index]
            )
        elif opname in ("LOAD_ATTR", "LOAD_GLOBAL"):  # counted, so that a layer that has one cannot gain another
            is_branch = instruction.argval in ("data", "detach", "no_grad", "Variable")
        elif _is_test(instruction):  # but not the one on what `__exit__` returned
            is_branch = previous.opname != "WITH_EXCEPT_START" and ("NONE" in opname or not _is_test(previous))
        else:
            is_branch = opname == "FOR_ITER" or (
                opname == "BINARY_OP" and instruction.argrepr.rstrip("=") in ("%", "//")
            )
        if is_branch:  # the operand is in the key, because the links of `a < b < c` may share a position
            operand = opname == "UNARY_NOT" or _get_variable(previous) or previous.positions
            branches[(instruction.positions, operand) if _get_span(instruction) else instruction.offset] = instruction
    return list(branches.values())


def _is_test(instruction: dis.Instruction) -> bool:
    return instruction.opname in (*_COMPARISONS, "UNARY_NOT") or instruction.opname.startswith("POP_JUMP_IF")


def _loads_strings(instruction: dis.Instruction) -> bool:
    value = _get_constant(instruction)
    elements = value if isinstance(value, (tuple, frozenset)) else [value]
    return instruction.opname in _CONSTANT_LOADS and all(isinstance(element, str) for element in elements)
