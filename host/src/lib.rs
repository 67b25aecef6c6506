//! Fused attention for LLM inference, with every GPU kernel written in Rust.
