// A whole Virgo program, which runs one launch of the kernel. The request lies at ARGUMENTS_AT, and the image of the
// arrays at IMAGE_AT. request.h explains both.
#include "kernel.h"
#include "request.h"

#define ARGUMENTS_AT 0x9fff0000
#define IMAGE_AT 0xa0000000
#define SCRATCHPAD 0xff000000

// Every lane of every warp calls this. Each prepares a launch record of its own, on its own stack.
void every_lane(void) {
  raddle_array arrays[ARGUMENTS];
  NAMED(launch) launch;
  take_request((const request*)ARGUMENTS_AT, (char*)IMAGE_AT, arrays, &launch);
  NAMED(run)(&launch, arrays, (char*)SCRATCHPAD);
}

// A core starts with one lane of one warp.
__asm__(".section .init, \"ax\"\n"
        ".globl _start\n"
        "_start: li t0, 8\n"
        "  la t1, 1f\n"
        "  .insn r 0x0b, 1, 0, x0, t0, t1\n"  // wspawn: the core's other warps start there too
        "1: li t0, 255\n"
        "  .insn r 0x0b, 0, 0, x0, t0, x0\n"  // tmc: all the lanes wake
        "  csrr t0, mhartid\n"
        "  slli t0, t0, 13\n"  // each has 8 KiB of stack, below the scratchpad
        "  li sp, 0xff000000\n"
        "  sub sp, sp, t0\n"
        "  call every_lane\n"
        "  .insn r 0x0b, 0, 0, x0, x0, x0\n"  // tmc: with no lanes, the warp ends
        ".text");

#include "freestanding.h"
