//! Plants one fault at a time in the PTX that ships, and checks that the emulator catches it.

mod ampere;
mod blackwell;
mod edits;
mod harness;
mod hopper;
mod prefill;
