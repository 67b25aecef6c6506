//! TMA loads: which box of a tensor an instruction names, and how it is laid out in shared memory.

use fmha_driver::TensorMap;

use super::Cluster;
use super::async_copy::copy_and_pad;
use super::delivery::Payload;
use super::fault::{Result, Site};
use crate::memory::{CHUNK_BYTES, GlobalMemory, SharedMemory, swizzle};
use crate::program::{Address, TensorCopy};
use crate::registers::lanes_of;
use crate::tensor_map::Tensor;

pub struct TensorBox {
    tensor: Tensor,
    corner: [i64; 5],
}

impl Cluster<'_> {
    pub(super) fn issue_boxes(&mut self, site: Site, copy: &TensorCopy) -> Result<()> {
        self.require_prior_grid_ended(site)?;
        for lane in lanes_of(site.lanes) {
            let site = site.lane(lane);
            let payload = Payload::Box(Box::new(self.name_box(site, lane, copy)?));
            self.send(site, payload, copy.destination, copy.mbarrier)?;
        }
        Ok(())
    }

    /// The tensor of the map that the first lane of `site` names.
    pub(super) fn tensor(&self, site: Site, map: Address, rank: usize) -> Result<Tensor> {
        let map = self.place(site, map, align_of::<TensorMap>())?;
        let map = self.memory.bytes(map, size_of::<TensorMap>());
        let tensor = site.blame(map.and_then(Tensor::decode))?;
        if tensor.rank as usize != rank {
            return site.fault(format!("the tensor map has {} axes", tensor.rank));
        }
        Ok(tensor)
    }

    fn name_box(&self, site: Site, lane: usize, copy: &TensorCopy) -> Result<TensorBox> {
        let tensor = self.tensor(site, copy.map, copy.coordinates.len())?;
        let mut corner = [0; 5];
        for (coordinate, &row) in corner.iter_mut().zip(&copy.coordinates) {
            *coordinate = (self.warps[site.warp].registers.words(row)[lane] as i32).into();
        }
        let first_byte = corner[0] * i64::from(tensor.element_bytes);
        if first_byte % CHUNK_BYTES as i64 != 0 {
            return site
                .fault(format!("misaligned access: a box starts {first_byte} bytes into a row"));
        }
        Ok(TensorBox { tensor, corner })
    }
}

impl TensorBox {
    /// Of its place in shared memory.
    pub const ALIGNMENT: usize = 128;

    /// Says how many bytes it wrote, zeros included.
    pub fn copy(
        &self,
        global: &GlobalMemory,
        shared: &mut SharedMemory,
        destination: usize,
    ) -> std::result::Result<usize, String> {
        let Self { tensor, corner } = self;
        let (row_bytes, width) = (tensor.box_row_bytes(), tensor.swizzle_bytes as usize);

        // Every row is cut off at the same columns.
        let element_bytes = i64::from(tensor.element_bytes);
        let first_byte = corner[0] * element_bytes;
        let tensor_bytes = tensor.extents[0] as i64 * element_bytes;
        let start = first_byte.clamp(0, tensor_bytes);
        let length = ((first_byte + row_bytes as i64).clamp(0, tensor_bytes) - start) as usize;
        let leading_zeros = (-first_byte).max(0) as usize;

        let mut position = [0; 5];
        let box_bytes = tensor.box_bytes() as usize;
        for row in (destination..destination + box_bytes).step_by(row_bytes) {
            let source = match self.row_address(&position).filter(|_| length != 0) {
                Some(address) => global.bytes(address.wrapping_add(start as u64), length)?,
                None => &[],
            };
            for column in (0..row_bytes).step_by(CHUNK_BYTES) {
                let from = source.get(column.wrapping_sub(leading_zeros)..).unwrap_or_default();
                copy_and_pad(shared.tma_write(swizzle(row + column, width))?, from);
            }
            advance(&mut position, &tensor.box_extents);
        }
        Ok(box_bytes)
    }

    /// The start of the tensor's row at `position` in the box, unless that lies outside the tensor.
    fn row_address(&self, position: &[u32; 5]) -> Option<u64> {
        (1..5).try_fold(self.tensor.address, |address, axis| {
            let index = (self.corner[axis] + i64::from(position[axis])) as u64;
            let offset = index.wrapping_mul(self.tensor.strides[axis - 1]);
            (index < self.tensor.extents[axis]).then_some(address.wrapping_add(offset))
        })
    }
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
