// The port for RV32 Linux.
#include "system.h"

enum { FUTEX = 422 };

static long call(long number, long a, long b, long c, long d, long e) {
  register long a7 __asm__("a7") = number, a0 __asm__("a0") = a, a1 __asm__("a1") = b, a2 __asm__("a2") = c;
  register long a3 __asm__("a3") = d, a4 __asm__("a4") = e, a5 __asm__("a5") = 0;
  __asm__ volatile("ecall" : "+r"(a0) : "r"(a7), "r"(a1), "r"(a2), "r"(a3), "r"(a4), "r"(a5) : "memory");
  return a0;
}

__attribute__((naked)) static long spawn(long flags, char* stack, void (*function)(void)) {
  __asm__("li a7, 220\n ecall\n bnez a0, 1f\n jr a2\n 1: ret");
}

#include "bare.h"
