// A request for one launch, as request.py encodes it. The arrays lie in an image of their memory, which comes with it.
// clang.py defines these macros:
//   ARGUMENTS, SCALARS   how many arguments the kernel has, and how many of them are scalars
//   NAMED(x)             the name under which the kernel exports x
//   BYTES, ALIGNMENT     of its scratchpad

// An array, whose first element is `offset` bytes into the image.
typedef struct {
  int32_t offset, size[RADDLE_AXES], stride[RADDLE_AXES];
} described;

typedef struct {
  int32_t bytes;       // of the image
  int32_t first, end;  // of the work items to do
  described arrays[ARGUMENTS];
  int32_t scalars[ARGUMENTS];  // the bits of the first SCALARS are used
} request;

// Does what any host would: it describes the arrays, sets the scalars, prepares the record and narrows the work items.
static void take_request(const request* given, char* image, raddle_array* arrays, NAMED(launch)* launch) {
  for (int i = 0; i < ARGUMENTS; ++i) {
    arrays[i].data = image + given->arrays[i].offset;
    for (int axis = 0; axis < RADDLE_AXES; ++axis) {
      arrays[i].size[axis] = given->arrays[i].size[axis];
      arrays[i].stride[axis] = given->arrays[i].stride[axis];
    }
  }
  __builtin_memcpy(&launch->end + 1, given->scalars, sizeof(int32_t) * SCALARS);  // their fields follow `end`
  NAMED(prepare)(launch, arrays);
  launch->first = given->first;
  if (given->end < launch->end) launch->end = given->end;
}
