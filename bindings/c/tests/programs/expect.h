// Assertions that end the program with a line that says what failed.
#ifndef EXPECT_H
#define EXPECT_H

#include <fmha.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition)                                                              \
  do {                                                                                 \
    if (!(condition)) {                                                                \
      fprintf(stderr, "%s:%d: failed: %s (last error: %s)\n", __FILE__, __LINE__,      \
              #condition, fmha_last_error());                                          \
      exit(1);                                                                         \
    }                                                                                  \
  } while (0)

#define OK(call) EXPECT((call) == FMHA_OK)

// The call fails with this status, and a message that begins with `start`.
#define FAILS(call, status, start) \
  EXPECT((call) == (status) && strncmp(fmha_last_error(), start, strlen(start)) == 0)

#endif
