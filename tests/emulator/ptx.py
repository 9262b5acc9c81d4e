"""Builds generated CUDA with the host's compiler. Only each `asm` changes: to C++, an instruction at a time."""

import ctypes
import functools
import hashlib
import itertools
import re
import subprocess
import tempfile
from pathlib import Path

from raddle.files import cache_directory

HERE = Path(__file__).parent
TENSOR = r"cp(?:\.reduce)?\.async\.bulk\.tensor\.(\d)d"
LOAD = r"\.shared::cluster\.global\.mbarrier::complete_tx::bytes(\.multicast::cluster)?"
WGMMA = r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k(?:16(?=.f32.b?f)|32(?=.f32.e))\.f32\.(\w+)\.\2"
# In a meaning, \1 is from the opcode, $0 is the first operand, $* all of them, and $& the first list's addresses.
MEANINGS = {
    r"mov\.[fu]32|cvt\.u64\.u32": "$0 = $1",
    r"mov\.b32": "$0 = E::permute(E::List<u32>$1.at[0], E::List<u32>$1.at[1], 0x5410)",
    r"add\.u(32|64)": r"$0 = (u\1)$1 + (u\1)$2",
    r"sub\.u32": "$0 = $1 - $2",
    r"setp\.ne\.u32": "$0 = (u32)$1 != (u32)$2",
    r"setp\.lt\.u32": "$0 = (u32)$1 < (u32)$2",
    r"selp\.u32": "$0 = $3 ? $1 : $2",
    r"prmt\.b32": "$0 = E::permute($1, $2, $3)",
    r"bra(\.uni)?": "goto $0",
    r"trap": "__builtin_trap()",
    r"max\.NaN\.f32": "$0 = E::extreme($1, $2, true)",
    r"min\.NaN\.f32": "$0 = E::extreme($1, $2, false)",
    r"div\.full\.f32": "$0 = $1 / $2",
    r"ex2\.approx\.ftz\.f32": "$0 = E::power_of_2($1)",
    r"tanh\.approx\.f32": "$0 = __builtin_tanhf($1)",
    r"mul\.rn\.(b?f16)x2": r"$0 = E::multiply_pairs($1, $2, E::\1)",
    r"cvt\.f32\.f16": "$0 = E::widen($1, E::f16)",
    r"cvt\.rn\.(b?f16)x2\.f32": r"$0 = E::narrow($1, E::\1) << 16 | E::narrow($2, E::\1)",
    r"cvt\.rn\.satfinite\.(e.m.)x2\.f32": r"$0 = E::narrow($1, E::\1) << 8 | E::narrow($2, E::\1)",
    r"cvt\.rn\.f16x2\.(e.m.)x2": r"$0 = E::narrow(E::widen($1 >> 8, E::\1), E::f16) << 16"
    r" | E::narrow(E::widen($1, E::\1), E::f16)",
    r"st\.global\.v\d\.u32": "E::store_words((void*)$0, $1)",
    r"st\.volatile\.global\.u8": "*(u8*)$0 = $1",
    r"st\.shared\.v2\.f32": "__builtin_memcpy(E::shared($0, 8), E::List<float>$1.at, 8)",
    r"red\.global\.add\.v\d\.f32": "E::add_floats($*)",
    r"nanosleep\.u32|fence\.mbarrier_init\.release\.cluster|fence\.proxy\.async(\.shared::cta|\.global)?": "",
    r"(setmaxnreg\...c)\.sync\.aligned\.u32|(wgmma\.fence)\.sync\.aligned": r'E::meet("\1\2")',
    r"elect\.sync": "$0 = E::elect()",
    r"bar\.sync": "E::barrier($*, true)",
    r"bar\.arrive": "E::barrier($*, false)",
    r"barrier\.cluster\.(arrive|wait)": r"E::cluster_\1()",
    r"mapa\.shared::cluster\.u32": "$0 = $1 % (1 << 24) + ($2 << 24)",
    r"mbarrier\.init\.shared::cta\.b64": "E::mbarrier_init($*)",
    r"mbarrier\.arrive\.shared::(cta|cluster)\.b64": "E::mbarrier_arrive($1)",
    r"mbarrier\.arrive\.expect_tx\.shared::cta\.b64": "E::mbarrier_arrive($1, $2)",
    r"mbarrier\.try_wait\.parity\.shared::cta\.b64": "$0 = E::mbarrier_wait($1, $2)",
    TENSOR + LOAD: r"E::tensor_copy(E::load, \1, $*)",
    TENSOR + r"\.global\.shared::cta\.bulk_group": r"E::tensor_copy(E::store, \1, $2, $0, $1)",
    TENSOR + r"\.global\.shared::cta\.add\.bulk_group": r"E::tensor_copy(E::add, \1, $2, $0, $1)",
    r"cp\.async\.bulk\.commit_group": "E::bulk_commit()",
    r"cp\.async\.bulk\.wait_group\.read": "E::bulk_wait($0, false)",
    r"cp\.async\.bulk\.wait_group": "E::bulk_wait($0, true)",
    r"ldmatrix\.sync\.aligned\.m8n8\.x4(\.trans)?\.shared\.b16": r'E::move_matrices(true, *"\1", $1, $&)',
    r"stmatrix\.sync\.aligned\.m8n8\.x4(\.trans)?\.shared\.b16": r'E::move_matrices(false, *"\1", $0, $&)',
    r"movmatrix\.sync\.aligned\.m8n8\.trans\.b16": "$0 = E::transpose($1)",
    r"mma\.sync\.aligned\.m16n8k16\.row\.col(\.f16){4}": "E::mma($&, $1, $2, $3)",
    WGMMA: r"E::wgmma(\1, E::\2, $*)",
    r"wgmma\.commit_group\.sync\.aligned": "E::wgmma_commit()",
    r"wgmma\.wait_group\.sync\.aligned": "E::wgmma_wait($0)",
}
TYPES = {"pred": "bool", "b32": "u32", "u32": "u32", "u64": "u64", "r": "u32", "h": "u16", "l": "u64", "f": "float"}
SPECIAL = {"%%nctaid.z": "E::grid.z", "%%clock": "E::clock()", "%%globaltimer_lo": "E::clock()", "_|": ""}
ASM = re.compile(r'\basm\b(?:\s*volatile)?\s*\(((?:\s*"[^"]*")+)((?:"[^"]*"|[^;"])*)\)\s*;')
# Signed overflow, a misaligned pointer and an index outside a tile trap. A variable that is never set holds rubbish.
CHECKS = ["-fsanitize=alignment,bounds,shift-exponent,signed-integer-overflow", "-fsanitize-undefined-trap-on-error"]


@functools.cache
def meaning(opcode):
    for pattern, template in MEANINGS.items():
        if match := re.fullmatch(pattern, opcode):
            return match.expand(template)
    raise NotImplementedError(f"the emulator has no {opcode}")


def instruction(text, label):
    if match := re.fullmatch(r"\.reg \.f32 (\w+)<(\d+)>", text):
        return f"float {match[1]}[{match[2]}];"
    if match := re.fullmatch(r"\.reg \.(\w+) (.*)", text):
        return f"{TYPES[match[1]]} {match[2]};"
    if match := re.fullmatch(r"([A-Z]+):\s*(.*)", text):
        return f"{match[1]}{label}: {instruction(match[2], label) if match[2] else ';'}"
    if match := re.fullmatch(r"@(!?\w+) (.*)", text):
        return f"if ({match[1]}) {instruction(match[2], label)}"
    opcode, rest = re.fullmatch(r"([\w.:]+)\s*(.*)", text).groups()
    operands = [operand(x, label) for x in re.findall(r"\{.*?\}|[^\s,\[\]]+", rest)]
    places = {"*": ", ".join(operands), **{str(i): x for i, x in enumerate(operands)}}
    places["&"] = next((x.replace("{", "{&").replace(", ", ", &") for x in operands if x[0] == "{"), "")
    return re.sub(r"\$(.)", lambda match: places[match[1]], meaning(opcode)) + ";"


def operand(text, label):
    """Named accumulators are arrays."""
    if match := re.fullmatch(r"\{(\w+_)0(, \w+)+\}", text):
        count = text.count(",") + 1
        assert text == f"{{{', '.join(f'{match[1]}{i}' for i in range(count))}}}"
        return f"{match[1]}, {count}"
    return text + str(label) if re.fullmatch("[A-Z]+", text) else re.sub(r"^(\w+_)(\d+)$", r"\1[\2]", text)


def statement(match, label):
    text = "".join(re.findall(r'"([^"]*)"', match[1])).strip()
    bound = re.findall(r'"([=+]?)([a-z])"\s*(\([^"]*\))', match[2])
    values = [x if changed or kind == "n" else f"(({TYPES[kind]}){x})" for changed, kind, x in bound]
    for name, value in SPECIAL.items():
        text = text.replace(name, value)
    parts = (text[1:-1] if text.startswith("{") else text).split(";")
    body = " ".join(instruction(part.strip(), label) for part in parts if part.strip())
    body = re.sub(r"%(\d+)", lambda number: values[int(number[1])], body).replace("&((u32)", "&(")
    return body if text.startswith(".reg") else f"{{ {body} }}"


def translated(source):
    compiler = ["c++", "-E", "-P", "-x", "c++", "-include", HERE / "cuda.h", "-"]
    text, labels = subprocess.check_output(compiler, input=source, text=True), itertools.count()
    text = ASM.sub(lambda match: statement(match, next(labels)), text.replace("#pragma unroll", "//"))
    entry, parameters = re.search(r'extern "C".*?void (\w+)\((.*?)\)', text, re.DOTALL).groups()
    arguments = ", ".join(f"E::Argument{{table[{i}]}}" for i in range(parameters.count(",") + bool(parameters.strip())))
    caller = f'extern "C" void enter(void** table) {{ {entry}({arguments}); }}'
    return f"namespace emulator {{}} namespace E = emulator;\n{text}\n{caller}"


def library(text, *options):
    key = hashlib.sha256(repr([text, options, (HERE / "cuda.h").read_text()]).encode()).hexdigest()
    if not (path := cache_directory() / "emulator" / f"{key}.so").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            compiler = [
                "c++",
                "-std=c++17",
                "-w",
                "-Wno-psabi",
                "-pipe",
                "-shared",
                "-fPIC",
                "-fno-strict-aliasing",
                *options,
            ]
            subprocess.run([*compiler, "-x", "c++", "-", "-o", f"{folder}/built"], input=text, text=True, check=True)
            Path(folder, "built").replace(path)
    return path


@functools.cache
def machine():
    built = library((HERE / "machine.cpp").read_text(), "-O2", "-fno-semantic-interposition", f"-I{HERE}")
    launch = ctypes.CDLL(built, ctypes.RTLD_GLOBAL).launch
    launch.restype, launch.argtypes = ctypes.c_char_p, [ctypes.c_void_p] * 2 + [ctypes.c_uint32] * 4 + [ctypes.c_uint64]
    return launch


def entry(source):
    """The address of a function that runs one thread of the kernel on a table of parameters."""
    machine()
    built = library(
        translated(source), "-O0", "-nostdlib", "-Wl,-Bsymbolic", "-ftrivial-auto-var-init=pattern", *CHECKS
    )
    return ctypes.cast(ctypes.CDLL(built).enter, ctypes.c_void_p)
