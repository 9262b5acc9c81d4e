// The way into missing.c, and its way to the vector registers. That file has no vector code, so they stay as they are.
.text

// The caller has pushed its r31, in 8 bytes. This keeps every other register, but for those that `emulate` sets.
.globl missing_instruction
missing_instruction:
  r29 = add(r29, #-144)
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 30
  memw(r29 + #4 * \n) = r\n
  .endr
  r0 = add(r29, #152)
  memw(r29 + #116) = r0
  r0 = memw(r29 + #144)
  memw(r29 + #124) = r0
  r0 = p3:0
  memw(r29 + #128) = r0
  r0 = r31
  r1 = r29
  call emulate
  r31 = r0
  r0 = memw(r29 + #128)
  p3:0 = r0
  r0 = memw(r29 + #124)
  memw(r29 + #144) = r0
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 30
  r\n = memw(r29 + #4 * \n)
  .endr
  r29 = add(r29, #144)
  jumpr r31

// Goes to entry r1 of the table that follows, whose entries have 2^size bytes.
.macro table name, size
.globl \name
\name:
  r2 = ##\name\()_entries
  r2 = addasl(r2, r1, #\size)
  jumpr r2
\name\()_entries:
.endm

table read_vector, 3
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
  vmem(r0 + #0) = v\n
  jumpr r31
  .endr

table write_vector, 3
  .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31
  v\n = vmem(r0 + #0)
  jumpr r31
  .endr

// A predicate goes by way of v0, which waits below the stack meanwhile.
.macro through_v0 first, second
  r3 = and(r29, #-128)
  vmem(r3 + #-1) = v0
  r2 = #-1
  \first
  \second
  v0 = vmem(r3 + #-1)
  jumpr r31
  nop
.endm

table read_predicate, 5
  .irp n, 0, 1, 2, 3
  through_v0 "v0 = vand(q\n, r2)", "vmem(r0 + #0) = v0"
  .endr

table write_predicate, 5
  .irp n, 0, 1, 2, 3
  through_v0 "v0 = vmem(r0 + #0)", "q\n = vand(v0, r2)"
  .endr
