// Attention for one row in double precision, over generated bf16 data.
#ifndef REFERENCE_H
#define REFERENCE_H

#include <math.h>

#include "expect.h"

enum { HEADS = 4, KV_HEADS = 2, DIM = 64, QUERIES = 48, KEYS = 96 };

typedef uint16_t bf16;

static bf16 q[QUERIES][HEADS][DIM], k[KEYS][KV_HEADS][DIM], v[KEYS][KV_HEADS][DIM];

static double widen(bf16 value) {
  uint32_t bits = (uint32_t)value << 16;
  float wide;
  memcpy(&wide, &bits, sizeof wide);
  return wide;
}

// From -2 to 2.
static float draw(void) { return (float)(rand() % 4001 - 2000) / 1000; }

static void fill(void *values, size_t bytes) {
  for (size_t i = 0; i < bytes / sizeof(bf16); i++) {
    float value = draw();
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    ((bf16 *)values)[i] = (bf16)(bits >> 16);
  }
}

typedef struct {
  double out[DIM], lse, max, sum;
} Row;

// `added[j]` is added to the score of key j, and is -INFINITY where the key is hidden.
static Row attend(int query, int head, double scale, const double added[KEYS], double sink) {
  int kv_head = head / (HEADS / KV_HEADS);
  Row row = {.max = sink};
  double scores[KEYS];
  for (int j = 0; j < KEYS; j++) {
    double dot = 0;
    for (int d = 0; d < DIM; d++) dot += widen(q[query][head][d]) * widen(k[j][kv_head][d]);
    scores[j] = scale * dot + added[j];
    row.max = fmax(row.max, scores[j]);
  }
  row.sum = exp(sink - row.max);
  for (int j = 0; j < KEYS; j++) row.sum += exp(scores[j] - row.max);
  row.lse = row.max + log(row.sum);
  for (int j = 0; j < KEYS; j++) {
    for (int d = 0; d < DIM; d++) row.out[d] += exp(scores[j] - row.lse) * widen(v[j][kv_head][d]);
  }
  return row;
}

static int near_lse(double found, double wanted) {
  return fabs(found - wanted) <= 2e-3 + 1e-5 * fabs(wanted);
}

// The documented bounds: the LSE's, and 1% of the largest output.
static void expect_rows(const Row *rows, int count, bf16 out[][DIM], const float *lse) {
  double largest = 0;
  for (int i = 0; i < count; i++) {
    for (int d = 0; d < DIM; d++) largest = fmax(largest, fabs(rows[i].out[d]));
  }
  for (int i = 0; i < count; i++) {
    EXPECT(near_lse(lse[i], rows[i].lse));
    for (int d = 0; d < DIM; d++) EXPECT(fabs(widen(out[i][d]) - rows[i].out[d]) <= 0.01 * largest);
  }
}

#endif
