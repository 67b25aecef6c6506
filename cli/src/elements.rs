//! Q, K and V, whose element size is known only at run time.

use fmha::{Buffer, Device, View, reference};

/// The bits of a tensor on the host.
pub enum Elements {
    /// Either 16-bit float.
    Halves(Vec<u16>),
    /// E4m3 or int8.
    Bytes(Vec<u8>),
}

/// The same on a device.
pub enum DeviceElements {
    Halves(Buffer<u16>),
    Bytes(Buffer<u8>),
}

/// Evaluates `$body` with `$inner` bound to what a tensor of `$kind` holds, whatever its type.
macro_rules! either {
    ($kind:ident, $tensor:expr, $inner:ident => $body:expr) => {
        match $tensor {
            $kind::Halves($inner) => $body,
            $kind::Bytes($inner) => $body,
        }
    };
}

impl Elements {
    pub fn upload(&self, device: &Device) -> fmha::Result<DeviceElements> {
        Ok(match self {
            Self::Halves(elements) => DeviceElements::Halves(device.upload(elements)?),
            Self::Bytes(elements) => DeviceElements::Bytes(device.upload(elements)?),
        })
    }
}

impl DeviceElements {
    pub fn view(&self) -> View<'_> {
        either!(Self, self, buffer => buffer.view())
    }
}

/// The reference's inputs. With no `v`, values are in keys.
pub fn reference_inputs<'a>(
    [q, k]: [&'a Elements; 2],
    v: Option<&'a Elements>,
    compressed_k: Option<&'a Elements>,
) -> reference::Inputs<'a> {
    let inputs = either!(Elements, q, q => either!(Elements, k, k => match v {
        Some(v) => either!(Elements, v, v => reference::Inputs::new(q, k, v)),
        None => reference::Inputs::without_v(q, k),
    }));
    match compressed_k {
        Some(pool) => either!(Elements, pool, pool => inputs.compressed_k(pool)),
        None => inputs,
    }
}
