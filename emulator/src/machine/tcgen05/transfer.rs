//! `tcgen05.ld` and `tcgen05.st`.

use std::ops::Range;

use super::history::{Access, BAND_LANES, BLOCK_BANDS, Region};
use super::knowledge::Kind;
use crate::machine::Cluster;
use crate::machine::fault::{Result, Site};
use crate::memory::{TENSOR_LANES, TensorPlace};
use crate::program::{Shape, TensorTransfer, Use};
use crate::registers::LANES;

impl Cluster<'_> {
    pub(super) fn load_tensor(&mut self, site: Site, transfer: &TensorTransfer) -> Result<()> {
        self.warps[site.warp].tensor_loads.push(site.pc);
        self.pair_words(site, transfer, Kind::Load, |register, word| *register = *word)
    }

    pub(super) fn store_tensor(&mut self, site: Site, transfer: &TensorTransfer) -> Result<()> {
        self.pair_words(site, transfer, Kind::Store, |register, word| *word = *register)
    }

    /// Checks a transfer, and then brings each register together with its word of tensor memory.
    fn pair_words(
        &mut self,
        site: Site,
        transfer: &TensorTransfer,
        kind: Kind,
        copy: impl Fn(&mut u32, &mut u32),
    ) -> Result<()> {
        let corner = self.corner(site, transfer)?;
        let ((group, warp), member) = (self.place_in_group(site.warp), self.member(site.warp));
        let event = self.tensor_cores[group].knowledge.issue(warp, kind);
        let first_band = member * BLOCK_BANDS + corner.lane / BAND_LANES;
        let bands = ((1 << (transfer.shape.lanes() / BAND_LANES)) - 1) << first_band;
        let spans = column_spans(transfer, corner.column);
        let all_columns = corner.column..spans.last().map_or(corner.column, |last| last.end);
        for columns in spans {
            let region = Region { bands, columns };
            self.record_access(Access { site, event, region, writes: kind == Kind::Store })?;
        }

        let warp = &mut self.warps[site.warp];
        let memory = &mut self.tensor_cores[group].memory[member];
        let allocation = site.blame(memory.holding(&all_columns))?;
        for (index, &row) in transfer.registers.iter().enumerate() {
            for (thread, register) in warp.registers.words_mut(row).iter_mut().enumerate() {
                let (lane, column) = transfer.shape.position(thread, index);
                copy(register, &mut allocation.lane(corner.lane + lane, corner.column)[column]);
            }
        }
        Ok(())
    }

    /// Where a transfer starts, which has to be in the quarter of the lanes that is its warp's.
    fn corner(&self, site: Site, transfer: &TensorTransfer) -> Result<TensorPlace> {
        let base = self.uniform::<u32>(site, transfer.address.base, "address in tensor memory")?;
        let corner = TensorPlace::from(base.wrapping_add(transfer.address.offset));
        let lanes = corner.lane..corner.lane + transfer.shape.lanes();
        let first_own = self.warps[site.warp].index * LANES % TENSOR_LANES;
        let own = first_own..first_own + LANES;
        if lanes.start < own.start || lanes.end > own.end {
            return site.fault(format!("another warp's lanes: {lanes:?} are not within {own:?}"));
        }
        if !lanes.start.is_multiple_of(BAND_LANES) {
            return site.fault(format!("misaligned access: lanes {lanes:?} of tensor memory"));
        }
        Ok(corner)
    }

    pub fn require_not_loading(&self, site: Site, uses: &[Use]) -> Result<()> {
        for &pc in &self.warps[site.warp].tensor_loads {
            let loading = self.program.instructions[pc].loaded_from_tensor_memory();
            if uses.iter().any(|used| loading.contains(&used.row)) {
                return site.fault(format!(
                    "missing tcgen05.wait::ld: the load on line {} may still be writing a register",
                    self.line(pc)
                ));
            }
        }
        Ok(())
    }
}

/// The columns that a transfer touches, from left to right.
fn column_spans(transfer: &TensorTransfer, first: usize) -> Vec<Range<usize>> {
    let registers = transfer.registers.len();
    let (starts, width) = match transfer.shape {
        Shape::Lanes16Bits32Twice { split } if split >= registers => {
            (vec![first, first + split], registers)
        }
        shape => (vec![first], shape.position(LANES - 1, registers - 1).1 + 1),
    };
    starts.into_iter().map(|start| start..start + width).collect()
}
