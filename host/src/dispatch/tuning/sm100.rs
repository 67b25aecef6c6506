//! Blackwell, which has not been measured.

use super::{Tuning, sm90};

pub(super) const TUNING: Tuning = Tuning {
    // An SM's share of 8 TB/s is 1.6 times its share on an H200.
    decode_stages: 10,
    ..sm90::TUNING
};
