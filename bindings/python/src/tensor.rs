//! A PyTorch tensor's description, and the checks on it.

use fmha::{DType, HeadValues, ScoreStrides, Strides};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;
use pyo3::{PyErr, intern};

use crate::error::{Error, Result};
use crate::gpu::Gpu;

const MAX_AXES: usize = 4;
const STRIDE_ALIGNMENT_BYTES: usize = 16;

/// The `torch.dtype`s that some argument may have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Bf16,
    F16,
    F32,
    I32,
    I64,
    Bool,
    U8,
    E4m3,
    Int8,
}

impl Kind {
    pub(crate) const FLOAT_ROWS: &[Self] = &[Self::Bf16, Self::F16, Self::E4m3];
    pub(crate) const CACHES: &[Self] = &[Self::Bf16, Self::F16, Self::E4m3, Self::U8];
    pub(crate) const QUERIES: &[Self] = &[Self::Bf16, Self::F16, Self::E4m3, Self::Int8];
    const NAMES: [&str; 9] = [
        "bfloat16",
        "float16",
        "float32",
        "int32",
        "int64",
        "bool",
        "uint8",
        "float8_e4m3fn",
        "int8",
    ];

    /// What K may be under queries of this kind.
    pub(crate) fn of_keys(&self) -> &[Self] {
        match self {
            Self::Bf16 => &[Self::Bf16, Self::E4m3, Self::U8],
            Self::F16 => &[Self::F16, Self::E4m3],
            _ => std::slice::from_ref(self),
        }
    }

    /// What V is beside keys of this kind.
    pub(crate) fn of_values(self) -> Self {
        if self == Self::Int8 { Self::E4m3 } else { self }
    }

    /// What the output is for queries of this kind.
    pub(crate) fn of_output(self) -> Self {
        if self == Self::F16 { Self::F16 } else { Self::Bf16 }
    }

    fn is(self, dtype: &Bound<'_, PyAny>) -> PyResult<bool> {
        static DTYPES: [PyOnceLock<Py<PyAny>>; 9] = [const { PyOnceLock::new() }; 9];
        let name = Self::NAMES[self as usize];
        Ok(DTYPES[self as usize].import(dtype.py(), "torch", name)?.is(dtype))
    }
}

/// An axis's name, and its extent if another tensor has settled that.
pub(crate) type Axis = (&'static str, Option<usize>);

/// A tensor that has the device, type and shape that its argument needs.
pub(crate) struct Tensor<'py> {
    pub(crate) name: &'static str,
    object: Bound<'py, PyAny>,
    axes: usize,
    pub(crate) kind: Kind,
    /// Padded in front with ones, so that `[tokens, heads, dim]` reads as a batch of one.
    pub(crate) shape: [usize; MAX_AXES],
    /// In elements, padded in front with zeros.
    pub(crate) strides: [usize; MAX_AXES],
}

impl<'py> Tensor<'py> {
    pub(crate) fn read(
        gpu: &Gpu,
        name: &'static str,
        object: &Bound<'py, PyAny>,
        kinds: &[Kind],
        axes: &[Axis],
    ) -> Result<Self> {
        let py = object.py();
        check_place(gpu, name, object)?;
        let kind = kind_of(name, object, kinds)?;
        let extents = object.getattr(intern!(py, "shape"))?;
        if extents.len()? != axes.len() {
            let names: Vec<_> = axes.iter().map(|&(axis, _)| axis).collect();
            let (count, names) = (extents.len()?, names.join(", "));
            return Err(Error::wrong_value(format_args!(
                "{name} has {count} axes, but must be [{names}]"
            )));
        }
        let shape = padded(&extents, 1)?;
        for (&(axis, wanted), &extent) in axes.iter().zip(&shape[MAX_AXES - axes.len()..]) {
            if let Some(wanted) = wanted.filter(|&wanted| wanted != extent) {
                return Err(Error::wrong_value(format_args!(
                    "{name} has {extent} on its {axis} axis, but must have {wanted}"
                )));
            }
        }
        let strides = padded(&object.call_method0(intern!(py, "stride"))?, 0)?;
        Ok(Self { name, object: object.clone(), axes: axes.len(), kind, shape, strides })
    }

    /// Reads a tensor that may have no gaps.
    pub(crate) fn read_contiguous(
        gpu: &Gpu,
        name: &'static str,
        object: &Bound<'py, PyAny>,
        kind: Kind,
        axes: &[Axis],
    ) -> Result<Self> {
        Self::read(gpu, name, object, &[kind], axes)?.without_gaps()
    }

    /// Reads one that may be absent.
    pub(crate) fn read_optional(
        gpu: &Gpu,
        name: &'static str,
        object: &Option<Bound<'py, PyAny>>,
        kinds: &[Kind],
        axes: &[Axis],
    ) -> Result<Option<Self>> {
        object.as_ref().map(|object| Self::read(gpu, name, object, kinds, axes)).transpose()
    }

    pub(crate) fn without_gaps(self) -> Result<Self> {
        match self.object.call_method0(intern!(self.object.py(), "is_contiguous"))?.is_truthy()? {
            true => Ok(self),
            false => Err(Error::wrong_value(format_args!(
                "{} has gaps, but must be contiguous",
                self.name
            ))),
        }
    }

    /// Its own axes, with the `names` of four, and with `width` in place of the last one's extent.
    pub(crate) fn axes_but_for(
        &self,
        names: [&'static str; MAX_AXES],
        width: Option<usize>,
    ) -> Vec<Axis> {
        let extent = |axis| if axis + 1 == MAX_AXES { width } else { Some(self.shape[axis]) };
        (MAX_AXES - self.axes..MAX_AXES).map(|axis| (names[axis], extent(axis))).collect()
    }

    /// Reads an int32 tensor that may be absent, and may have no gaps.
    pub(crate) fn read_integers(
        gpu: &Gpu,
        name: &'static str,
        object: &Option<Bound<'py, PyAny>>,
        axes: &[Axis],
    ) -> Result<Option<Self>> {
        let read = |object| Self::read_contiguous(gpu, name, object, Kind::I32, axes);
        object.as_ref().map(read).transpose()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The type of a tensor that is one of [`Kind::QUERIES`] or [`Kind::CACHES`].
    pub(crate) fn dtype(&self) -> DType {
        match self.kind {
            Kind::F16 => DType::F16,
            Kind::E4m3 | Kind::U8 => DType::E4m3,
            Kind::Int8 => DType::Int8,
            _ => DType::Bf16,
        }
    }

    pub(crate) fn address(&self) -> Result<usize> {
        let name = self.name;
        match self.object.call_method0(intern!(self.object.py(), "data_ptr"))?.extract()? {
            // To the library, zero would mean that the argument was not given.
            0 => Err(Error::wrong_value(format_args!("{name} has no memory of its own"))),
            address => Ok(address),
        }
    }

    /// The address and size in bytes of the storage that it views.
    pub(crate) fn storage(&self) -> PyResult<(usize, usize)> {
        let storage = self.object.call_method0("untyped_storage")?;
        Ok((
            storage.call_method0("data_ptr")?.extract()?,
            storage.call_method0("nbytes")?.extract()?,
        ))
    }

    pub(crate) fn has_contiguous_rows(&self) -> bool {
        self.strides[3] == 1 || self.shape[3] == 1 || self.is_empty()
    }

    pub(crate) fn check_contiguous_rows(&self) -> Result<()> {
        if self.has_contiguous_rows() {
            return Ok(());
        }
        let (name, stride) = (self.name, self.strides[3]);
        Err(Error::wrong_value(format_args!(
            "{name} has a stride of {stride} on its last axis, but must have 1"
        )))
    }

    /// The strides of `[outer, tokens, heads, dim]`.
    pub(crate) fn row_strides(&self) -> Result<Strides> {
        self.check_contiguous_rows()?;
        let multiple = STRIDE_ALIGNMENT_BYTES / self.dtype().bytes();
        // PyTorch leaves anything in a stride that is never stepped along.
        let stride = |axis: usize| {
            let is_unused = self.shape[axis] == 1 || self.is_empty();
            let stride = self.strides[axis];
            if is_unused && !stride.is_multiple_of(multiple) { 0 } else { stride }
        };
        Ok(Strides::new(stride(0), stride(1), stride(2)))
    }

    /// The strides of a bias or mask whose first three axes broadcast to `extents`.
    pub(crate) fn score_strides(&self, extents: [usize; 3]) -> Result<ScoreStrides> {
        self.check_contiguous_rows()?;
        let stride = |axis: usize| match self.shape[axis] {
            1 => Ok(0),
            extent if extent == extents[axis] => Ok(self.strides[axis]),
            extent => Err(Error::wrong_value(format_args!(
                "{} has {extent} on axis {axis}, but must have 1 or {}",
                self.name, extents[axis]
            ))),
        };
        Ok(ScoreStrides::new(stride(0)?, stride(1)?, stride(2)?))
    }

    /// Which of its two shapes a tensor of sinks or slopes has.
    pub(crate) fn head_values(&self) -> HeadValues {
        if self.axes == 1 { HeadValues::PerHead } else { HeadValues::PerSequenceAndHead }
    }
}

/// How many axes an argument has. Reading it says what is wrong with one that is no tensor.
pub(crate) fn rank(object: &Bound<'_, PyAny>) -> usize {
    object.getattr(intern!(object.py(), "ndim")).and_then(|rank| rank.extract()).unwrap_or(0)
}

fn check_place(gpu: &Gpu, name: &str, object: &Bound<'_, PyAny>) -> Result<()> {
    static TENSOR: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = object.py();
    if !object.is_instance(TENSOR.import(py, "torch", "Tensor")?)? {
        let class = object.get_type().name()?;
        return Err(Error::wrong_type(format_args!("{name} is a {class}, but must be a tensor")));
    }
    let (place, wanted) = (object.getattr(intern!(py, "device"))?, gpu.place.bind(py));
    if place.eq(wanted)? {
        return Ok(());
    }
    Err(Error::wrong_value(format_args!("{name} is on {place}, but must be on {wanted}")))
}

fn kind_of(name: &str, object: &Bound<'_, PyAny>, kinds: &[Kind]) -> Result<Kind> {
    let dtype = object.getattr(intern!(object.py(), "dtype"))?;
    for &kind in kinds {
        if kind.is(&dtype)? {
            return Ok(kind);
        }
    }
    let names: Vec<_> = kinds.iter().map(|&kind| Kind::NAMES[kind as usize]).collect();
    let names = names.join(" or ");
    Err(Error::wrong_type(format_args!("{name} has type {dtype}, but must have {names}")))
}

/// The integers of a tuple, after as many `fill`s as are needed.
fn padded(tuple: &Bound<'_, PyAny>, fill: usize) -> PyResult<[usize; MAX_AXES]> {
    let mut values = [fill; MAX_AXES];
    let items = tuple.cast::<PyTuple>().map_err(PyErr::from)?.iter();
    for (value, item) in values.iter_mut().rev().zip(items.rev()) {
        *value = item.extract()?;
    }
    Ok(values)
}
