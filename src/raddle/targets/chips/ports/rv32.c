// The port for RV32 Linux. It supplies what bare.h needs of the architecture, and that does the rest.
#include "system.h"

enum { FUTEX = 422 };  // the number of the system call, which here is futex_time64

// Makes a system call with five arguments, and a sixth that is 0.
static long call(long number, long a, long b, long c, long d, long e) {
  register long a7 __asm__("a7") = number;
  register long a0 __asm__("a0") = a;
  register long a1 __asm__("a1") = b;
  register long a2 __asm__("a2") = c;
  register long a3 __asm__("a3") = d;
  register long a4 __asm__("a4") = e;
  register long a5 __asm__("a5") = 0;
  __asm__ volatile("ecall" : "+r"(a0) : "r"(a7), "r"(a1), "r"(a2), "r"(a3), "r"(a4), "r"(a5) : "memory");
  return a0;
}

// Starts a thread that runs `function` on this stack. Returns a negative number if that fails.
__attribute__((naked)) static long spawn(long flags, char* stack, void (*function)(void)) {
  __asm__("li a7, 220\n"  // clone, whose first two arguments are ours
          "ecall\n"
          "bnez a0, 1f\n"
          "jr a2\n"  // the new thread goes to the function
          "1: ret");
}

#include "bare.h"
