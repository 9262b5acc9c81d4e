// The port for Hexagon Linux. It supplies what bare.h needs of the architecture, and that does the rest.
#include "system.h"

enum { FUTEX = 98 };  // the number of the system call

// Makes a system call with five arguments, and a sixth that is 0.
static long call(long number, long a, long b, long c, long d, long e) {
  register long r6 __asm__("r6") = number;
  register long r0 __asm__("r0") = a;
  register long r1 __asm__("r1") = b;
  register long r2 __asm__("r2") = c;
  register long r3 __asm__("r3") = d;
  register long r4 __asm__("r4") = e;
  register long r5 __asm__("r5") = 0;
  __asm__ volatile("trap0(#1)" : "+r"(r0) : "r"(r6), "r"(r1), "r"(r2), "r"(r3), "r"(r4), "r"(r5) : "memory");
  return r0;
}

// Starts a thread that runs `function` on this stack. Returns a negative number if that fails.
__attribute__((naked)) static long spawn(long flags, char* stack, void (*function)(void)) {
  __asm__("r6 = #220\n"  // clone, whose first two arguments are ours
          "trap0(#1)\n"
          "p0 = cmp.eq(r0, #0)\n"
          "if (p0) jumpr r2\n"  // the new thread goes to the function
          "jumpr r31");
}

#include "bare.h"

// For Hexagon, clang calls this by itself too.
void __hexagon_memcpy_likely_aligned_min32bytes_mult8bytes(void* to, const void* from, size_t bytes) {
  memcpy(to, from, bytes);
}
