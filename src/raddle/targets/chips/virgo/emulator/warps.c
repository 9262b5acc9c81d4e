// One instruction of one warp, for each of its active lanes: RV32IMF, and Vortex's instructions for lanes and barriers.
#include <math.h>
#include <string.h>

#include "machine.h"

enum {
  LOAD = 0x03, LOAD_FLOAT = 0x07, LANE_CONTROL = 0x0b, FENCE = 0x0f, IMMEDIATE = 0x13, ADD_TO_PC = 0x17, STORE = 0x23,
  STORE_FLOAT = 0x27, ATOMIC = 0x2f, REGISTERS = 0x33, UPPER = 0x37, FMADD = 0x43, FMSUB = 0x47, FNMSUB = 0x4b,
  FNMADD = 0x4f, FLOAT = 0x53, BRANCH = 0x63, JUMP_TO_REGISTER = 0x67, JUMP = 0x6f, SYSTEM = 0x73,
};
enum { TMC, WSPAWN, SPLIT, JOIN, BAR, PRED };
enum { TO_NEAREST = 0, TO_ZERO = 1, DOWN = 2, UP = 3, TO_NEAREST_AWAY = 4, AS_SET = 7 };  // roundings

typedef struct { uint32_t word, opcode, rd, funct3, rs1, rs2, funct7; } instruction;

#define EACH_ACTIVE(lane) for (int lane = 0; lane < LANES; ++lane) if (w->mask >> lane & 1)

static _Noreturn void unknown(instruction in) { stop("0x%08x is no instruction of Virgo's", in.word); }
static uint32_t bits_of(float x) { uint32_t bits; memcpy(&bits, &x, 4); return bits; }
static float float_of(uint32_t bits) { float x; memcpy(&x, &bits, 4); return x; }
static float canonical(float x) { return isnan(x) ? float_of(0x7fc00000) : x; }

// The value that all the active lanes have. The chip would go by one of them.
static uint32_t agreed(const warp* w, const uint32_t* values, const char* where) {
  const uint32_t first = values[__builtin_ctz(w->mask)];
  EACH_ACTIVE(lane) if (values[lane] != first) stop("the lanes disagree at %s", where);
  return first;
}

// Integers.

static uint32_t multiplied(instruction in, uint32_t a, uint32_t b) {
  const int64_t x = (int32_t)a, y = (int32_t)b;
  switch (in.funct3) {
    case 0: return a * b;
    case 1: return x * y >> 32;
    case 2: return x * (int64_t)b >> 32;
    case 3: return (uint64_t)a * b >> 32;
    case 4: return b ? x / y : -1;
    case 5: return b ? a / b : -1;
    case 6: return b ? x % y : a;
    default: return b ? a % b : a;
  }
}

static uint32_t combined(instruction in, uint32_t a, uint32_t b) {
  const int is_other = in.funct7 == 0x20;
  switch (in.funct3) {
    case 0: return in.opcode == REGISTERS && is_other ? a - b : a + b;
    case 1: return a << (b & 31);
    case 2: return (int32_t)a < (int32_t)b;
    case 3: return a < b;
    case 4: return a ^ b;
    case 5: return is_other ? (uint32_t)((int32_t)a >> (b & 31)) : a >> (b & 31);
    case 6: return a | b;
    default: return a & b;
  }
}

static uint32_t is_taken(instruction in, uint32_t a, uint32_t b) {
  const int holds = in.funct3 < 2 ? a == b : in.funct3 < 6 ? (int32_t)a < (int32_t)b : a < b;
  return holds ^ (in.funct3 & 1);
}

// Floats.

static void need_nearest(instruction in) {
  if (in.funct3 != TO_NEAREST && in.funct3 != AS_SET) stop("only rounding to the nearest is emulated for 0x%08x", in.word);
}

static uint32_t to_integer(instruction in, float x) {
  const int way = in.funct3;
  const double whole = way == TO_ZERO ? trunc(x) : way == DOWN ? floor(x) : way == UP ? ceil(x) : way == TO_NEAREST_AWAY ? round(x) : rint(x);
  const double least = in.rs2 ? 0 : INT32_MIN, most = in.rs2 ? UINT32_MAX : INT32_MAX;
  return (int64_t)(isnan(x) || whole > most ? most : whole < least ? least : whole);
}

static uint32_t class_of(float x) {
  if (isnan(x)) return bits_of(x) & 0x400000 ? 1 << 9 : 1 << 8;
  const int size = x == 0 ? 0 : isinf(x) ? 3 : isnormal(x) ? 2 : 1;
  return 1 << (signbit(x) ? 3 - size : 4 + size);
}

static float extreme(int is_largest, float a, float b) {
  if (isnan(a) || isnan(b)) return canonical(isnan(a) ? b : a);
  const int is_less = a < b || (a == b && signbit(a));
  return is_less != is_largest ? a : b;
}

static void float_step(warp* w, instruction in, int lane) {
  const float a = w->f[in.rs1][lane], b = w->f[in.rs2][lane];
  const uint32_t integer = w->x[in.rs1][lane], sign = in.funct3 == 0 ? bits_of(b) : in.funct3 == 1 ? ~bits_of(b) : bits_of(a) ^ bits_of(b);
  float* const f = &w->f[in.rd][lane];
  uint32_t* const x = &w->x[in.rd][lane];
  switch (in.funct7) {
    case 0x00: need_nearest(in), *f = canonical(a + b); break;
    case 0x04: need_nearest(in), *f = canonical(a - b); break;
    case 0x08: need_nearest(in), *f = canonical(a * b); break;
    case 0x0c: need_nearest(in), *f = canonical(a / b); break;
    case 0x2c: need_nearest(in), *f = canonical(sqrtf(a)); break;
    case 0x10: *f = float_of((bits_of(a) & 0x7fffffff) | (sign & 0x80000000)); break;
    case 0x14: *f = extreme(in.funct3, a, b); break;
    case 0x50: *x = in.funct3 == 2 ? a == b : in.funct3 == 1 ? a < b : a <= b; break;
    case 0x60: *x = to_integer(in, a); break;
    case 0x68: need_nearest(in), *f = in.rs2 ? (float)integer : (float)(int32_t)integer; break;
    case 0x70: *x = in.funct3 ? class_of(a) : bits_of(a); break;
    case 0x78: *f = float_of(integer); break;
    default: unknown(in);
  }
}

static float fused(const warp* w, instruction in, int lane) {
  const float a = w->f[in.rs1][lane], b = w->f[in.rs2][lane], c = w->f[in.word >> 27][lane];
  need_nearest(in);
  return canonical(fmaf(in.opcode == FNMSUB || in.opcode == FNMADD ? -a : a, b, in.opcode == FMSUB || in.opcode == FNMADD ? -c : c));
}

// Memory, and the matrix unit's registers.

static int is_of_unit(uint32_t address) { return address - UNIT < UNIT_BYTES; }

static void need_one_lane(const warp* w) {
  if (__builtin_popcount(w->mask) > 1) stop("several lanes send one command to the matrix unit");
}

static void load_step(warp* w, instruction in) {
  const int size = 1 << (in.funct3 & 3), spare_bits = in.funct3 & 4 ? 0 : 32 - 8 * size, offset = (int32_t)in.word >> 20;
  const uint32_t first = w->x[in.rs1][__builtin_ctz(w->mask)] + offset, of_unit = is_of_unit(first) ? unit_read(first - UNIT) : 0;
  if (size > 4) unknown(in);
  EACH_ACTIVE(lane) {
    const uint32_t address = w->x[in.rs1][lane] + offset, bits = address == first && is_of_unit(first) ? of_unit : load(address, size);
    if (in.opcode == LOAD_FLOAT) w->f[in.rd][lane] = float_of(bits);
    else w->x[in.rd][lane] = (int32_t)(bits << spare_bits) >> spare_bits;
  }
}

static void store_step(warp* w, instruction in) {
  const int offset = ((int32_t)in.word >> 20 & ~31) | in.rd;
  if (in.funct3 > 2) unknown(in);
  EACH_ACTIVE(lane) {
    const uint32_t address = w->x[in.rs1][lane] + offset, bits = in.opcode == STORE ? w->x[in.rs2][lane] : bits_of(w->f[in.rs2][lane]);
    if (is_of_unit(address)) need_one_lane(w), unit_write(address - UNIT, bits);
    else store(address, 1 << in.funct3, bits);
  }
}

static uint32_t status(const warp* w, instruction in, int lane) {
  switch (in.word >> 20) {
    case 0xcc0: return lane;
    case 0xcc1: return w->number;
    case 0xcc2: return w->core;
    case 0xcc4: return w->mask;
    case 0xf14: return (w->core * WARPS + w->number) * LANES + lane;
    case 0xfc0: return LANES;
    case 0xfc1: return WARPS;
    case 0xfc2: return CORES;
    default: stop("the register 0x%x is not emulated", in.word >> 20);
  }
}

static void system_step(warp* w, instruction in) {
  if (in.word >> 20 == 0xacc && (in.funct3 & 3) == 1) {
    need_one_lane(w);
    unit_short_command(in.funct3 & 4 ? in.rs1 : agreed(w, w->x[in.rs1], "a command"));
  } else if (in.funct3 == 2 && in.rs1 == 0) {
    EACH_ACTIVE(lane) w->x[in.rd][lane] = status(w, in, lane);
  } else {
    unknown(in);
  }
}

// Lanes and barriers.

static void arrive(warp* w, uint32_t barrier, uint32_t parties) {
  if (barrier >= BARRIERS) stop("there is no barrier %u", barrier);
  w->barrier = barrier, w->parties = parties;
  int opens = 1;
  for (int core = 0; core < CORES; ++core) {
    uint32_t waiting = 0;
    for (warp* other = warps[core]; other < warps[core] + WARPS; ++other) {
      if (other->barrier != w->barrier) continue;
      if (other->parties != parties || ++waiting > parties) stop("barrier %u is not for %u warps of each core", barrier, parties);
    }
    opens &= waiting == parties;
  }
  for (int core = 0; core < CORES && opens; ++core)
    for (warp* other = warps[core]; other < warps[core] + WARPS; ++other)
      if (other->barrier == (int)barrier) other->barrier = -1;
}

// Returns the address of the warp's next instruction.
static uint32_t lane_step(warp* w, instruction in) {
  uint32_t trues = 0;
  EACH_ACTIVE(lane) trues |= (w->x[in.rs1][lane] & 1) << lane;
  const int diverges = trues && trues != w->mask;
  switch (in.funct3) {
    case TMC: w->mask = agreed(w, w->x[in.rs1], "a change of the mask") & 255; break;
    case WSPAWN:
      for (uint32_t number = 0; number < WARPS && number < agreed(w, w->x[in.rs1], "a spawn"); ++number)
        if ((int)number != w->number) warps[w->core][number].pc = agreed(w, w->x[in.rs2], "a spawn"), warps[w->core][number].mask = 1;
      break;
    case SPLIT:
      EACH_ACTIVE(lane) w->x[in.rd][lane] = diverges;
      if (!diverges) break;
      if (w->split_count == MOST_SPLITS) stop("the splits are nested too deeply");
      w->splits[w->split_count++] = (split){w->pc + 4, w->mask & ~trues, w->mask};
      w->mask = trues;
      break;
    case JOIN: {
      if (!agreed(w, w->x[in.rs1], "a join")) break;
      if (!w->split_count) stop("a join has no split");
      split* const last = &w->splits[w->split_count - 1];
      if (last->waiting) return w->mask = last->waiting, last->waiting = 0, last->pc;
      w->mask = last->whole, w->split_count--;
      break;
    }
    case BAR: arrive(w, agreed(w, w->x[in.rs1], "a barrier"), agreed(w, w->x[in.rs2], "a barrier")); break;
    case PRED: w->mask = trues ? trues : agreed(w, w->x[in.rs2], "a change of the mask") & 255; break;
    default: unknown(in);
  }
  return w->pc + 4;
}

void step(warp* w) {
  const uint32_t word = load(w->pc, 4), after = w->pc + 4;
  const instruction in = {word, word & 127, word >> 7 & 31, word >> 12 & 7, word >> 15 & 31, word >> 20 & 31, word >> 25};
  const int32_t immediate = (int32_t)word >> 20, sign = (int32_t)word >> 31;
  uint32_t *const d = w->x[in.rd], *const a = w->x[in.rs1], *const b = w->x[in.rs2], next = after, taken[LANES];
  switch (in.opcode) {
    case UPPER: EACH_ACTIVE(lane) d[lane] = word & ~4095; break;
    case ADD_TO_PC: EACH_ACTIVE(lane) d[lane] = w->pc + (word & ~4095); break;
    case IMMEDIATE: EACH_ACTIVE(lane) d[lane] = combined(in, a[lane], immediate); break;
    case REGISTERS:
      if (in.funct7 > 1 && in.funct7 != 0x20) unknown(in);
      EACH_ACTIVE(lane) d[lane] = (in.funct7 == 1 ? multiplied : combined)(in, a[lane], b[lane]);
      break;
    case JUMP:
      next = w->pc + ((uint32_t)sign << 20 | (word & 0xff000) | (word >> 9 & 0x800) | (word >> 20 & 0x7fe));
      EACH_ACTIVE(lane) d[lane] = after;
      break;
    case JUMP_TO_REGISTER:
      next = (agreed(w, a, "a jump") + immediate) & ~1;
      EACH_ACTIVE(lane) d[lane] = after;
      break;
    case BRANCH:
      EACH_ACTIVE(lane) taken[lane] = is_taken(in, a[lane], b[lane]);
      if (agreed(w, taken, "a branch")) next = w->pc + ((uint32_t)sign << 12 | (word << 4 & 0x800) | (word >> 20 & 0x7e0) | (word >> 7 & 0x1e));
      break;
    case LOAD: case LOAD_FLOAT: load_step(w, in); break;
    case STORE: case STORE_FLOAT: store_step(w, in); break;
    case FLOAT: EACH_ACTIVE(lane) float_step(w, in, lane); break;
    case FMADD: case FMSUB: case FNMSUB: case FNMADD: EACH_ACTIVE(lane) w->f[in.rd][lane] = fused(w, in, lane); break;
    case FENCE: break;
    case SYSTEM: system_step(w, in); break;
    case LANE_CONTROL: next = lane_step(w, in); break;
    case ATOMIC: stop("Virgo has no atomics");
    default: unknown(in);
  }
  memset(w->x[0], 0, sizeof w->x[0]);
  w->pc = next;
}
