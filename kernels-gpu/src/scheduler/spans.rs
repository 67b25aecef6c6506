//! Reads where a sequence's queries or keys are. Nothing that is read here is trusted: it is clamped.
//!
//! A CSR page table is read as packed keys are. Its pages stand in one line, as if they were those of one long
//! sequence, and each real one has a span of that line.

use core::array;

use fmha_abi::Lengths;

use crate::arch::global;
use crate::attention::pack_gqa::Span;

/// The lengths of a batch's queries, or of its keys.
#[derive(Clone, Copy)]
pub struct SpanReader {
    lengths: Lengths,
    batch: u32,
    has_counts: bool,
}

impl SpanReader {
    /// For queries, which have nothing but offsets. The compiler sees so.
    ///
    /// # Safety
    /// `lengths` is among the kernel's parameters, for `batch` sequences, and there is at least one.
    pub unsafe fn of_queries(lengths: &Lengths, batch: u32) -> Self {
        let lengths = Lengths {
            counts: 0,
            ends: lengths.offsets + 4,
            added: 0,
            unit: 1,
            room_mask: u32::MAX,
            count_mask: 0,
            spare: 0,
            ..*lengths
        };
        Self { lengths, batch, has_counts: false }
    }

    /// For keys.
    ///
    /// # Safety
    /// Likewise.
    pub unsafe fn of_keys(lengths: &Lengths, batch: u32) -> Self {
        Self { lengths: *lengths, batch, has_counts: true }
    }

    /// The spans of `N` sequences from `first` on, `step` apart; past the batch, that of its last. They are
    /// read through L1 if the previous kernel `has_ended`.
    pub fn load<const N: usize>(self, first: u32, step: u32, has_ended: bool) -> [Span; N] {
        self.read(first, step, has_ended).map(|(span, _)| span)
    }

    /// That of one sequence, and whether it is what the caller gave, with nothing clamped.
    pub fn load_checked(self, sequence: u32) -> (Span, bool) {
        self.read::<1>(sequence, 1, true)[0]
    }

    /// All loads are made before any is used.
    fn read<const N: usize>(self, first: u32, step: u32, has_ended: bool) -> [(Span, bool); N] {
        let Lengths { counts, offsets, ends, tokens, max, added, .. } = self.lengths;
        let entries = |table: u64| -> [u32; N] {
            array::from_fn(|index| {
                let sequence = (first + index as u32 * step).min(self.batch - 1);
                let load = if has_ended { global::load_u32_cached } else { global::load_u32 };
                // SAFETY: there is a count for each sequence, and an offset for each end.
                unsafe { load(table + u64::from(sequence) * 4) }
            })
        };
        if offsets == 0 {
            if counts == 0 {
                return [(Span { start: 0, count: tokens }, true); N];
            }
            let most = max - added;
            return entries(counts).map(|count| {
                (Span { start: 0, count: clamp(count, most) + added }, count <= most)
            });
        }
        let (starts, ends) = (entries(offsets), entries(ends));
        let counts = if self.has_counts { entries(counts) } else { [0; N] };
        array::from_fn(|index| self.between(starts[index], ends[index], counts[index]))
    }

    /// The span in the room from offset `start` to offset `end`. It has no branch, as the scheduler has no
    /// register or predicate to spare.
    fn between(self, start: u32, end: u32, count: u32) -> (Span, bool) {
        let Lengths { tokens, max, added, unit, room_mask, count_mask, spare, .. } = self.lengths;
        let (first, count) = (clamp(start, tokens), count & count_mask);
        let room = clamp(end, tokens).saturating_sub(first) * unit;
        let wanted = (room & room_mask).wrapping_add(count).wrapping_add(added);
        let span = Span { start: first * unit, count: wanted.min(room + spare).min(max) };

        // A last page has at least one key, and its count means nothing where there is no page.
        let is_of_last_page = room_mask & count_mask & 1;
        let has_its_count = (count as i32 >= is_of_last_page as i32) & (span.count == wanted);
        (span, (start <= end) & (end <= tokens) & (has_its_count | (room < is_of_last_page)))
    }
}

pub(super) fn clamp(entry: u32, limit: u32) -> u32 {
    ((entry as i32).max(0) as u32).min(limit)
}
