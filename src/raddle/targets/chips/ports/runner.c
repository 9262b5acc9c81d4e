// Runs one launch. It reads a request and an image of the arrays' memory, and writes the image back.
// request.py is the other end. clang.py defines these macros:
//   ARGUMENTS, SCALARS   how many arguments the kernel has, and how many of them are scalars
//   NAMED(x)             the name under which the kernel exports x
//   BYTES, ALIGNMENT     of its scratchpad
#include "kernel.h"
#include "system.h"

// An array, whose first element is `offset` bytes into the image.
typedef struct {
  int32_t offset, size[RADDLE_AXES], stride[RADDLE_AXES];
} described;

static struct {
  int32_t bytes;       // of the image, which follows
  int32_t first, end;  // of the work items to do
  described arrays[ARGUMENTS];
  int32_t scalars[ARGUMENTS];  // the bits of the first SCALARS are used
} request;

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

// Fills in `arrays` from the request.
static void describe_arrays(char* image) {
  for (int i = 0; i < ARGUMENTS; ++i) {
    arrays[i].data = image + request.arrays[i].offset;
    for (int axis = 0; axis < RADDLE_AXES; ++axis) {
      arrays[i].size[axis] = request.arrays[i].size[axis];
      arrays[i].stride[axis] = request.arrays[i].stride[axis];
    }
  }
}

// Fills in `launch`, as any host would: it sets the scalars, prepares the record, and narrows the work items.
static void prepare_launch(void) {
  __builtin_memcpy(&launch.end + 1, request.scalars, sizeof(int32_t) * SCALARS);  // their fields follow `end`
  NAMED(prepare)(&launch, arrays);
  launch.first = request.first;
  if (request.end < launch.end) launch.end = request.end;
}

// Returns the process's exit status.
int run(void) {
  if (!move_all(system_read, (char*)&request, sizeof request)) return 1;
  char* const image = system_memory(request.bytes + 1);  // the image may be empty, and a mapping may not
  if (!move_all(system_read, image, request.bytes)) return 1;

  describe_arrays(image);
  prepare_launch();
  __builtin_memset(scratchpad, 0xff, BYTES);  // NaN, so that a read of what nobody wrote shows
  NAMED(run)(&launch, arrays, scratchpad);

  return move_all(write_out, image, request.bytes) ? 0 : 1;
}
