"""Rewrites Hexagon assembly for a QEMU that lacks HVX's floats, the user DMA and HMX.

It assumes one instruction in each packet, and no hardware loops. Each missing instruction stays where it is, as the
word that the chip would run. A call before it decodes that word, does it, and returns past it.

                                            r29 = add(r29, #-8);  memw(r29) = r31
    v0.qf32 = vadd(v1.sf, v2.sf)    =>      call missing_instruction
                                            v0.qf32 = vadd(v1.sf, v2.sf)
                                            r31 = memw(r29);  r29 = add(r29, #8)
"""

import re

OPTIONS = ["-mno-packets", "-mllvm", "-disable-hexagon-hwloops", "-S"]  # with which clang writes such assembly

_MISSING = r"[^\n]*(?:\.(?:sf|hf|qf16|qf32)\b|\bdm(?:start|link|poll)\b|\brelease\()[^\n]*"
_PACKET = re.compile(rf"^\s*\{{\s*\n{_MISSING}\n\s*\}}[^\n]*$", re.MULTILINE)
_HMX_WORDS = re.compile(r"(?<=InlineAsm Start\n)(?:\s*\.word[^\n]*\n)+")
_BEFORE = "\tr29 = add(r29, #-8)\n\tmemw(r29) = r31\n\tcall missing_instruction\n"
_AFTER = "\n\tr31 = memw(r29)\n\tr29 = add(r29, #8)\n"


def rewritten(assembly: str) -> str:
    """The assembly with a call before each missing instruction."""
    for pattern in _PACKET, _HMX_WORDS:
        assembly = pattern.sub(lambda found: _BEFORE + found[0] + _AFTER, assembly)
    return assembly
