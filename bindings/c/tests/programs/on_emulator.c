// The emulator as a backend. Its modes are sm90 and sm100.
#include "backend.h"
#include "expect.h"

enum { MAX_BUFFERS = 64 };

static fmha_device *emulator;
static fmha_buffer *buffers[MAX_BUFFERS];
static size_t buffer_count;
static Work *recorded;
static const void *recorded_arguments;

fmha_device *backend_open(const char *mode) {
  int blackwell = strcmp(mode, "sm100") == 0;
  EXPECT(blackwell || strcmp(mode, "sm90") == 0);
  OK(fmha_device_open_emulator(blackwell ? FMHA_CHIP_SM100 : FMHA_CHIP_SM90, &emulator));
  return emulator;
}

void backend_close(void) {
  fmha_device_destroy(emulator);
  while (buffer_count > 0) fmha_buffer_destroy(buffers[--buffer_count]);
}

static void *address_of(const fmha_buffer *buffer) {
  void *address;
  OK(fmha_buffer_address(buffer, &address));
  return address;
}

static fmha_buffer *buffer_at(const void *address) {
  for (size_t i = 0; i < buffer_count; i++) {
    if (address_of(buffers[i]) == address) return buffers[i];
  }
  return NULL;
}

void *device_zeros(size_t bytes) {
  EXPECT(buffer_count < MAX_BUFFERS);
  OK(fmha_buffer_create(emulator, bytes, &buffers[buffer_count]));
  return address_of(buffers[buffer_count++]);
}

void to_device(void *device, const void *host, size_t bytes) {
  OK(fmha_buffer_write(buffer_at(device), 0, host, bytes));
}

void to_host(void *host, const void *device, size_t bytes) {
  OK(fmha_buffer_read(buffer_at(device), 0, host, bytes));
}

void *backend_stream(void) { return NULL; }

void record(Work *work, const void *arguments) {
  recorded = work;
  recorded_arguments = arguments;
}

void replay(void) { recorded(NULL, recorded_arguments); }
