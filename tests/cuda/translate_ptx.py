"""Turns PTX into C++ for the mock driver: a statement for each instruction, with registers as locals.

A register holds bits, and each instruction reads them as its own type says. The operations are in stand_in/ptx.h.
An instruction that is not known here, or a modifier such as `.ftz`, is an error.

Operands are converted by casts, and floats are kept in floats. An inline function for each operand would triple the
time that the compiler takes.
"""

import json
import re

TYPES = {"f32": "float", "f16": "u16", "pred": "bool"}
TYPES |= {f"{kind}{bits}": f"{'s' if kind == 's' else 'u'}{bits}" for kind in "bus" for bits in (8, 16, 32, 64)}
SPECIAL = {"%tid.x": "thread_id", "%ntid.x": "block_size", "%ctaid.x": "block_id", "%nctaid.x": "grid_size"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
SHIFTS = {"shl": "<<", "shr": ">>"}
# Each instruction without its types, and its value in terms of its operands.
EXPRESSIONS = {
    **{
        name: f"{{0}} {sign} {{1}}"
        for name, sign in {"and": "&", "or": "|", "xor": "^", "div": "/", "rem": "%"}.items()
    },
    **{name: f"{{0}} {sign} {{1}}" for name, sign in {"add": "+", "sub": "-", "mul.lo": "*"}.items()},
    **{f"{name}.rn": f"{{0}} {sign} {{1}}" for name, sign in {"add": "+", "sub": "-", "mul": "*", "div": "/"}.items()},
    **{name: f"{name}_of({{0}}, {{1}})" for name in ("min", "max")},
    **dict.fromkeys(["mov", "cvta.param", "cvta.to.global"], "{0}"),
    "mad.lo": "{0} * {1} + {2}",
    "fma.rn": "__builtin_fmaf({0}, {1}, {2})",
    "rcp.rn": "1.0f / {0}",
    "abs": "__builtin_fabsf({0})",
    "neg": "negated({0})",
    "not": "~{0}",
    "shl": "shift_left({0}, {1})",
    "shr": "shift_right({0}, {1})",
    "prmt": "permute({0}, {1}, {2})",
    "bfi": "insert_bits({0}, {1}, {2}, {3})",
}
CONVERSIONS = {"cvt": "{0}", "cvt.rn": "{0}", "cvt.rzi": "truncated({0})", "cvt.sat": "min_of(max_of({0}, 0.0f), 1.0f)"}
PARAMETER = r"\.param (?:\.align \d+ )?\.b(\d+) (\w+)(?:\[(\d+)\])?"
FUNCTION = rf"\.(entry|func)\s+(?:\({PARAMETER}\) )?(\w+)\((.*?)\)([^{{;]*)\{{(.*?)\n\}}"


def is_float_register(operand):
    return re.fullmatch(r"%f\d+", operand)


def bits(operand):
    if is_float_register(operand):
        return f"BITS({operand[1:]})"
    if operand.startswith("0f"):
        return f"0x{operand[2:]}u"
    if re.fullmatch(r"-?\d+", operand):
        return f"u64({operand}{'ll' if operand[0] == '-' else 'ull'})"
    return SPECIAL.get(operand) or (operand[1:] if operand[0] == "%" else f"u64({operand})")


def read(operand, kind):
    if kind != "f32":
        return f"{TYPES[kind]}({bits(operand)})"
    return operand[1:] if is_float_register(operand) else f"FLOAT({bits(operand)})"


def write(register, kind, value):
    value = f"{TYPES[kind]}({value})"
    if is_float_register(register):
        value = value if kind == "f32" else f"FLOAT({value})"
    elif kind == "f32":
        value = f"BITS({value})"
    return f"{register[1:]} = {value};"


def address(operand):
    base, _, offset = operand.strip("[]").partition("+")
    return f"{bits(base)} + ({offset or 0})"


def memory_access(name, parts, operands):
    space = next((part for part in parts if part in ("global", "shared", "param")), "generic")
    place, registers = operands[:: 1 if name == "st" else -1]
    kind, registers = parts[-1], registers.strip("{}").split(", ")
    assert set(parts) <= {space, kind, "nc", f"v{len(registers)}"}, parts
    at = f"{TYPES[kind]}* at = in_{space}<{TYPES[kind]}>({address(place)}, {len(registers)});"
    if name == "ld":
        return at + "".join(write(register, kind, f"at[{i}]") for i, register in enumerate(registers))
    stores = "".join(f"at[{i}] = {read(register, kind)};" for i, register in enumerate(registers))
    return at + stores + ("maybe_corrupt(at);" if space == "global" else "")


def instruction(opcode, operands):
    name, *parts = opcode.split(".")
    kind, (target, *sources) = parts[-1] if parts else None, operands or [None]
    if name in ("ld", "st"):
        return memory_access(name, parts, operands)
    if name == "bra":
        return f"goto {target[1:]};"
    if opcode in ("ret", "bar.sync"):
        return "return;" if name == "ret" else "barrier();"
    if opcode == "bar.warp.sync":
        return f"shuffle(0, 0, 31, {bits(target)});"
    if opcode == "call.uni":
        return f"{sources[0]}({target.strip('()')}, {sources[1].strip('()')});"
    if opcode == "shfl.sync.bfly.b32":
        value, is_valid = target.split("|")
        return write(value, kind, f"shuffle({', '.join(map(bits, sources))})") + write(is_valid, "pred", "true")
    if opcode == "atom.global.max.u32":
        return write(target, kind, f"atomic_max(in_global<u32>({address(sources[0])}, 1), {bits(sources[1])})")
    if opcode == "mov.b32" and sources[0][0] == "{":
        pieces = sources[0].strip("{}").split(", ")
        return write(
            target, kind, " | ".join(f"u32({bits(p)}) << {32 // len(pieces) * i}" for i, p in enumerate(pieces))
        )
    if match := re.fullmatch(r"cvt\.rn\.satfinite\.(e4m3|e2m1)x2\.f32", opcode):
        return write(target, "u32", f"{match[1]}_pair({', '.join(read(source, kind) for source in sources)})")
    if name == "cvt":
        value = CONVERSIONS[".".join([name, *parts[:-2]])].format(read(sources[0], kind))
        return write(target, parts[-2], f"widen_f16({value})" if kind == "f16" else value)
    if name == "setp":
        (comparison, _), (left, right) = parts, (read(source, kind) for source in sources)
        is_unordered = kind == "f32" and comparison == "ne"  # C++'s is true for a NaN, and PTX's false.
        assert not is_unordered, opcode
        if comparison == "geu":  # This is true for a NaN.
            return write(target, "pred", f"!({left} < {right})")
        return write(target, "pred", f"{left} {COMPARISONS[comparison]} {right}")
    if name == "selp":
        return write(target, kind, f"{bits(sources[2])} ? {read(sources[0], kind)} : {read(sources[1], kind)}")
    if opcode in ("mul.wide.u32", "mul.wide.s32"):
        return write(target, kind[0] + "64", f"{kind[0]}64({read(sources[0], kind)}) * {read(sources[1], kind)}")
    if opcode == "mul.hi.u64":
        return write(target, kind, f"__uint128_t({bits(sources[0])}) * {bits(sources[1])} >> 64")
    if name in SHIFTS and sources[1].isdigit() and int(sources[1]) < int(kind[1:]):
        return write(target, kind, f"{read(sources[0], kind)} {SHIFTS[name]} {sources[1]}")
    expression = "!{0}" if opcode == "not.pred" else EXPRESSIONS[opcode.rpartition(".")[0]]
    return write(target, kind, expression.format(*(read(source, kind) for source in sources)))


def statement(text):
    if match := re.fullmatch(r"\.reg \.(\w+) %(\w+)<(\d+)>", text):
        kind = {"b64": "u64", "f32": "float"}.get(match[1], "u32")
        return f"{kind} {', '.join(f'{match[2]}{number}' for number in range(int(match[3])))};"
    if match := re.fullmatch(PARAMETER, text):
        return f"alignas(16) char {match[2]}[{int(match[1]) // 8 * int(match[3] or 1)}];"
    if text.startswith((".pragma", ".shared", ".reg .b32 temp_param_reg")):
        return ""
    negation, guard, opcode, operands = re.fullmatch(r"(?:@(!?)%(\w+) )?(\S+) ?(.*)", text).groups()
    code = instruction(opcode, re.findall(r"\{[^}]*\}|\([^)]*\)|[^,\s]+", operands))
    return f"{f'if ({negation}{guard}) ' if guard else ''}{{ {code} }}"


def body_of(text):
    lines = []
    for brace, label, rest in re.findall(r"\s*(?:([{}])|\$(\w+):|([^;]+);)", text):
        lines.append(brace or (f"{label}:;" if label else statement(" ".join(rest.split()))))
    return "\n".join(lines)


def translate(ptx):
    """The source of a file that adds the module to those that the mock can load."""
    code = re.sub(r"//.*", "", ptx)
    shared = re.findall(r"\.shared \.align \d+ \.b8 (\w+)\[(\d+)\];", code)
    lines = ['#include "ptx.h"', "namespace {", *(f"Shared {name}({size});" for name, size in shared)]
    kernels = []
    for kind, _, result, _, name, parameters, limits, body in re.findall(FUNCTION, code, re.DOTALL):
        parameters = re.findall(PARAMETER, parameters)
        names = [*filter(None, [result]), *(parameter for _, parameter, _ in parameters)]
        lines += [f"void {name}({', '.join(f'char* {each}' for each in names)}) {{", body_of(body), "}"]
        if kind == "entry":
            max_threads = re.search(r"\.maxntid (\d+)", limits)
            kernels.append(f'{{"{name}", {parameters[0][2]}, {max_threads[1] if max_threads else 1024}, {name}}}')
    assert len(kernels) == code.count(".entry "), "a kernel was not understood"
    text = "\n".join(map(json.dumps, ptx[ptx.index(".address_size") :].splitlines(keepends=True)))
    return "\n".join([*lines, f"const bool is_added = add_module({text}, {{{', '.join(kernels)}}});", "}"])
