//! Top-k lists, and the compressed pool. [`mask`](crate::attention::mask) explains how they make columns of S.

use core::array;

use fmha_abi::List;

use super::paging::SequenceKeys;
use crate::arch::{global, warp};
use crate::attention::mask::{ColumnKeys, KeySet, NO_KEY, WORD_KEYS, complete_entries};
use crate::attention::pack_gqa::{Row, ThreadRows};
use crate::kernel::{Kernel, Params};

/// The cache or the compressed pool, as the source of some columns.
#[derive(Clone, Copy)]
pub struct Pool {
    /// Whether it is the compressed pool.
    pub is_compressed: bool,
    /// Its first column.
    pub origin: u32,
    is_listed: bool,
    list: List,
}

impl Pool {
    /// The one that has `column`.
    pub fn of<K: Kernel>(params: &Params, column: u32) -> Self {
        let is_compressed = K::CONFIG.sparse && column < params.compressed_columns;
        // To choose between the two flags, LLVM would put them in local memory.
        let is_listed = (is_compressed & (params.compressed.list.given != 0))
            | (K::CONFIG.sparse & !is_compressed & (params.list.given != 0));
        match K::CONFIG.sparse {
            true if is_compressed => {
                Self { is_compressed, is_listed, origin: 0, list: params.compressed.list }
            }
            true => Self {
                is_compressed,
                is_listed,
                origin: params.compressed_columns,
                list: params.list,
            },
            false => Self {
                is_compressed,
                is_listed,
                origin: 0,
                list: List { len: 0, slots: 0, ..params.list },
            },
        }
    }

    /// Whether it has a list.
    pub fn is_listed(self) -> bool {
        self.is_listed
    }

    /// Whether that names slots of the pool, and not positions in a sequence.
    pub fn names_slots(self) -> bool {
        self.list.slots != 0
    }

    /// Where a `key` of a sequence lies among the slots that its row of the page table names, or if there is no
    /// table in its page.
    pub fn place(self, keys: &SequenceKeys, key: u32) -> u32 {
        if self.is_compressed { key } else { keys.span().start + key }
    }

    /// What the list has for `N` times 32 columns from `first_column` on, a lane for each column. The list
    /// is not trusted.
    pub fn read_list<K: Kernel, const N: usize>(
        self,
        rows: ThreadRows<K>,
        first_column: u32,
    ) -> [u32; N] {
        let (params, keys) = (rows.params(), rows.keys());
        let row = rows.block().get(params, 0);
        let seen = match self.is_compressed {
            _ if self.names_slots() => KeySet::first(self.list.slots),
            true => KeySet::first(complete_entries(params, rows.position(row), keys)),
            false => KeySet::seen_from(&params.rules, rows.position(row), 0, keys),
        };
        let (list, first) =
            (row.address(&self.list.tensor), first_column - self.origin + warp::lane());
        let places: [u32; N] = array::from_fn(|word| first + word as u32 * WORD_KEYS);
        let entry = |nth: u32| list + u64::from(nth) * 4;
        // SAFETY: each query has a list of this length.
        let keys = unsafe {
            // A load warp would otherwise wait for DRAM once in every tile.
            let later = first + N as u32 * WORD_KEYS + (N as u32 - 1) * warp::lane();
            global::prefetch_to_l1_if(later < self.list.len, entry(later));
            places.map(|nth| global::load_if::<32>(nth < self.list.len, entry(nth)))
        };
        let len = own_len(&self.list, row).min(self.list.len);
        array::from_fn(|word| match keys[word] {
            key if (places[word] < len) & seen.contains(key) => key,
            _ => NO_KEY,
        })
    }
}

/// The length that is given for the list of a `row`, or else that of all lists. It is not trusted.
pub fn own_len(list: &List, row: Row) -> u32 {
    let is_given = list.lens.address != 0;
    // SAFETY: each query then has one.
    let len = unsafe { global::load_if::<32>(is_given, row.address(&list.lens)) };
    if is_given { len } else { list.len }
}

/// In a sparse kernel, the keys behind the columns from `first_column` on.
pub fn column_keys<K: Kernel>(rows: ThreadRows<K>, first_column: u32) -> Option<ColumnKeys> {
    if !K::CONFIG.sparse {
        return None;
    }
    let pool = Pool::of::<K>(rows.params(), first_column);
    if pool.is_listed() {
        // SAFETY: entries are checked against the mask rules, and a pool excludes a bias and a mask.
        return Some(unsafe { ColumnKeys::new(pool.read_list(rows, first_column), true) });
    }
    let columns = [0, WORD_KEYS].map(|first| first_column + first + warp::lane());
    let keys = columns.map(|column| if column < rows.keys() { column } else { NO_KEY });
    // SAFETY: just checked.
    Some(unsafe { ColumnKeys::new(keys, false) })
}
