// Where the programs run: on_emulator.c or on_gpu.c.
#ifndef BACKEND_H
#define BACKEND_H

#include <fmha.h>

// `mode` is one of the backend's own.
fmha_device *backend_open(const char *mode);
// Frees all device memory.
void backend_close(void);

// The stream that fills and copies are ordered with.
void *backend_stream(void);

void *device_zeros(size_t bytes);
// `device` is an address that device_zeros gave.
void to_device(void *device, const void *host, size_t bytes);
void to_host(void *host, const void *device, size_t bytes);

// Sets the work that `replay` does and waits for. A backend may capture it as a graph.
typedef void Work(void *stream, const void *arguments);
void record(Work *work, const void *arguments);
void replay(void);

#endif
