//! The weights of one row.

/// The two parts of a log-sum-exp. Added together, a huge row max would swallow the row sum.
pub(super) struct Softmax {
    pub(super) max: f64,
    pub(super) sum: f64,
}

impl Softmax {
    pub(super) fn of(scores: &[f64], sink: f64) -> Self {
        let terms = || scores.iter().chain([&sink]).filter(|&&score| score != f64::NEG_INFINITY);
        let max = terms().fold(f64::NEG_INFINITY, |max, &score| max.max(score));
        Self { max, sum: terms().fold(0.0, |sum, score| sum + (score - max).exp()) }
    }

    pub(super) fn weight(&self, score: f64) -> f64 {
        (score - self.max).exp() / self.sum
    }

    pub(super) fn lse(&self) -> f64 {
        self.max + self.sum.ln()
    }
}
