# `make` builds the objects for Hexagon. `make library.so` builds it all for this computer, where plain C stands in for HMX.
CC = clang-19
CFLAGS = -std=gnu11 -O2 -fno-strict-aliasing -fpic -Wall -Werror -Wno-psabi
HEXAGON = --target=hexagon-unknown-linux-musl -mv73 -ffreestanding
KERNELS = $(wildcard */kernel.c)

hexagon: gated_delta_net.o $(KERNELS:.c=.o)

gated_delta_net.o: gated_delta_net.c
	$(CC) $(HEXAGON) $(CFLAGS) -c $< -o $@

%/kernel.o: %/kernel.c
	$(CC) $(HEXAGON) -mhvx -mhvx-length=128b -mhvx-qfloat $(CFLAGS) -fstack-usage -c $< -o $@

library.so: gated_delta_net.c thread_host.c $(KERNELS)
	$(CC) $(CFLAGS) -shared -pthread $^ -o $@
