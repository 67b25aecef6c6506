//! TMA loads. Boxes land whole, and in any order.

use fmha_driver::TensorMap;

use super::Cluster;
use super::async_copy::copy_and_pad;
use super::fault::{Result, Site};
use super::schedule::Timing;
use crate::memory::{CHUNK_BYTES, Mbarrier, SharedPlace, swizzle};
use crate::program::TensorCopy;
use crate::registers::lanes_of;
use crate::tensor_map::Tensor;

const DESTINATION_ALIGNMENT: usize = 128;

pub struct PendingBox {
    site: Site,
    tensor: Tensor,
    corner: [i64; 5],
    destination: SharedPlace,
    mbarrier: SharedPlace,
}

impl Cluster<'_> {
    pub(super) fn issue_boxes(&mut self, site: Site, copy: &TensorCopy) -> Result<()> {
        self.require_prior_grid_ended(site)?;
        for lane in lanes_of(site.lanes) {
            let pending = self.describe_box(site.lane(lane), lane, copy)?;
            self.boxes.push(pending);
            if self.habits.copies == Timing::Earliest {
                self.land_box(0)?;
            }
        }
        Ok(())
    }

    fn describe_box(&self, site: Site, lane: usize, copy: &TensorCopy) -> Result<PendingBox> {
        let map = self.place(site, copy.map, align_of::<TensorMap>())?;
        let map = self.memory.bytes(map, size_of::<TensorMap>());
        let tensor = site.blame(map.and_then(Tensor::decode))?;
        if tensor.rank as usize != copy.coordinates.len() {
            return site.fault(format!("the tensor map has {} axes", tensor.rank));
        }
        let mut corner = [0; 5];
        for (coordinate, &row) in corner.iter_mut().zip(&copy.coordinates) {
            *coordinate = (self.warps[site.warp].registers.words(row)[lane] as i32).into();
        }
        let first_byte = corner[0] * i64::from(tensor.element_bytes);
        if first_byte % CHUNK_BYTES as i64 != 0 {
            return site
                .fault(format!("misaligned access: a box starts {first_byte} bytes into a row"));
        }
        let destination = self.shared_place(site, copy.destination, DESTINATION_ALIGNMENT)?;
        let mbarrier = self.shared_place(site, copy.mbarrier, Mbarrier::BYTES)?;
        if mbarrier.block != destination.block {
            return site.fault("the mbarrier is not in the same block as the destination");
        }
        Ok(PendingBox { site, tensor, corner, destination, mbarrier })
    }

    /// Lands one box that `mbarrier` is told of, and says whether there was any.
    pub(super) fn land_box_for(&mut self, mbarrier: SharedPlace) -> Result<bool> {
        let (count, first) = (self.boxes.len(), self.random.below(self.boxes.len()));
        match (first..count).chain(0..first).find(|&at| self.boxes[at].mbarrier == mbarrier) {
            Some(index) => self.land_box(index).map(|()| true),
            None => Ok(false),
        }
    }

    pub(super) fn land_box(&mut self, index: usize) -> Result<()> {
        let PendingBox { site, tensor, corner, destination, mbarrier } =
            self.boxes.swap_remove(index);
        let shared = &mut self.memory.shared[destination.block];
        let (row_bytes, width) = (tensor.box_row_bytes(), tensor.swizzle_bytes as usize);

        // Every row is cut off at the same columns.
        let element_bytes = i64::from(tensor.element_bytes);
        let first_byte = corner[0] * element_bytes;
        let tensor_bytes = tensor.extents[0] as i64 * element_bytes;
        let start = first_byte.clamp(0, tensor_bytes);
        let length = ((first_byte + row_bytes as i64).clamp(0, tensor_bytes) - start) as usize;
        let leading_zeros = (-first_byte).max(0) as usize;

        let mut position = [0; 5];
        for row in 0..tensor.box_bytes() as usize / row_bytes {
            let source = match row_address(&tensor, &corner, &position) {
                Some(address) if length != 0 => site
                    .blame(self.memory.global.bytes(address.wrapping_add(start as u64), length))?,
                _ => &[],
            };
            for column in (0..row_bytes).step_by(CHUNK_BYTES) {
                let address = swizzle(destination.address + row * row_bytes + column, width);
                let from = source.get(column.wrapping_sub(leading_zeros)..).unwrap_or_default();
                copy_and_pad(site.blame(shared.async_write(address, CHUNK_BYTES))?, from);
            }
            advance(&mut position, &tensor.box_extents);
        }
        site.blame(self.memory.update_mbarrier(mbarrier, 0, -(tensor.box_bytes() as i64)))
    }

    pub(super) fn require_no_boxes_for(&self, block: usize) -> Result<()> {
        match self.boxes.iter().find(|pending| pending.destination.block == block) {
            Some(pending) => pending.site.fault("the block exited without waiting for this copy"),
            None => Ok(()),
        }
    }
}

/// The start of the tensor's row at `position` in the box, unless that lies outside the tensor.
fn row_address(tensor: &Tensor, corner: &[i64; 5], position: &[u32; 5]) -> Option<u64> {
    (1..5).try_fold(tensor.address, |address, axis| {
        let index = (corner[axis] + i64::from(position[axis])) as u64;
        let offset = index.wrapping_mul(tensor.strides[axis - 1]);
        (index < tensor.extents[axis]).then_some(address.wrapping_add(offset))
    })
}

/// Steps to the next row of a box.
fn advance(position: &mut [u32; 5], extents: &[u32; 5]) {
    for (index, &extent) in position.iter_mut().zip(extents).skip(1) {
        *index += 1;
        if *index < extent {
            return;
        }
        *index = 0;
    }
}
