//! Runs the PTX of fmha on a CPU.
