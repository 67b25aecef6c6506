//! The example of docs/candle.md. `.ci/candle` checks that the page shows this code.

use super::{assert_close, on_each_device};
use crate as candle_flash_attn;

include!("example.rs");

on_each_device!(the_example_averages_its_values);

fn the_example_averages_its_values(device: &Device) -> Result<()> {
    assert_close(&attend(device)?, &Tensor::ones((1, 5, 8, 64), DType::F32, &Device::Cpu)?)
}
