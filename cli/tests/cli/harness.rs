//! Builds input files, runs the binary and reads its output.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use fmha::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

pub const INPUT: &str = "in.safetensors";
pub const OUTPUT: &str = "out.safetensors";

/// A tensor, with its values widened.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

impl Tensor {
    pub fn new(dtype: Dtype, shape: &[usize], values: &[f64]) -> Self {
        Self { dtype, shape: shape.to_vec(), values: values.to_vec() }
    }

    pub fn zeros(dtype: Dtype, shape: &[usize]) -> Self {
        Self::new(dtype, shape, &vec![0.0; shape.iter().product()])
    }

    /// A bf16 tensor whose elements are a function of their index.
    pub fn from_fn<const RANK: usize>(
        shape: [usize; RANK],
        value: impl FnMut([usize; RANK]) -> f64,
    ) -> Self {
        let stride = |axis: usize| shape[axis + 1..].iter().product::<usize>();
        let index = |flat| std::array::from_fn(|axis| flat / stride(axis) % shape[axis]);
        let values = (0..shape.iter().product()).map(index).map(value).collect();
        Self { dtype: Dtype::BF16, shape: shape.to_vec(), values }
    }

    pub fn mask(shape: [usize; 4], mut is_visible: impl FnMut([usize; 4]) -> bool) -> Self {
        Self::from_fn(shape, |index| is_visible(index).into()).of_type(Dtype::BOOL)
    }

    pub fn integers(values: &[i64]) -> Self {
        Self::from_fn([values.len()], |[index]| values[index] as f64).of_type(Dtype::I64)
    }

    pub fn floats(shape: &[usize], values: &[f64]) -> Self {
        Self::new(Dtype::F32, shape, values)
    }

    pub fn of_type(self, dtype: Dtype) -> Self {
        Self { dtype, ..self }
    }

    fn encode(&self) -> Vec<u8> {
        let bytes = |&value: &f64| match self.dtype {
            Dtype::BF16 => bf16::from_f64(value).to_le_bytes().to_vec(),
            Dtype::F16 => f16::from_f64(value).to_le_bytes().to_vec(),
            Dtype::F32 => (value as f32).to_le_bytes().to_vec(),
            Dtype::F64 => value.to_le_bytes().to_vec(),
            Dtype::F8_E4M3 => vec![e4m3(value)],
            Dtype::F8_E5M2 => vec![f16::from_f64(value).to_le_bytes()[1]],
            Dtype::F8_E8M0 => vec![(value.log2() + 127.0) as u8],
            integer => (value as i128).to_le_bytes()[..integer.bitsize() / 8].to_vec(),
        };
        self.values.iter().flat_map(bytes).collect()
    }

    fn decode(view: &TensorView<'_>) -> Self {
        let value = |bytes: &[u8]| match view.dtype() {
            Dtype::BF16 => bf16::from_le_bytes(bytes.try_into().unwrap()).to_f64(),
            Dtype::F16 => f16::from_le_bytes(bytes.try_into().unwrap()).to_f64(),
            Dtype::I64 => i64::from_le_bytes(bytes.try_into().unwrap()) as f64,
            _ => f32::from_le_bytes(bytes.try_into().unwrap()).into(),
        };
        let values: Vec<_> = view.data().chunks(view.dtype().bitsize() / 8).map(value).collect();
        Self::new(view.dtype(), view.shape(), &values)
    }
}

/// The bits of a value that e4m3 holds exactly. They are those of an f16 that is 256 times smaller,
/// less the top bit of its exponent.
fn e4m3(value: f64) -> u8 {
    let bits = f16::from_f64(value / 256.0).to_bits();
    assert_eq!(bits & 0x407f, 0, "{value} is no e4m3 value");
    (bits >> 8 & 0x80 | bits >> 7 & 0x7f) as u8
}

/// The tensors of an input file.
#[derive(Clone)]
pub struct Input(BTreeMap<&'static str, Tensor>);

impl Input {
    /// One head of 8 columns, with zero scores and `V[j] = j`. So each output is the mean of the
    /// visible positions, and each LSE the log of their count.
    pub fn ramp(batch: usize, q_len: usize, keys: usize) -> Self {
        Self(BTreeMap::from([
            ("q", Tensor::from_fn([batch, q_len, 1, 8], |_| 0.0)),
            ("k", Tensor::from_fn([batch, keys, 1, 8], |_| 1.0)),
            ("v", Tensor::from_fn([batch, keys, 1, 8], |[_, key, _, _]| key as f64)),
        ]))
    }

    /// One sequence of `length` keys over a pool of four 16-token pages, where V is the page's id.
    pub fn paged(length: f64, table: [f64; 3]) -> Self {
        Self::ramp(1, 1, 0)
            .with("k", Tensor::from_fn([4, 16, 1, 8], |_| 1.0))
            .with("v", Tensor::from_fn([4, 16, 1, 8], |[page, ..]| page as f64))
            .with("kv_lens", Tensor::new(Dtype::I64, &[1], &[length]))
            .with("page_table", Tensor::new(Dtype::I64, &[1, 3], &table))
    }

    /// Makes the queries zeros, packed between `edges`.
    pub fn with_packed_queries(self, edges: &[i64]) -> Self {
        let tokens = edges[edges.len() - 1] as usize;
        self.with("q", Tensor::from_fn([tokens, 1, 8], |_| 0.0))
            .with("cu_seqlens_q", Tensor::integers(edges))
    }

    /// Packs the cache between `edges`. V counts its tokens straight through all sequences.
    pub fn with_packed_keys(self, edges: &[i64]) -> Self {
        let tokens = edges[edges.len() - 1] as usize;
        self.with("k", Tensor::from_fn([tokens, 1, 8], |_| 1.0))
            .with("v", Tensor::from_fn([tokens, 1, 8], |[token, _, _]| token as f64))
            .with("cu_seqlens_k", Tensor::integers(edges))
    }

    /// As [`Input::ramp`], with both queries and keys packed.
    pub fn packed(query_edges: &[i64], key_edges: &[i64]) -> Self {
        Self::ramp(0, 0, 0).with_packed_queries(query_edges).with_packed_keys(key_edges)
    }

    pub fn with(mut self, name: &'static str, tensor: Tensor) -> Self {
        self.0.insert(name, tensor);
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.0.remove(name);
        self
    }

    pub fn retyped(mut self, names: &[&str], dtype: Dtype) -> Self {
        for name in names {
            self.0.get_mut(*name).unwrap().dtype = dtype;
        }
        self
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let data: Vec<_> = self.0.values().map(Tensor::encode).collect();
        let views = self.0.iter().zip(&data).map(|((name, tensor), data)| {
            (name, TensorView::new(tensor.dtype, tensor.shape.clone(), data).unwrap())
        });
        safetensors::serialize(views, None).unwrap()
    }
}

/// A scratch directory that holds `bytes` as [`INPUT`].
pub fn directory_with(bytes: &[u8]) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join(INPUT), bytes).unwrap();
    directory
}

/// The binary with `arguments`, split at spaces, on a machine that shows it no GPU.
pub fn command(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fmha"));
    command.args(arguments.split_whitespace()).env("CUDA_VISIBLE_DEVICES", "");
    command
}

pub fn fmha(arguments: &str) -> Output {
    command(arguments).output().unwrap()
}

pub fn fmha_in(directory: &TempDir, arguments: &str) -> Output {
    command(arguments).current_dir(directory).output().unwrap()
}

/// The tensors of an output file, which must be exactly those in `names`.
pub fn read_tensors<const COUNT: usize>(path: &Path, names: [&str; COUNT]) -> [Tensor; COUNT] {
    let bytes = fs::read(path).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(file.len(), COUNT);
    names.map(|name| Tensor::decode(&file.tensor(name).unwrap()))
}

/// `out` and `lse`, which must be all that the file holds.
pub fn read_output(path: &Path) -> (Tensor, Tensor) {
    read_tensors(path, ["out", "lse"]).into()
}

/// The standard output of a run that must have succeeded.
#[track_caller]
pub fn success(output: &Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout.clone()).unwrap()
}

/// Requires status 2, and no output but one line that holds `cause`.
#[track_caller]
pub fn assert_refused(output: &Output, cause: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2), "expected {cause:?}, got {stderr:?}");
    assert!(stderr.starts_with("fmha: error: ") && stderr.lines().count() == 1, "{stderr:?}");
    assert!(stderr.contains(cause), "expected {cause:?}, got {stderr:?}");
    assert!(output.stdout.is_empty());
}
