//! The tensors that an input file may hold.

use anyhow::{Context, Result, ensure};

use super::input_file::{Entry, InputFile};
use crate::tensors::{NAMES, Named};

/// The tensors of an input file, not yet read.
pub type Entries<'a> = Named<Entry<'a>>;

impl<'a> Entries<'a> {
    /// Refuses a file with any other tensor, so that a misspelt name is not silently dropped.
    pub fn of(file: &'a InputFile) -> Result<Self> {
        for name in file.names() {
            ensure!(
                NAMES.contains(&&*name),
                "unknown tensor `{name}`; the names are {}",
                NAMES.join(", ")
            );
        }
        let required = |name| file.get(name).with_context(|| format!("tensor `{name}` is missing"));
        Ok(Self::new(required("q")?, required("k")?, |name| file.get(name)))
    }

    /// Those of Q, K and V.
    pub fn scales(&self) -> [Option<Entry<'a>>; 3] {
        [self.q_scale, self.k_scale, self.v_scale]
    }

    /// The shape of a tensor with one value for each row of `q`, whose rank has been checked.
    pub fn row_shape(&self) -> &'a [usize] {
        let shape = self.q.shape();
        &shape[..shape.len() - 1]
    }

    pub fn is_packed_or_paged(&self) -> bool {
        self.cu_seqlens_q.or(self.cu_seqlens_k).or(self.page_table).is_some()
    }
}
