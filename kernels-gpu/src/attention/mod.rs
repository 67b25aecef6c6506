//! The maths of attention. Nothing here depends on the chip.

pub mod element;
pub mod fragment;
pub mod output;
pub mod rows;
pub mod sage;
pub mod scales;
pub mod score;
pub mod skip;
pub mod softmax;
pub mod sparse;
pub mod tables;
pub mod visible;
