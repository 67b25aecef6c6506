// One layer of a server's step: an append and a packing of the mask if it has them, then attention.
#ifndef STEP_H
#define STEP_H

#include "expect.h"

typedef struct {
  fmha_appender *appender;
  fmha_append append;
  fmha_mask_packer *packer;
  struct {
    const uint8_t *bools;
    uint32_t *words;
    size_t rows, keys;
  } mask;
  fmha_plan *plan;
  fmha_tensors tensors;
} Step;

static void launch_step(void *stream, const void *arguments) {
  const Step *step = arguments;
  if (step->appender) OK(fmha_appender_run(step->appender, stream, &step->append));
  if (step->packer) {
    OK(fmha_mask_packer_run(step->packer, stream, step->mask.bools, step->mask.words,
                            step->mask.rows, step->mask.keys));
  }
  OK(fmha_plan_run(step->plan, stream, &step->tensors));
}

static void destroy_step(Step *step) {
  fmha_plan_destroy(step->plan);
  fmha_appender_destroy(step->appender);
  fmha_mask_packer_destroy(step->packer);
}

#endif
