//! A warp's registers, laid out so that one instruction is a loop over 32 adjacent values.

pub const LANES: usize = 32;

/// One bit for each lane of a warp.
pub type Mask = u32;
pub const ALL_LANES: Mask = !0;

pub fn lanes_of(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| first_lane(mask));
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// The lowest lane of a mask that is not empty.
pub fn first_lane(mask: Mask) -> usize {
    mask.trailing_zeros() as usize % LANES
}

/// Names a 32-bit word in every lane. Constants, special registers and predicates are rows too.
/// A 64-bit value has its high word in the next row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Row(pub u32);

impl Row {
    #[inline(always)]
    pub fn high(self) -> Self {
        Self(self.0.wrapping_add(1))
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What an instruction can take the bits of a register to be.
pub trait Value: Copy + Default + PartialEq + 'static {
    /// Whether it takes two rows.
    const WIDE: bool = size_of::<Self>() == 8;
    fn decode(bits: u64) -> Self;
    fn encode(self) -> u64;
}

macro_rules! values {
    ($($type:ty: |$bits:ident| $decode:expr, |$value:ident| $encode:expr;)*) => {$(
        impl Value for $type {
            #[inline(always)]
            fn decode($bits: u64) -> Self {
                $decode
            }
            #[inline(always)]
            fn encode(self) -> u64 {
                let $value = self;
                $encode
            }
        }
    )*};
}

values! {
    bool: |bits| bits != 0, |value| value.into();
    u16: |bits| bits as u16, |value| value.into();
    i16: |bits| bits as i16, |value| value as u64;
    u32: |bits| bits as u32, |value| value.into();
    i32: |bits| bits as i32, |value| value as u64;
    u64: |bits| bits, |value| value;
    i64: |bits| bits as i64, |value| value as u64;
    f32: |bits| f32::from_bits(bits as u32), |value| value.to_bits().into();
}

/// `std::array::from_fn` for a warp, but certain to be inlined into vectorised code.
#[inline(always)]
pub fn per_lane<T: Value>(mut value: impl FnMut(usize) -> T) -> [T; LANES] {
    let mut values = [T::default(); LANES];
    for (lane, slot) in values.iter_mut().enumerate() {
        *slot = value(lane);
    }
    values
}

#[inline(always)]
pub fn lanes_where(test: impl Fn(usize) -> bool) -> Mask {
    let mut mask = 0;
    for lane in 0..LANES {
        mask |= Mask::from(test(lane)) << lane;
    }
    mask
}

/// `==`, without the call to `memcmp`.
#[inline(always)]
pub fn same_words(one: &[u32; LANES], other: &[u32; LANES]) -> bool {
    let mut differences = 0;
    for lane in 0..LANES {
        differences |= one[lane] ^ other[lane];
    }
    differences == 0
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Words([u32; LANES]);

#[derive(Default)]
pub struct Registers(Vec<Words>);

impl Registers {
    /// Makes `rows` rows of NaN, in the memory that earlier launches have left.
    pub fn reset(&mut self, rows: usize) {
        self.0.clear();
        self.0.resize(rows, Words([!0; LANES]));
    }

    #[inline(always)]
    pub fn words(&self, row: Row) -> &[u32; LANES] {
        &self.0[row.index()].0
    }

    #[inline(always)]
    pub fn words_mut(&mut self, row: Row) -> &mut [u32; LANES] {
        &mut self.0[row.index()].0
    }

    #[inline(always)]
    pub fn read<T: Value>(&self, row: Row) -> [T; LANES] {
        let low = self.words(row);
        let high = if T::WIDE { self.words(row.high()) } else { &[0; LANES] };
        per_lane(|lane| T::decode(u64::from(low[lane]) | u64::from(high[lane]) << 32))
    }

    #[inline(always)]
    pub fn write<T: Value>(&mut self, row: Row, values: [T; LANES], mask: Mask) {
        self.blend(row, per_lane(|lane| values[lane].encode() as u32), mask);
        if T::WIDE {
            self.blend(row.high(), per_lane(|lane| (values[lane].encode() >> 32) as u32), mask);
        }
    }

    #[inline(always)]
    fn blend(&mut self, row: Row, new: [u32; LANES], mask: Mask) {
        let old = self.words_mut(row);
        if mask == ALL_LANES {
            *old = new;
        } else {
            *old = per_lane(|lane| if mask & (1 << lane) != 0 { new[lane] } else { old[lane] });
        }
    }

    /// The value of a row if all of `mask` agree on it.
    pub fn uniform<T: Value>(&self, row: Row, mask: Mask) -> Option<T> {
        let agreed = |row| {
            let words = self.words(row);
            let first = words[first_lane(mask)];
            let same = if mask == ALL_LANES {
                same_words(words, &[first; LANES])
            } else {
                lanes_of(mask).all(|lane| words[lane] == first)
            };
            same.then_some(u64::from(first))
        };
        let high = if T::WIDE { agreed(row.high())? } else { 0 };
        Some(T::decode(agreed(row)? | high << 32))
    }
}
