//! The address spaces that a cluster sees. Every access is checked for bounds and alignment.

mod global;
mod mbarrier;
mod shared;
mod tensor;

pub use global::GlobalMemory;
pub use mbarrier::Mbarrier;
pub use shared::{CHUNK_BYTES, SHARED_START, SharedMemory, swizzle};
pub use tensor::{TENSOR_LANES, TensorMemory, TensorPlace};

use crate::program::Space;

/// The error says what is wrong with the access.
type Result<T> = std::result::Result<T, String>;

/// Where parameters and shared memory appear among generic addresses, below all allocations.
pub const PARAM_WINDOW: u64 = 1 << 32;
pub const SHARED_WINDOW: u64 = 2 << 32;

/// As on the hardware, the top byte of a shared address is its block's rank in the cluster.
const RANK_SHIFT: u32 = 24;
const OFFSET_MASK: u32 = (1 << RANK_SHIFT) - 1;

/// The same place as the shared `address`, in the block of another rank.
pub fn in_block(address: u32, rank: u32) -> u32 {
    address & OFFSET_MASK | rank << RANK_SHIFT
}

/// A place in the shared memory of a block that is in the cluster.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SharedPlace {
    pub block: usize,
    pub address: usize,
}

#[derive(Clone, Copy)]
pub enum Place {
    Global(u64),
    Param(usize),
    Shared(SharedPlace),
}

pub struct Memory<'a> {
    pub global: &'a mut GlobalMemory,
    pub params: &'a [u8],
    /// By rank.
    pub shared: &'a mut [SharedMemory],
}

impl Memory<'_> {
    /// What `address` means to a thread of `block`. The alignment is a power of two.
    #[inline(always)]
    pub fn locate(
        &self,
        block: usize,
        space: Space,
        address: u64,
        alignment: usize,
    ) -> Result<Place> {
        if address as usize & (alignment - 1) != 0 {
            return Err(format!(
                "misaligned access: {address:#x} is not a multiple of {alignment}"
            ));
        }
        let (space, address) = match (space, address & !u64::from(u32::MAX)) {
            (Space::Generic, PARAM_WINDOW) => (Space::Param, address - PARAM_WINDOW),
            (Space::Generic, SHARED_WINDOW) => (Space::Cluster, address - SHARED_WINDOW),
            _ => (space, address),
        };
        let owner = (address >> RANK_SHIFT) as usize;
        match space {
            Space::Generic | Space::Global => Ok(Place::Global(address)),
            Space::Param => Ok(Place::Param(address as usize)),
            _ if owner == block || space == Space::Cluster && owner < self.shared.len() => {
                let address = (address as u32 & OFFSET_MASK) as usize;
                Ok(Place::Shared(SharedPlace { block: owner, address }))
            }
            _ => Err(format!("out of bounds: shared address {address:#x} is in another block")),
        }
    }

    #[inline(always)]
    pub fn locate_shared(
        &self,
        block: usize,
        space: Space,
        address: u64,
        alignment: usize,
    ) -> Result<SharedPlace> {
        match self.locate(block, space, address, alignment)? {
            Place::Shared(place) => Ok(place),
            _ => Err(format!("{address:#x} is not in shared memory")),
        }
    }

    #[inline(always)]
    pub fn bytes(&self, place: Place, length: usize) -> Result<&[u8]> {
        match place {
            Place::Global(address) => self.global.bytes(address, length),
            Place::Shared(place) => self.shared[place.block].bytes(place.address, length),
            Place::Param(offset) => {
                let bytes = self.params.get(offset..).and_then(|rest| rest.get(..length));
                bytes.ok_or_else(|| format!("out of bounds: no parameter at offset {offset}"))
            }
        }
    }

    /// For an ordinary write, as opposed to one by TMA.
    #[inline(always)]
    pub fn bytes_mut(&mut self, place: Place, length: usize) -> Result<&mut [u8]> {
        match place {
            Place::Global(address) => self.global.bytes_mut(address, length),
            Place::Shared(place) => self.shared[place.block].generic_write(place.address, length),
            Place::Param(_) => Err("kernel parameters cannot be written".into()),
        }
    }
}
