//! Checks of single tensors, with errors that name them.

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{DType, DeviceLocation, Layout, Result, Tensor, bail};
use fmha::Strides;

/// Rows of Q, K and V begin at multiples of so many bytes.
const ROW_ALIGNMENT: usize = 16;

/// What is known of a tensor without reading it.
#[derive(Clone, Copy)]
pub(crate) struct Argument<'a> {
    name: &'static str,
    dtype: DType,
    location: DeviceLocation,
    layout: &'a Layout,
}

impl<'a> Argument<'a> {
    pub(crate) fn of_tensor(name: &'static str, tensor: &'a Tensor) -> Self {
        let location = tensor.device().location();
        Self { name, dtype: tensor.dtype(), location, layout: tensor.layout() }
    }

    pub(crate) fn of_qkv<S: BackendStorage>([q, k, v]: [(&S, &'a Layout); 3]) -> [Self; 3] {
        [("q", q), ("k", k), ("v", v)].map(|(name, (storage, layout))| Self {
            name,
            dtype: storage.dtype(),
            location: storage.device().location(),
            layout,
        })
    }

    pub(crate) fn dtype(self) -> DType {
        self.dtype
    }

    /// The extents of its axes, which the error calls `axes` if there are not as many.
    pub(crate) fn dims<const RANK: usize>(self, axes: [&str; RANK]) -> Result<[usize; RANK]> {
        match self.layout.dims().try_into() {
            Ok(dims) => Ok(dims),
            Err(_) => self.refuse_shape(format_args!("[{}]", axes.join(", "))),
        }
    }

    pub(crate) fn with_dims(self, dims: &[usize]) -> Result<Self> {
        if self.layout.dims() == dims {
            Ok(self)
        } else {
            self.refuse_shape(format_args!("{dims:?}"))
        }
    }

    pub(crate) fn with_dtype(self, allowed: &[DType]) -> Result<Self> {
        if !allowed.contains(&self.dtype) {
            let allowed: Vec<_> = allowed.iter().map(DType::as_str).collect();
            bail!("{} is {}, but must be {}", self.name, self.dtype.as_str(), allowed.join(" or "))
        }
        Ok(self)
    }

    pub(crate) fn beside(self, other: Argument<'_>) -> Result<Self> {
        let Self { name, location, .. } = self;
        if location != other.location {
            bail!("{name} is on {location:?}, but {} is on {:?}", other.name, other.location)
        }
        Ok(self)
    }

    pub(crate) fn with_contiguous_rows(self) -> Result<Self> {
        let strides = self.layout.stride();
        if let (Some(2..), Some(0 | 2..)) = (self.layout.dims().last(), strides.last()) {
            bail!("{} has strides {strides:?}, but its last axis must be contiguous", self.name)
        }
        Ok(self)
    }

    /// Requires `len` elements with no gaps, of one of these types.
    pub(crate) fn as_list(self, allowed: &[DType], len: usize) -> Result<Self> {
        self.with_dtype(allowed)?.with_dims(&[len])?.with_contiguous_rows()
    }

    /// The same with several axes.
    pub(crate) fn as_block(self, allowed: &[DType], dims: &[usize]) -> Result<Self> {
        if !self.with_dtype(allowed)?.with_dims(dims)?.layout.is_contiguous() {
            bail!("{} has strides {:?}, but must be contiguous", self.name, self.layout.stride())
        }
        Ok(self)
    }

    /// The extent of its last axis.
    pub(crate) fn width(self) -> usize {
        self.layout.dims().last().copied().unwrap_or(0)
    }

    /// The strides of Q, K or V, whose rank is known to be 3 or 4.
    pub(crate) fn strides(self) -> Result<Strides> {
        let offset = self.with_contiguous_rows()?.layout.start_offset();
        let multiple = ROW_ALIGNMENT / self.dtype.size_in_bytes();
        if !offset.is_multiple_of(multiple) {
            bail!("{} starts at element {offset}, but must at a multiple of {multiple}", self.name)
        }
        match *self.layout.stride() {
            [outer, token, head, _] => Ok(Strides::new(outer, token, head)),
            [token, head, _] => Ok(Strides::new(0, token, head)),
            _ => self.refuse_shape(format_args!("of rank 3 or 4")),
        }
    }

    fn refuse_shape<T>(self, allowed: std::fmt::Arguments<'_>) -> Result<T> {
        bail!("{} has shape {:?}, but must be {allowed}", self.name, self.layout.dims())
    }
}
