//! The conformance suite of fmha.
