"""Maps the instructions of CPython 3.10 to 3.15 to the handlers of taut.graph.recorder and the operands they need."""

import dis
import re
import sys
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

VERSION = sys.version_info[:2]
MAX_VERSION = (3, 15)
# These versions do not store the stack pointer for a trace function, so it is computed from the bytecode.
HAS_STATIC_STACK = (3, 12) <= VERSION <= (3, 13)


class Instruction(NamedTuple):
    handler: object
    argument: object
    first_slot: int
    """An index into the frame's variables, cells and operands; a negative one counts from the top of the stack."""
    slot_count: int


# Instructions that access only the frame, constants and objects under construction.
LOCAL_INSTRUCTIONS = re.compile(
    r"NOP|CACHE|RESUME|EXTENDED_ARG|NOT_TAKEN|PRECALL|KW_NAMES|PUSH_NULL|COPY|SWAP|DUP_TOP.*|ROT_.*|POP_(TOP|ITER|BLOCK)"
    r"|(LOAD|STORE|DELETE)_FAST.*|LOAD_(CONST|SMALL_INT|COMMON_CONSTANT|ASSERTION_ERROR|CLOSURE)|RETURN_CONST"
    r"|MAKE_(CELL|FUNCTION)|COPY_FREE_VARS|SET_FUNCTION_ATTRIBUTE|BUILD_.*|LIST_(APPEND|TO_TUPLE)|SET_ADD|MAP_ADD"
    r"|JUMP_(ABSOLUTE|FORWARD|BACKWARD.*)|POP_JUMP_.*_NONE|FOR_ITER|END_(FOR|SEND)|GEN_START|RETURN_GENERATOR|SEND"
    r"|YIELD_FROM|CLEANUP_THROW|SETUP_FINALLY|PUSH_EXC_INFO|POP_EXCEPT|RAISE_VARARGS|RERAISE|CHECK_EXC_MATCH"
    r"|JUMP_IF_NOT_EXC_MATCH|WITH_EXCEPT_START"
)

# The name pattern, handler and operand count of the other instructions. The first match applies.
HANDLERS = [
    (r"(LOAD|STORE|DELETE)_GLOBAL", "on_global", 0),
    (r"LOAD_(ATTR|METHOD|SUPER_ATTR)|IMPORT_FROM", "on_load_attribute", 1),
    (r"STORE_ATTR", "on_store_attribute", 2),
    (r"DELETE_ATTR", "on_store_attribute", 1),
    (r"(BINARY|DELETE)_SUBSCR", "on_subscript", 2),
    (r"BINARY_SLICE", "on_subscript", 3),
    (r"STORE_SUBSCR", "on_store_subscript", 3),
    (r"STORE_SLICE", "on_store_subscript", 4),
    (r"CONTAINS_OP", "on_contains", 2),
    (r"IS_OP", "on_identity_test", 2),
    (r"(BINARY|INPLACE)_.*", "on_arithmetic", 2),
    (r"COMPARE_OP|FORMAT_WITH_SPEC|MATCH_KEYS|COPY_DICT_WITHOUT_KEYS", "on_deep_read", 2),
    (r"FORMAT_(VALUE|SIMPLE)|CONVERT_VALUE", "on_deep_read", 1),
    (
        r"TO_BOOL|UNARY_.*|.*JUMP.*_IF_(TRUE|FALSE).*|GET_(ITER|YIELD_FROM_ITER|LEN)|UNPACK_.*|LIST_EXTEND"
        r"|(SET|DICT)_UPDATE|DICT_MERGE|MATCH_(MAPPING|SEQUENCE)|CALL_INTRINSIC_1",
        "on_shallow_read",
        1,
    ),
    (r"MATCH_CLASS", "on_match_class", 3),
    (r"(SETUP|BEFORE)_WITH|LOAD_SPECIAL", "on_enter_context", 1),
    (r"IMPORT_NAME", "on_import", 2),
    (r"(RETURN|YIELD)_VALUE", "on_return", 1),
]
HANDLERS_BY_NAME = {
    name: (handler, operand_count)
    for pattern, handler, operand_count in reversed(HANDLERS)
    for name in dis.opname
    if re.fullmatch(pattern, name)
}
LOCAL_NAMES = frozenset(filter(LOCAL_INSTRUCTIONS.fullmatch, dis.opname))
TERMINATORS = re.compile(r"RETURN_(VALUE|CONST)|RAISE_VARARGS|RERAISE|JUMP_(FORWARD|BACKWARD.*)")


def decode(code: CodeType, listener_type: type) -> tuple[Instruction | None, ...]:
    """Returns, for each code unit, the method of `listener_type` to call before that instruction runs, or None."""
    instructions = list(dis.get_instructions(code))
    cells = (
        code.co_cellvars if VERSION < (3, 11) else [name for name in code.co_cellvars if name not in code.co_varnames]
    )
    first_free_slot = code.co_nlocals + len(cells)
    stack_slot = first_free_slot + len(code.co_freevars)
    depths = compute_stack_depths(code, instructions) if HAS_STATIC_STACK else {}
    table: list[Instruction | None] = [None] * (len(code.co_code) // 2)
    keyword_names: tuple[str, ...] = ()
    first_index = None
    for instruction in instructions:
        name, index, number = instruction.opname, instruction.offset // 2, instruction.arg or 0
        # Some versions report an instruction that has EXTENDED_ARG prefixes at its first prefix.
        first_index = index if first_index is None else first_index
        if name == "EXTENDED_ARG":
            continue
        if name == "KW_NAMES":
            keyword_names = code.co_consts[number]
        if name in ("LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF"):
            slot = number + code.co_nlocals * (VERSION < (3, 11))
            if slot >= first_free_slot:
                table[first_index] = table[index] = Instruction(listener_type.on_cell, instruction.argval, slot, 1)  # type: ignore[attr-defined]
        elif name not in LOCAL_NAMES and (not HAS_STATIC_STACK or instruction.offset in depths):
            handler, argument, operand_count = _select_handler(instruction, keyword_names)
            top = stack_slot + depths[instruction.offset] if HAS_STATIC_STACK else 0
            entry = Instruction(getattr(listener_type, handler), argument, top - operand_count, operand_count)
            table[first_index] = table[index] = entry
            keyword_names = ()
        first_index = None
    return tuple(table)


def _select_handler(instruction: dis.Instruction, keyword_names: tuple[str, ...]) -> tuple[str, object, int]:
    """Returns the handler's name, its static argument and the number of operands."""
    name, number = instruction.opname, instruction.arg or 0
    if name in ("CALL", "CALL_METHOD", "CALL_FUNCTION"):
        return "on_call", keyword_names, number + 1 + (name != "CALL_FUNCTION")
    if name in ("CALL_KW", "CALL_FUNCTION_KW"):
        return "on_keyword_call", None, number + 2 + (name == "CALL_KW")
    if name == "CALL_FUNCTION_EX":
        return "on_variadic_call", None, 4 if VERSION >= (3, 14) else 2 + (VERSION >= (3, 11)) + (number & 1)
    if name == "BINARY_OP" and instruction.argrepr == "[]":
        return "on_subscript", None, 2
    if name == "FORMAT_VALUE" and number & 4:  # The format specification is on the stack too.
        return "on_deep_read", None, 2
    if name not in HANDLERS_BY_NAME:
        return "on_unsupported_instruction", name, 0
    handler, operand_count = HANDLERS_BY_NAME[name]
    return handler, instruction.argval, operand_count


def compute_stack_depths(code: CodeType, instructions: Sequence[dis.Instruction]) -> dict[int, int]:
    """Returns the depth of the operand stack before each reachable instruction, by byte offset."""
    indices = {instruction.offset: index for index, instruction in enumerate(instructions)}
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    pending = [(0, 0), *((handler.target, handler.depth + handler.lasti + 1) for handler in handlers)]
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        for index in range(indices[offset], len(instructions)):
            instruction = instructions[index]
            if instruction.offset in depths:
                break
            depths[instruction.offset] = depth
            if instruction.opcode in dis.hasjrel:
                jump_effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=True)
                pending.append((instruction.argval, depth + jump_effect))
            if TERMINATORS.fullmatch(instruction.opname):
                break
            # A generator resumes with the value that it was sent, which stack_effect omits in 3.12.
            is_resumed = instruction.opname == "RETURN_GENERATOR"
            depth += 1 if is_resumed else dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
    return depths
