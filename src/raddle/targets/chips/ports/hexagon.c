// The port for Hexagon Linux.
#include "system.h"

enum { FUTEX = 98 };

static long call(long number, long a, long b, long c, long d, long e) {
  register long r6 __asm__("r6") = number, r0 __asm__("r0") = a, r1 __asm__("r1") = b, r2 __asm__("r2") = c;
  register long r3 __asm__("r3") = d, r4 __asm__("r4") = e, r5 __asm__("r5") = 0;
  __asm__ volatile("trap0(#1)" : "+r"(r0) : "r"(r6), "r"(r1), "r"(r2), "r"(r3), "r"(r4), "r"(r5) : "memory");
  return r0;
}

__attribute__((naked)) static long spawn(long flags, char* stack, void (*function)(void)) {
  __asm__("r6 = #220\n trap0(#1)\n p0 = cmp.eq(r0, #0)\n if (p0) jumpr r2\n jumpr r31");
}

#include "bare.h"

void __hexagon_memcpy_likely_aligned_min32bytes_mult8bytes(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }
