// A Hopper multiprocessor, as the PTX manual describes it. Threads are fibers, and clusters run one after another.
// Warps take random turns, and what is asynchronous happens at a random time, as late as it may or at once.
//
// These files define what cuda.h declares. They are compiled as one unit, and each may use those above it.
#include "machine/state.h"

#include "machine/numbers.cpp"
#include "machine/memory.cpp"
#include "machine/barriers.cpp"
#include "machine/chunks.cpp"
#include "machine/tma.cpp"
#include "machine/matrices.cpp"
#include "machine/scheduler.cpp"
