//! What the fmha kernels and their host agree on.
