use candle_core::{DType, Device, Result, Tensor};

fn attend(device: &Device) -> Result<Tensor> {
    // (batch, tokens, heads, head_size): 5 new tokens over 100, with 8 heads that share 2.
    let q = Tensor::ones((1, 5, 8, 64), DType::BF16, device)?;
    let k = Tensor::ones((1, 100, 2, 64), DType::BF16, device)?;
    let v = Tensor::ones((1, 100, 2, 64), DType::BF16, device)?;
    candle_flash_attn::flash_attn(&q, &k, &v, 0.125, true)
}
