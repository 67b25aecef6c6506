//! The weights of one row.

/// The two parts of a log-sum-exp. Added together, a huge maximum would swallow the total.
pub(super) struct Softmax {
    pub(super) max: f64,
    pub(super) total: f64,
}

impl Softmax {
    pub(super) fn of(scores: &[f64], sink: f64) -> Self {
        let terms = || scores.iter().chain([&sink]).filter(|&&score| score != f64::NEG_INFINITY);
        let max = terms().fold(f64::NEG_INFINITY, |max, &score| max.max(score));
        Self { max, total: terms().fold(0.0, |total, score| total + (score - max).exp()) }
    }

    pub(super) fn weight(&self, score: f64) -> f64 {
        (score - self.max).exp() / self.total
    }

    pub(super) fn lse(&self) -> f64 {
        self.max + self.total.ln()
    }
}
