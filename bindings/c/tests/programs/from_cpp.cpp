// The header serves C++, and its functions link with C names.
#include "expect.h"

int main() {
  fmha_problem problem{};
  problem.size = sizeof problem;
  problem.dtype = FMHA_DTYPE_BF16;
  problem.batch = 2;
  problem.q_len = problem.heads = 1;
  problem.head_dim = 64;
  problem.q_strides = FMHA_GIVEN(192, 192, 64);
  problem.scale = FMHA_GIVEN(0.5f);

  fmha_sizes sizes{};
  sizes.size = sizeof sizes;
  OK(fmha_problem_sizes(&problem, &sizes));
  EXPECT(sizes.q == 192 + 64);
  puts("C++ calls the library");
}
