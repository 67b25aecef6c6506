//! The maths of attention, and the division of work. Nothing here depends on the chip.

pub mod element;
pub mod fragment;
pub mod output;
pub mod rows;
pub mod schedule;
pub mod score;
pub mod softmax;
pub mod visible;
