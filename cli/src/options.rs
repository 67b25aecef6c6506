//! Values that both command-line options and the shapes file take.

use std::str::FromStr;

use clap::ValueEnum;
use fmha::{Problem, Sage, Splits};
use fmha_conformance::SetIfSome;
use serde::Deserialize;

/// The options that `fmha run`, `fmha decode` and a shapes file all have.
#[derive(Clone, Copy, Debug, Default, clap::Args, Deserialize)]
#[serde(default)]
pub struct Options {
    /// The order of axes; bhsd swaps the middle two of four, and makes pages HND
    #[arg(long, value_enum, default_value_t)]
    pub layout: Layout,
    /// Keep keys from LEFT before a query to RIGHT after it; -1 is unbounded
    #[arg(long, value_name = "LEFT,RIGHT", allow_hyphen_values = true, default_value = "-1,-1")]
    pub window: Window,
    /// Cap scores smoothly at plus or minus C
    #[arg(long, value_name = "C")]
    pub softcap: Option<f32>,
    /// Keep each sequence's bits independent of the rest of the batch
    #[arg(long)]
    pub batch_invariant: bool,
    /// Skip tiles whose weights are all below FACTOR / keys times the largest so far
    #[arg(long, value_name = "FACTOR", allow_hyphen_values = true)]
    pub skip_softmax: Option<f32>,
    /// Compute in 8 bits with a scale for each block of tokens, quantising 16-bit input first
    #[arg(long)]
    pub sage: bool,
}

impl Options {
    pub fn apply_to(self, problem: Problem) -> Problem {
        problem
            .with_layout(self.layout.into())
            .with_window(self.window.left, self.window.right)
            .set(self.softcap, Problem::with_softcap)
            .set(self.batch_invariant.then_some(Splits::BatchInvariant), Problem::with_splits)
            .set(self.skip_softmax, Problem::with_skip_softmax)
            .set(self.sage.then(Sage::new), Problem::with_sage)
    }
}

/// The type of generated queries, or of their cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum DType {
    #[default]
    Bf16,
    F16,
    E4m3,
}

impl From<DType> for fmha::DType {
    fn from(dtype: DType) -> Self {
        match dtype {
            DType::Bf16 => Self::Bf16,
            DType::F16 => Self::F16,
            DType::E4m3 => Self::E4m3,
        }
    }
}

/// The order of the token and head axes. Pages go by the names NHD and HND.
#[derive(Clone, Copy, Debug, Default, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    #[default]
    #[serde(alias = "nhd")]
    #[value(alias = "nhd")]
    Bshd,
    #[serde(alias = "hnd")]
    #[value(alias = "hnd")]
    Bhsd,
}

impl Layout {
    /// Puts batch, token, head and dim in this layout's order. It is its own inverse.
    pub fn arrange<T>(self, [batch, token, head, dim]: [T; 4]) -> [T; 4] {
        match self {
            Self::Bshd => [batch, token, head, dim],
            Self::Bhsd => [batch, head, token, dim],
        }
    }

    /// Writes the names of those axes as a shape, in this layout's order.
    pub fn shape_text(self, axes: [&str; 4]) -> String {
        format!("[{}]", self.arrange(axes).join(","))
    }
}

impl From<Layout> for fmha::Layout {
    fn from(layout: Layout) -> Self {
        match layout {
            Layout::Bshd => Self::Bshd,
            Layout::Bhsd => Self::Bhsd,
        }
    }
}

/// How far a query sees to each side. It is written as two numbers, where -1 is unbounded.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(try_from = "[i64; 2]")]
pub struct Window {
    pub left: Option<usize>,
    pub right: Option<usize>,
}

impl Window {
    /// What to tell a user who gave a right edge to queries that see no later key.
    pub fn idle_right_edge(self, is_causal: bool) -> Option<String> {
        let right = self.right.filter(|&right| is_causal && right > 0)?;
        Some(format!("the window's right edge of {right} has no effect: attention is causal"))
    }
}

impl TryFrom<[i64; 2]> for Window {
    type Error = &'static str;

    fn try_from([left, right]: [i64; 2]) -> Result<Self, Self::Error> {
        let reach = |keys: i64| match keys {
            -1 => Ok(None),
            _ => usize::try_from(keys).map(Some).or(Err("a window's edge is -1 or more")),
        };
        Ok(Self { left: reach(left)?, right: reach(right)? })
    }
}

impl FromStr for Window {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "expected two integers, as in 127,0 or -1,0";
        let (left, right) = text.split_once(',').ok_or(FORM)?;
        let parse = |edge: &str| edge.trim().parse::<i64>().or(Err(FORM));
        [parse(left)?, parse(right)?].try_into()
    }
}
