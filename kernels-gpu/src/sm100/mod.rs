//! Blackwell. One warp issues every product, and four run the softmax from tensor memory.
//!
//! ```text
//!             ┌──scores, two slots──►┐
//! products warp                      softmax warps
//!             └◄──weights, one slot──┘
//! ```

mod columns;
pub mod decode;
mod products;
mod softmax;
