//! A step's input tensors, whose presence and types are known only at run time.

use std::convert::identity;

use bytemuck::cast_slice;
use fmha::reference::Inputs;
use fmha::{Buffer, Device, Tensors, View, ViewMut};

/// A tensor on the host.
pub enum Elements {
    /// The bits of e4m3 or int8, or DeepSeek's rows.
    Bytes(Vec<u8>),
    /// The bits of either 16-bit float.
    Halves(Vec<u16>),
    /// Also the words of a mask.
    Ints(Vec<i32>),
    Floats(Vec<f32>),
}

/// The same on a device.
pub enum DeviceElements {
    Bytes(Buffer<u8>),
    Halves(Buffer<u16>),
    Ints(Buffer<i32>),
    Floats(Buffer<f32>),
}

/// Evaluates `$body` with `$inner` bound to what a tensor of `$kind` holds, whatever its type.
macro_rules! any {
    ($kind:ident, $tensor:expr, $inner:ident => $body:expr) => {
        match $tensor {
            $kind::Bytes($inner) => $body,
            $kind::Halves($inner) => $body,
            $kind::Ints($inner) => $body,
            $kind::Floats($inner) => $body,
        }
    };
}

impl Elements {
    pub fn upload(&self, device: &Device) -> fmha::Result<DeviceElements> {
        Ok(match self {
            Self::Bytes(elements) => DeviceElements::Bytes(device.upload(elements)?),
            Self::Halves(elements) => DeviceElements::Halves(device.upload(elements)?),
            Self::Ints(elements) => DeviceElements::Ints(device.upload(elements)?),
            Self::Floats(elements) => DeviceElements::Floats(device.upload(elements)?),
        })
    }
}

impl DeviceElements {
    pub fn view(&self) -> View<'_> {
        any!(Self, self, buffer => buffer.view())
    }
}

/// Each optional tensor but V comes with the way that the reference takes its slice: as it is, or as
/// the one type that it may have.
macro_rules! named {
    ($($name:ident: $slice:ident,)*) => {
        /// Something for each input of a step, under the name that files and the library give it.
        pub struct Named<T> {
            pub q: T,
            pub k: T,
            /// With none, values are in keys.
            pub v: Option<T>,
            $(pub $name: Option<T>,)*
        }

        pub const NAMES: &[&str] = &["q", "k", "v", $(stringify!($name)),*];

        impl<T> Named<T> {
            /// `find` is asked for each of the others by its name.
            pub fn new(q: T, k: T, find: impl Fn(&'static str) -> Option<T>) -> Self {
                Self { q, k, v: find("v"), $($name: find(stringify!($name)),)* }
            }

            pub fn try_map<'a, U>(
                &'a self,
                convert: impl Fn(&'a T) -> fmha::Result<U>,
            ) -> fmha::Result<Named<U>> {
                let optional = |tensor: &'a Option<T>| tensor.as_ref().map(&convert).transpose();
                let (q, k, v) = (convert(&self.q)?, convert(&self.k)?, optional(&self.v)?);
                Ok(Named { q, k, v, $($name: optional(&self.$name)?,)* })
            }
        }

        impl Named<Elements> {
            pub fn for_reference(&self) -> Inputs<'_> {
                let mut inputs = any!(Elements, &self.q, q => any!(Elements, &self.k, k => match &self.v {
                    Some(v) => any!(Elements, v, v => Inputs::new(q, k, v)),
                    None => Inputs::without_v(q, k),
                }));
                $(if let Some(tensor) = &self.$name {
                    inputs = any!(Elements, tensor, all => inputs.$name($slice(all.as_slice())));
                })*
                inputs
            }
        }

        impl<'a> Named<View<'a>> {
            pub fn for_run(self, out: impl Into<ViewMut<'a>>) -> Tensors<'a> {
                let mut tensors = match self.v {
                    Some(v) => Tensors::new(self.q, self.k, v, out),
                    None => Tensors::without_v(self.q, self.k, out),
                };
                $(if let Some(view) = self.$name {
                    tensors = tensors.$name(view);
                })*
                tensors
            }
        }
    };
}

named! {
    cu_seqlens_q: cast_slice,
    cu_seqlens_k: cast_slice,
    kv_lens: cast_slice,
    page_table: cast_slice,
    sinks: identity,
    alibi_slopes: cast_slice,
    bias: identity,
    mask: identity,
    scale: cast_slice,
    indices: cast_slice,
    compressed_k: identity,
    compressed_page_table: cast_slice,
    compressed_indices: cast_slice,
    q_scale: cast_slice,
    k_scale: cast_slice,
    v_scale: cast_slice,
    score_offsets: cast_slice,
    q_pe: identity,
    k_pe: identity,
    index_lens: cast_slice,
    compressed_index_lens: cast_slice,
}
