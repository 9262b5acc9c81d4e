// What missing.c is told of the process, so that it can check who uses the units, and on which memory.
#include <stddef.h>

extern struct missing { char *scratchpad, *matrix_stack; size_t scratchpad_bytes; } missing;
