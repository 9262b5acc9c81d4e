// Runs one launch. It reads a request and an image of the arrays' memory, and writes the image back.
#include "kernel.h"
#include "system.h"

typedef struct { int32_t offset, size[RADDLE_AXES], stride[RADDLE_AXES]; } described;
static struct { int32_t bytes, first, end; described arrays[ARGUMENTS]; int32_t scalars[ARGUMENTS]; } request;

static int move_all(long (*move)(char*, size_t), char* at, size_t bytes) {
  for (long moved; bytes; at += moved, bytes -= moved) if ((moved = move(at, bytes)) <= 0) return 0;
  return 1;
}
static long write_out(char* from, size_t bytes) { return system_write(from, bytes); }

int run(void) {
  if (!move_all(system_read, (char*)&request, sizeof request)) return 1;
  char* const image = system_memory(request.bytes + 1);
  if (!move_all(system_read, image, request.bytes)) return 1;
  static raddle_array arrays[ARGUMENTS];
  for (int i = 0; i < ARGUMENTS; ++i) {
    arrays[i].data = image + request.arrays[i].offset;
    for (int axis = 0; axis < RADDLE_AXES; ++axis)
      arrays[i].size[axis] = request.arrays[i].size[axis], arrays[i].stride[axis] = request.arrays[i].stride[axis];
  }
  static NAMED(launch) launch;
  __builtin_memcpy(&launch.end + 1, request.scalars, 4 * SCALARS);
  NAMED(prepare)(&launch, arrays);
  launch.first = request.first;
  launch.end = request.end < launch.end ? request.end : launch.end;
  static _Alignas(ALIGNMENT) char scratchpad[BYTES + 1];
  __builtin_memset(scratchpad, 0xff, BYTES);
  NAMED(run)(&launch, arrays, scratchpad);
  return !move_all(write_out, image, request.bytes);
}
