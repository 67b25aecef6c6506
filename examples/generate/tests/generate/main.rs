//! Tests on small random models, with attention on a GPU if there is one and else on the emulator.

mod agreement;
mod command;
mod random_model;
