// The instructions that QEMU lacks, in scalar code: HVX's floats, user DMA and HMX. `rewriting.py` puts a call of
// `missing_instruction` before each. That decodes the real word at its return address, does it, and returns past it.
//
// A qfloat is held as an IEEE float here, so its own rounding is not emulated. A descriptor is done only once it has been
// polled, and its destination is NaN until then. Anything that the chip would not do ends the process with a message.
#include "missing.h"

#include "system.h"
#include "hmx_model.h"

struct missing missing;

typedef union { _Alignas(128) float number[32]; int32_t integer[32]; } vector;
typedef uint32_t* registers;  // r0 to r31, as they were before the call

// These reach a vector or predicate register by its number. A predicate's lane is all ones or all zeros.
void read_vector(vector* to, int number);
void write_vector(const vector* from, int number);
void read_predicate(vector* to, int number);
void write_predicate(const vector* from, int number);

static int is_matrix_thread(void) { return (size_t)((char*)__builtin_frame_address(0) - missing.matrix_stack) < SYSTEM_STACK; }

static char* in_scratchpad(uint32_t address, uint32_t bytes, uint32_t alignment) {
  const uint32_t offset = address - (uint32_t)missing.scratchpad;
  if (offset > missing.scratchpad_bytes || bytes > missing.scratchpad_bytes - offset) system_fail("a unit reaches outside the scratchpad");
  if (address & (alignment - 1)) system_fail("HMX is given a misaligned address");
  return (char*)address;
}

// HVX. An instruction is known by the bits that are neither its operands nor the two that end its packet.

enum { OF_THREE = 0xffe020e0, OF_TWO = 0xffff20e0, OF_COMPARISON = 0xffe020fc };
#define EACH for (int i = 0; i < 32; ++i)

static int32_t truncated(float x) { return x != x ? 0 : x >= 0x1p31f ? INT32_MAX : x < -0x1p31f ? INT32_MIN : (int32_t)x; }

static int compare(uint32_t word, const vector* u, const vector* v) {
  vector q;
  read_predicate(&q, word & 3);
  switch (word & OF_COMPARISON) {
    case 0x1c802070: EACH q.integer[i] = -(u->number[i] > v->number[i]); break;
    case 0x1c8020c8: EACH q.integer[i] &= -(u->number[i] > v->number[i]); break;
    case 0x1c802030: EACH q.integer[i] |= -(u->number[i] > v->number[i]); break;
    case 0x1c8020e8: EACH q.integer[i] ^= -(u->number[i] > v->number[i]); break;
    default: return 0;
  }
  write_predicate(&q, word & 3);
  return 1;
}

static int vector_instruction(uint32_t word) {
  vector u, v, d;
  read_vector(&u, word >> 8 & 31), read_vector(&v, word >> 16 & 31);
  switch (word & (word >> 24 == 0x1e ? OF_TWO : OF_THREE)) {
    case 0x1fa02000: case 0x1fa02020: case 0x1fa02040: EACH d.number[i] = u.number[i] + v.number[i]; break;  // of qf32, sf or both
    case 0x1fa02060: case 0x1fa02080: case 0x1fa020a0: EACH d.number[i] = u.number[i] - v.number[i]; break;
    case 0x1fe02000: case 0x1fe02020: EACH d.number[i] = u.number[i] * v.number[i]; break;
    case 0x1fc02020: EACH d.number[i] = u.number[i] > v.number[i] ? u.number[i] : v.number[i]; break;
    case 0x1fc02040: EACH d.number[i] = u.number[i] < v.number[i] ? u.number[i] : v.number[i]; break;
    case 0x1e042000: return write_vector(&u, word & 31), 1;  // from qf32
    case 0x1e052020: EACH d.integer[i] = truncated(u.number[i]); break;
    case 0x1e052060: EACH d.number[i] = u.integer[i]; break;
    default: return compare(word, &u, &v);
  }
  write_vector(&d, word & 31);
  return 1;
}

// User DMA.

#define TWO_AXES (1u << 24)
#define DONE (1u << 31)
static uint32_t *released, *oldest;  // descriptors: the last that the program has released, and the first not done
static uint32_t polls;

static port_copy decoded(const uint32_t* word) {
  port_copy copy = {(char*)word[3], (const char*)word[2], 0, 0, 1, word[1] & 0xffffff};
  if (word[1] & TWO_AXES) {
#ifdef WIDE_DESCRIPTORS
    if (word[4] != 9) system_fail("a descriptor is not in this chip's format");
    copy.to_row = word[1] & 0xffffff, copy.from_row = word[6] >> 8;
    copy.bytes = word[5] & 0xffffff, copy.rows = word[5] >> 24 | (word[6] & 255) << 8;
#else
    if (word[4] || word[1] & 0xffffff) system_fail("a descriptor is not in this chip's format");
    copy.to_row = word[6] >> 16, copy.from_row = word[6] & 0xffff;
    copy.bytes = word[5] & 0xffff, copy.rows = word[5] >> 16;
#endif
  }
  in_scratchpad(word[3], (copy.rows - 1) * copy.to_row + copy.bytes, 1);
  return copy;
}

static void take(uint32_t* descriptor) {
  if (descriptor != released) system_fail("a descriptor is started before it is released");
  const port_copy copy = decoded(descriptor);
  for (int row = 0; row < copy.rows; ++row) __builtin_memset(copy.to + row * copy.to_row, 0xff, copy.bytes);
  if (!oldest) oldest = descriptor;
}

static void poll(void) {
  if (!oldest || ++polls % 4) return;
  const port_copy copy = decoded(oldest);
  for (int row = 0; row < copy.rows; ++row) __builtin_memcpy(copy.to + row * copy.to_row, copy.from + row * copy.from_row, copy.bytes);
  oldest[1] |= DONE;
  oldest = (uint32_t*)oldest[0];
}

// Returns how many words a DMA or HMX instruction has, or 0 if it is neither. Its registers are called s and t.
static int unit_instruction(const uint32_t* at, registers r) {
  static hmx_sums sums;
  static int has_bias;
  const uint32_t word = at[0], s = r[word >> 16 & 31], t = r[word >> 8 & 31], without_s = word & ~0x1f0000, without_both = word & ~0x1f1f00;
  if (without_s == 0xa0e0c00c) {  // release
    released = (uint32_t*)s;
  } else if (without_s == 0xa600c020) {  // dmstart
    if (oldest) system_fail("the DMA is started while it runs");
    take((uint32_t*)s);
  } else if (without_both == 0xa600c040) {  // dmlink
    *(uint32_t*)s = t;
    take((uint32_t*)t);
  } else if ((word & ~31) == 0xa800c040) {  // dmpoll
    poll();
    r[word & 31] = oldest != 0;
  } else if (without_s == 0x9200c3fe) {  // sets the bias
    const uint32_t* const bias = (const uint32_t*)in_scratchpad(s, 256, 256);
    for (int i = 0; i < 64; ++i) if (bias[i] != (i < 32 ? 0x3c00 : 0)) system_fail("only a scale of 1 and no bias are emulated");
    has_bias = 1;
  } else if (word == 0xa6e0c013) {  // mxclracc
    model_clear(sums);
  } else if (without_both == 0x920040e2 && (at[1] & ~0x1f1f00) == 0x9200e0ef) {  // an activation, and a weight
    if (t != r[at[1] >> 8 & 31] || (t + 1) % 2048 || t >= 32 * 2048) system_fail("HMX is given a range that is not of 1 to 32 tiles");
    model_add(sums, in_scratchpad(s, t + 1, 2048), in_scratchpad(r[at[1] >> 16 & 31], t + 1, 2048), (t + 1) / 2048);
    return 2;
  } else if (without_both == 0xa6e0e004 && t == 0) {  // stores a tile
    if (!has_bias) system_fail("HMX stores a tile before it has a bias");
    model_store(sums, in_scratchpad(s, 2048, 2048));
  } else {
    return 0;
  }
  return 1;
}

// Does the instruction at this address, and returns the address after it.
const uint32_t* emulate(const uint32_t* at, registers r) {
  const int is_vector = at[0] >> 28 == 1;
  if (is_vector && is_matrix_thread()) system_fail("the matrix unit's thread uses the vector unit");
  if (!is_vector && !is_matrix_thread()) system_fail("a thread that does not hold the matrix unit gives a command");
  const int words = is_vector ? vector_instruction(at[0]) : unit_instruction(at, r);
  if (!words) system_fail("an instruction is not emulated");
  return at + words;
}
