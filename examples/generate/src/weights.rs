//! A model's safetensors files, as f32.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use fmha::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

/// The tensors that the model has not taken yet.
pub struct Weights(HashMap<String, Tensor>);

struct Tensor {
    shape: Vec<usize>,
    values: Vec<f32>,
}

impl Weights {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut weights = Self(HashMap::new());
        for name in file_names(folder)? {
            let path = folder.join(name);
            weights.add_file(&path).with_context(|| path.display().to_string())?;
        }
        Ok(weights)
    }

    /// Takes the weight of a module, such as `model.norm`.
    pub fn take(&mut self, module: &str, expected: &[usize]) -> Result<Vec<f32>> {
        let name = format!("{module}.weight");
        let Tensor { shape, values } =
            self.0.remove(&name).with_context(|| format!("the weights lack {name}"))?;
        ensure!(shape == expected, "{name} is {shape:?}, but config.json implies {expected:?}");
        Ok(values)
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let bytes = fs::read(path)?;
        for (name, view) in SafeTensors::deserialize(&bytes)?.iter() {
            let tensor = Tensor { shape: view.shape().to_vec(), values: widen(name, &view)? };
            self.0.insert(name.to_owned(), tensor);
        }
        Ok(())
    }
}

/// The shards that the index names, or else the one file of a small model.
fn file_names(folder: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }

    let path = folder.join("model.safetensors.index.json");
    if !path.exists() {
        return Ok(["model.safetensors".to_owned()].into());
    }
    let read = || -> Result<Index> { Ok(serde_json::from_str(&fs::read_to_string(&path)?)?) };
    Ok(read().with_context(|| path.display().to_string())?.weight_map.into_values().collect())
}

fn widen(name: &str, view: &TensorView<'_>) -> Result<Vec<f32>> {
    fn convert<const N: usize>(bytes: &[u8], to_f32: impl Fn([u8; N]) -> f32) -> Vec<f32> {
        bytes.as_chunks().0.iter().map(|&element| to_f32(element)).collect()
    }

    Ok(match view.dtype() {
        Dtype::BF16 => convert(view.data(), |bytes| bf16::from_le_bytes(bytes).to_f32()),
        Dtype::F16 => convert(view.data(), |bytes| f16::from_le_bytes(bytes).to_f32()),
        Dtype::F32 => convert(view.data(), f32::from_le_bytes),
        other => bail!("{name} is {other:?}, but only BF16, F16 and F32 are implemented"),
    })
}
