// Memory of every kind that CUDA has, from the real driver or the stand-in in tests/cuda.
#pragma once

#include "../../cuda/driver.h"

// A MIXED buffer's pieces take turns at host memory, this rank's GPU and the next.
enum memory { HOST, DEVICE, POOLED, MANAGED, PINNED, OTHER_DEVICE, MIXED };

// This initialises the driver at its first call, and makes this rank's GPU current. The ranks take turns at
// the GPUs.
const struct cuda *cuda(void);
// Does the second part again, as is needed after a reset.
void use_own_gpu(void);
int own_gpu(void);

bool is_on_gpu(enum memory memory);
void *memory_new(enum memory memory, size_t length);
void memory_free(enum memory memory, void *start);
// These copy as a program does, and wait for none of rsfab's copies.
void memory_write(enum memory memory, void *to, const void *from, size_t length);
void memory_read(enum memory memory, void *to, const void *from, size_t length);
size_t free_gpu_bytes(void);
