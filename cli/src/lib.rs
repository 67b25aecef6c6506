//! The fmha command line.
