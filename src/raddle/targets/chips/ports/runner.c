// Runs one launch as a Linux process. It reads a request and an image of the arrays' memory, and writes the image back.
#include "kernel.h"
#include "request.h"
#include "system.h"

static request given;
static raddle_array arrays[ARGUMENTS];
static NAMED(launch) launch;
static _Alignas(ALIGNMENT) char scratchpad[BYTES + 1];  // a kernel may need none, and C has no empty arrays

// Reads or writes all these bytes, in as many calls as it takes. Returns whether it could.
static int move_all(long (*move)(char*, size_t), char* at, size_t bytes) {
  while (bytes) {
    const long moved = move(at, bytes);
    if (moved <= 0) return 0;
    at += moved;
    bytes -= moved;
  }
  return 1;
}

// This is system_write, with the type that move_all takes.
static long write_out(char* from, size_t bytes) { return system_write(from, bytes); }

// Returns the process's exit status.
int run(void) {
  if (!move_all(system_read, (char*)&given, sizeof given)) return 1;
  char* const image = system_memory(given.bytes + 1);  // the image may be empty, and a mapping may not
  if (!move_all(system_read, image, given.bytes)) return 1;

  take_request(&given, image, arrays, &launch);
  __builtin_memset(scratchpad, 0xff, BYTES);  // NaN, so that a read of what nobody wrote shows
#ifdef RADDLE_HOST_H
  NAMED(run)(&launch, arrays, scratchpad, system_host(scratchpad, BYTES));
#else
  NAMED(run)(&launch, arrays, scratchpad);
#endif
  return move_all(write_out, image, given.bytes) ? 0 : 1;
}
