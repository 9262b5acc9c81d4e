// What a kernel needs of a chip. docs/chips.md says what each function must guarantee.
#ifndef RADDLE_PORT_H
#define RADDLE_PORT_H
#include <stddef.h>
#include <stdint.h>

enum { RADDLE_AXES = 8 };
typedef struct { char* data; int32_t size[RADDLE_AXES]; ptrdiff_t stride[RADDLE_AXES]; } raddle_array;  // strides in bytes

typedef enum { PORT_FLOAT32, PORT_BFLOAT16, PORT_FLOAT16 } port_type;
typedef struct { char* at; int row, column; } port_tile;  // and the bytes from one row, and one column, to the next
typedef struct { char* to; const char* from; ptrdiff_t to_row, from_row; int rows, bytes; } port_copy;
// c = a b + onto, in fp32. `onto` may be null, or c itself. With a depth of 0 it only moves or clears a tile.
typedef struct { port_tile a, b, onto, c; int rows, columns, depth; port_type type; } port_product;
typedef struct { uint32_t count; } port_counter;               // starts at 0
typedef struct { port_counter arrived, rounds; } port_barrier;  // likewise

void port_start_copy(int thread, const port_copy* copy);
void port_start_product(int thread, const port_product* product);
void port_wait_copies(int thread);
void port_wait_products(int thread);

void port_run_threads(int count, void (*function)(int thread, void* shared), void* shared);
void port_meet(port_barrier* barrier, int parties);
uint32_t port_signal(port_counter* counter);  // adds 1, and returns the count before
int port_reached(port_counter* counter, uint32_t count);
void port_await(port_counter* counter, uint32_t count);
#endif
