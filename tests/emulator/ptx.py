"""Turns each `asm` statement of a kernel into C++, an instruction at a time.

    asm("max.NaN.f32 %0, %1, %2;" : "=f"(x) : "f"(a), "f"(b));

becomes

    { (x) = E::extreme(((float)(a)), ((float)(b)), true); }

where `E` is the namespace of cuda.h. An instruction that is not in `MEANINGS` is refused.
"""

import functools
import itertools
import re

TENSOR = r"cp(?:\.reduce)?\.async\.bulk\.tensor\.(\d)d"
LOAD = r"\.shared::cluster\.global\.mbarrier::complete_tx::bytes(\.multicast::cluster)?"
MMA = r"mma\.sync\.aligned\.m16n8k"  # its sums are added to in place
WGMMA = r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)"

# The C++ for each opcode, which is given as a pattern. In the C++:
#   \1   is the pattern's first group
#   $0   is the first operand, and $* all of them
#   $&   is the addresses of the registers in the first operand that is a list
MEANINGS = {
    # Integers, and branches.
    r"mov\.[fsu]32|cvt\.u64\.u32": "$0 = $1",
    r"mov\.b32": "$0 = E::permute(E::List<u32>$1.at[0], E::List<u32>$1.at[1], 0x5410)",
    r"add\.u(32|64)": r"$0 = (u\1)$1 + (u\1)$2",
    r"sub\.u32": "$0 = $1 - $2",
    r"setp\.ne\.u32": "$0 = (u32)$1 != (u32)$2",
    r"setp\.eq\.u32": "$0 = (u32)$1 == (u32)$2",
    r"setp\.lt\.u32": "$0 = (u32)$1 < (u32)$2",
    r"selp\.u32": "$0 = $3 ? $1 : $2",
    r"prmt\.b32": "$0 = E::permute($1, $2, $3)",
    r"lop3\.b32": "$0 = E::look_up_bits($1, $2, $3, $4)",
    r"bra(\.uni)?": "goto $0",
    r"trap": "__builtin_trap()",
    # Floats.
    r"max\.NaN\.f32": "$0 = E::extreme($1, $2, true)",
    r"min\.NaN\.f32": "$0 = E::extreme($1, $2, false)",
    r"div\.full\.f32": "$0 = $1 / $2",
    r"sqrt\.approx\.f32": "$0 = __builtin_sqrtf($1)",
    r"ex2\.approx\.ftz\.f32": "$0 = E::power_of_2($1)",
    r"tanh\.approx\.f32": "$0 = __builtin_tanhf($1)",
    r"mul\.rn\.(b?f16)x2": r"$0 = E::multiply_pairs($1, $2, E::\1)",
    r"add\.rn\.(b?f16)x2": r"$0 = E::add_pairs($1, $2, E::\1)",
    r"sub\.rn\.(b?f16)x2": r"$0 = E::add_pairs($1, $2 ^ 0x80008000, E::\1)",
    r"fma\.rn\.(b?f16)x2": r"$0 = E::multiply_add_pairs($1, $2, $3, E::\1)",
    r"cvt\.f32\.f16": "$0 = E::widen($1, E::f16)",
    r"cvt\.rn\.(b?f16)x2\.f32": r"$0 = E::narrow($1, E::\1) << 16 | E::narrow($2, E::\1)",
    r"cvt\.rn\.satfinite\.(e.m.)x2\.f32": r"$0 = E::narrow($1, E::\1) << 8 | E::narrow($2, E::\1)",
    r"cvt\.rn\.f16x2\.(e.m.)x2": r"$0 = E::narrow(E::widen($1 >> 8, E::\1), E::f16) << 16"
    r" | E::narrow(E::widen($1, E::\1), E::f16)",
    # Stores.
    r"st\.global\.v\d\.u32": "E::store_words((void*)$0, $1)",
    r"st\.volatile\.global\.u8": "*(u8*)$0 = $1",
    r"st\.shared\.v2\.f32": "__builtin_memcpy(E::shared($0, 8), E::List<float>$1.at, 8)",
    r"red\.global\.add\.v\d\.f32": "E::add_floats($*)",
    r"red\.global\.add\.noftz\.(b?f16)": r"*(u16*)$0 = E::add_pairs(*(u16*)$0, $1, E::\1)",
    r"red\.global\.add\.noftz\.(b?f16)x2": r"*(u32*)$0 = E::add_pairs(*(u32*)$0, $1, E::\1)",
    r"red\.global\.add\.noftz\.v(\d)\.(b?f16)x2": r"for (int i = 0; i < \1; ++i)"
    r" ((u32*)$0)[i] = E::add_pairs(((u32*)$0)[i], E::List<u32>$1.at[i], E::\2)",
    # Fences, warps and barriers.
    r"nanosleep\.u32|fence\.mbarrier_init\.release\.cluster|fence\.proxy\.async(\.shared::cta|\.global)?": "",
    r"(setmaxnreg\...c)\.sync\.aligned\.u32|(wgmma\.fence)\.sync\.aligned": r'E::meet("\1\2")',
    r"griddepcontrol\.(wait|launch_dependents)": "",  # its launches never overlap
    r"elect\.sync": "$0 = E::elect()",
    r"bar\.sync": "E::barrier($*, true)",
    r"bar\.arrive": "E::barrier($*, false)",
    r"barrier\.cluster\.(arrive|wait)": r"E::cluster_\1()",
    r"mapa\.shared::cluster\.u32": "$0 = $1 % (1 << 24) + ($2 << 24)",
    r"mbarrier\.init\.shared::cta\.b64": "E::mbarrier_init($*)",
    r"mbarrier\.arrive\.shared::(cta|cluster)\.b64": "E::mbarrier_arrive($1)",
    r"mbarrier\.arrive\.expect_tx\.shared::cta\.b64": "E::mbarrier_arrive($1, $2)",
    r"mbarrier\.(?:try|test)_wait\.parity\.shared::cta\.b64": "$0 = E::mbarrier_wait($1, $2)",
    # Each thread's own asynchronous copies. The last operand counts the bytes to take, or says to take none.
    r"cp\.async\.cg\.shared\.global": "E::copy_chunk($*)",
    r"cp\.async\.mbarrier\.arrive\.noinc\.shared::cta\.b64": "E::arrive_after_chunks($0)",
    r"cp\.async\.commit_group": "E::commit_chunks()",
    r"cp\.async\.wait_group": "E::wait_for_chunks($0)",
    r"cp\.async\.wait_all": "E::wait_for_chunks()",
    # TMA.
    r"prefetch\.tensormap": "",
    TENSOR + LOAD: r"E::tensor_copy(E::load, \1, $*)",
    TENSOR + LOAD + r"\.L2::cache_hint": r"E::tensor_copy(E::load, \1, $0, $1, $2, $3)",
    TENSOR + r"\.global\.shared::cta\.bulk_group": r"E::tensor_copy(E::store, \1, $2, $0, $1)",
    TENSOR + r"\.global\.shared::cta\.bulk_group\.L2::cache_hint": r"E::tensor_copy(E::store, \1, $2, $0, $1)",
    TENSOR + r"\.global\.shared::cta\.add\.bulk_group": r"E::tensor_copy(E::add, \1, $2, $0, $1)",
    r"cp\.async\.bulk\.commit_group": "E::bulk_commit()",
    r"cp\.async\.bulk\.wait_group\.read": "E::bulk_wait($0, false)",
    r"cp\.async\.bulk\.wait_group": "E::bulk_wait($0, true)",
    # Matrices.
    r"ldmatrix\.sync\.aligned\.m8n8\.x4(\.trans)?\.shared\.b16": r'E::move_matrices(true, *"\1", $1, $&)',
    r"stmatrix\.sync\.aligned\.m8n8\.x4(\.trans)?\.shared\.b16": r'E::move_matrices(false, *"\1", $0, $&)',
    r"movmatrix\.sync\.aligned\.m8n8\.trans\.b16": "$0 = E::transpose($1)",
    r"mma\.sync\.aligned\.m16n8k16\.row\.col(\.f16){4}": "E::mma($&, $1, $2, $3)",
    MMA + r"8\.row\.col\.f32\.tf32\.tf32\.f32": r"E::mma_in_place({E::tf32, E::tf32}, $&, $1, $2)",
    MMA + r"16\.row\.col\.f32\.(b?f16)\.\1\.f32": r"E::mma_in_place({E::\1, E::\1}, $&, $1, $2)",
    MMA + r"32\.row\.col\.f32\.(e.m.)\.(e.m.)\.f32": r"E::mma_in_place({E::\1, E::\2}, $&, $1, $2)",
    MMA + r"32\.row\.col\.s32\.([su])8\.([su])8\.s32": r"E::mma_in_place({E::\1_byte, E::\2_byte}, $&, $1, $2)",
    WGMMA + r"k8\.f32\.tf32\.tf32": r"E::wgmma(\1, {E::tf32, E::tf32}, $*)",
    WGMMA + r"k16\.f32\.(b?f16)\.\2": r"E::wgmma(\1, {E::\2, E::\2}, $*)",
    WGMMA + r"k32\.f32\.(e.m.)\.(e.m.)": r"E::wgmma(\1, {E::\2, E::\3}, $*)",
    WGMMA + r"k32\.s32\.([su])8\.([su])8": r"E::wgmma(\1, {E::\2_byte, E::\3_byte}, $*)",
    r"wgmma\.commit_group\.sync\.aligned": "E::wgmma_commit()",
    r"wgmma\.wait_group\.sync\.aligned": "E::wgmma_wait($0)",
}

REGISTER_TYPES = {"pred": "bool", "b32": "u32", "u32": "u32", "u64": "u64", "s32": "int", "f32": "float"}
CONSTRAINT_TYPES = {"r": "u32", "h": "u16", "l": "u64", "f": "float"}
# Special registers, and the result of `elect.sync` that nobody uses.
SPECIAL = {"%%nctaid.z": "E::grid.z", "%%clock": "E::clock()", "%%globaltimer_lo": "E::clock()", "_|": ""}

ASM = re.compile(
    r"""
    \basm\b (?:\s*volatile)? \s* \(
    (?P<strings> (?:\s*"[^"]*")+ )          # the PTX, in one string or several
    (?P<bindings> (?:"[^"]*"|[^;"])* )      # its outputs, inputs and clobbers
    \) \s* ;
    """,
    re.VERBOSE,
)
BINDING = re.compile(r'"([=+]?)([a-z])"\s*(\([^"]*\))')  # such as "=f"(x)
OPERAND = re.compile(r"\{.*?\}|[^\s,\[\]]+")  # a list in braces, or a word; the brackets of an address are dropped


def translated(text):
    """Preprocessed CUDA, with C++ in place of each `asm`."""
    numbers = itertools.count()
    return ASM.sub(lambda asm: statement(asm, next(numbers)), text)


def statement(asm, number):
    """The C++ for one `asm`. Its labels get its `number`, since in C++ they are not local to a block."""
    text = "".join(re.findall(r'"([^"]*)"', asm["strings"])).strip()
    for name, expression in SPECIAL.items():
        text = text.replace(name, expression)
    unbraced = text[1:-1] if text.startswith("{") else text
    parts = [part.strip() for part in unbraced.split(";")]
    body = " ".join(instruction(part, number) for part in parts if part)

    values = [bound(*binding) for binding in BINDING.findall(asm["bindings"])]
    body = re.sub(r"%(\d+)", lambda placeholder: values[int(placeholder[1])], body)
    body = body.replace("&((u32)", "&(")  # a cast has no address
    declares_for_later = text.startswith(".reg")  # as for an accumulator in flight
    return body if declares_for_later else f"{{ {body} }}"


def bound(modifier, constraint, expression):
    """What stands for a `%` operand. An input is cast to the type of its register, unless it is an immediate."""
    if modifier or constraint == "n":
        return expression
    return f"(({CONSTRAINT_TYPES[constraint]}){expression})"


def instruction(text, number):
    """The C++ for one declaration or instruction, with any label or predicate that it has."""
    if accumulator := re.fullmatch(r"\.reg \.(f32|s32) (\w+)<(\d+)>", text):
        kind, name, count = accumulator.groups()
        return f"{REGISTER_TYPES[kind]} {name}[{count}];"
    if declaration := re.fullmatch(r"\.reg \.(\w+) (.*)", text):
        kind, names = declaration.groups()
        return f"{REGISTER_TYPES[kind]} {names};"
    if labelled := re.fullmatch(r"([A-Z]+):\s*(.*)", text):
        label, rest = labelled.groups()
        return f"{label}{number}: {instruction(rest, number) if rest else ';'}"
    if predicated := re.fullmatch(r"@(!?\w+) (.*)", text):
        predicate, rest = predicated.groups()
        return f"if ({predicate}) {instruction(rest, number)}"

    opcode, rest = re.fullmatch(r"([\w.:]+)\s*(.*)", text).groups()
    operands = [operand(word, number) for word in OPERAND.findall(rest)]
    return f"{filled_in(meaning(opcode), operands)};"


@functools.cache
def meaning(opcode):
    """The C++ for an opcode, with a `$` for each use of its operands."""
    for pattern, template in MEANINGS.items():
        if match := re.fullmatch(pattern, opcode):
            return match.expand(template)
    raise NotImplementedError(f"the emulator has no {opcode}")


def filled_in(template, operands):
    """A meaning, with these operands in place of each `$`."""
    places = {str(index): text for index, text in enumerate(operands)}
    places["*"] = ", ".join(operands)
    first_list = next((text for text in operands if text.startswith("{")), "")
    places["&"] = first_list.replace("{", "{&").replace(", ", ", &")
    return re.sub(r"\$(.)", lambda place: places[place[1]], template)


def operand(text, number):
    """The C++ for an operand. The registers x_0, x_1, ... of an accumulator in flight are the array x_."""
    if whole_accumulator := re.fullmatch(r"\{(\w+_)0(, \w+)+\}", text):
        array = whole_accumulator[1]
        registers = text[1:-1].split(", ")
        assert registers == [f"{array}{index}" for index in range(len(registers))]
        return f"{array}, {len(registers)}"
    if one_register := re.fullmatch(r"(\w+_)(\d+)", text):
        return f"{one_register[1]}[{one_register[2]}]"
    is_label = re.fullmatch("[A-Z]+", text)
    return f"{text}{number}" if is_label else text
