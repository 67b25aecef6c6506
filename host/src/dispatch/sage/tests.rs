//! What the quantising kernels leave in the workspace, read as the int8 problem describes it.

use std::ops::Range;

use half::{bf16, f16};

use super::*;
use crate::reference::{Elements, is_visible};
use crate::{Align, Device, EmulatorOptions, Layout, Problem, Sage};

/// Bytes ahead of the quantised tensors, which must stay as they are.
const OFFSET: usize = 1000;
const UNWRITTEN: u8 = 0xff;
/// Stands in the page table where no visible key is, and for one page that is read as zeros.
const BAD_PAGE: i32 = -7;

fn target(device: &Device) -> Target<'_> {
    Target::new(device.driver().info(), fmha_abi::Chip::Sm90, true)
}

/// A problem, and the queries and keys that each sequence has.
struct Case {
    problem: Checked,
    lengths: Vec<[usize; 2]>,
}

/// One head of one sequence, as the kernels left it.
#[derive(Debug, PartialEq)]
struct Rows {
    /// Of the tokens that are wanted, the values before scaling, and the scale.
    rows: Vec<(Vec<f32>, f32)>,
    offsets: Vec<f32>,
}

impl Case {
    fn new(problem: Problem, blocks: [usize; 3], lengths: &[[usize; 2]]) -> Self {
        let sage = Sage::new().with_blocks(blocks[0], blocks[1], blocks[2]);
        let problem = Checked::new(&problem.with_batch(lengths.len()).with_sage(sage)).unwrap();
        Self { problem, lengths: lengths.to_vec() }
    }

    /// The tokens of Q, K or V (`tensor` 0, 1 or 2) that attention reads.
    fn wanted(&self, tensor: usize, sequence: usize) -> Vec<usize> {
        let [queries, keys] = self.lengths[sequence];
        let sees = |query, key| {
            is_visible(&self.problem, self.problem.rules.position(query, queries, keys), 0, key)
        };
        match tensor {
            0 => (0..queries).collect(),
            _ => (0..keys).filter(|&key| (0..queries).any(|query| sees(query, key))).collect(),
        }
    }

    /// Where each sequence's packed queries or keys start, and then where the last end.
    fn starts(&self, tensor: usize) -> Vec<i32> {
        let sum = |count| self.lengths[..count].iter().map(|it| it[tensor.min(1)] as i32).sum();
        (0..=self.lengths.len()).map(sum).collect()
    }

    /// Pages are handed out from the last, but for the second of the first sequence.
    fn page(&self, sequence: usize, token: usize) -> Option<usize> {
        let Cache::Paged { pages, page_size, table_width } = self.problem.cache else {
            return None;
        };
        Some(sequence * table_width + token / page_size)
            .filter(|&at| at != 1)
            .map(|at| pages - 1 - at)
    }

    /// Where a row starts, unless its page is bad.
    fn locate(&self, problem: &Checked, strides: Strides, at: [usize; 4]) -> Option<usize> {
        let [tensor, sequence, token, head] = at;
        let start = self.starts(tensor)[sequence] as usize;
        Some(match (tensor, problem.cache) {
            (0, _) if problem.shape.packed_queries.is_some() => {
                strides.offset(0, start + token, head)
            }
            (1.., Cache::Packed { .. }) => strides.offset(0, start + token, head),
            (1.., Cache::Paged { page_size, .. }) => {
                strides.offset(self.page(sequence, token)?, token % page_size, head)
            }
            _ => strides.offset(sequence, token, head),
        })
    }

    /// A row of input. Columns have means of their own, rows differ in size, and some are zeros. It
    /// depends on the sequence only by its lengths, so that one can move between batches.
    fn input(&self, at @ [tensor, sequence, token, head]: [usize; 4]) -> Vec<f32> {
        let is_missing = self.locate(&self.problem, self.problem.strides.k, at).is_none();
        let is_zero = is_missing || tensor != 1 && (128..256).contains(&token);
        let value = |column: usize| {
            let seed = [tensor, self.lengths[sequence][1], token, head, column]
                .into_iter()
                .fold(1u32, |seed, part| {
                    (seed ^ seed >> 15 ^ part as u32).wrapping_mul(0x9e37_79b9)
                });
            let noise = ((seed >> 24) as f32 - 128.0) / 64.0 * (1 + token * 7 % 23) as f32;
            // Exact in both 16-bit types.
            bf16::from_f32(noise + ((column + head) % 5) as f32 * 8.0).to_f32()
        };
        let dim = Shape::all(&self.problem)[tensor].dim;
        (0..dim).map(|column| if is_zero { 0.0 } else { value(column) }).collect()
    }

    /// Q, K or V, with NaN wherever attention does not read.
    fn tensor(&self, tensor: usize) -> Vec<u16> {
        let (problem, sizes) = (&self.problem, self.problem.sizes);
        let mut bits = vec![0xffff; [sizes.q, sizes.k, sizes.v][tensor].max(1)];
        for (sequence, head) in self.heads(tensor) {
            for token in self.wanted(tensor, sequence) {
                let at = [tensor, sequence, token, head];
                let Some(start) = self.locate(problem, strides(problem)[tensor], at) else {
                    continue;
                };
                for (bits, value) in bits[start..].iter_mut().zip(self.input(at)) {
                    *bits = match problem.dtype {
                        DType::F16 => f16::from_f32(value).to_bits(),
                        _ => bf16::from_f32(value).to_bits(),
                    };
                }
            }
        }
        bits
    }

    fn page_table(&self) -> Vec<i32> {
        let mut table = vec![BAD_PAGE; self.problem.sizes.page_table];
        let Cache::Paged { page_size, .. } = self.problem.cache else { return table };
        for sequence in 0..self.lengths.len() {
            for token in self.wanted(1, sequence) {
                table[sequence * self.problem.strides.page_table + token / page_size] =
                    self.page(sequence, token).map_or(BAD_PAGE, |page| page as i32);
            }
        }
        table
    }

    fn heads(&self, tensor: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
        let heads = Shape::all(&self.problem)[tensor].heads;
        (0..self.lengths.len() * heads).map(move |index| (index / heads, index % heads))
    }

    /// Runs the kernels on these lengths or offsets of queries and keys. Gives the workspace, and
    /// pointers with offsets into it.
    fn launch(&self, options: EmulatorOptions, tables: [Vec<i32>; 2]) -> (Vec<u8>, Pointers) {
        let (device, sizes) = (Device::emulator(options).unwrap(), self.problem.sizes);
        let driver = device.driver();
        let quantising = Quantising::new(target(&device), &self.problem, OFFSET).unwrap();
        let kernel = device.kernels().load(driver, quantising.kernel).unwrap();
        let workspace = device.upload(&vec![UNWRITTEN; quantising.workspace_end()]).unwrap();
        let [q, k, v] = [0, 1, 2].map(|tensor| device.upload(&self.tensor(tensor)).unwrap());
        let [queries, keys, pages] =
            [&tables[0], &tables[1], &self.page_table()].map(|table| device.upload(table).unwrap());
        let given = |size, address| if size == 0 { 0 } else { address };
        let pointers = Pointers {
            cu_seqlens_q: given(sizes.cu_seqlens_q, queries.address()),
            cu_seqlens_k: given(sizes.cu_seqlens_k, keys.address()),
            kv_lens: if sizes.cu_seqlens_k == 0 { keys.address() } else { 0 },
            page_table: given(sizes.page_table, pages.address()),
            workspace: workspace.address(),
            ..Pointers::new(q.address(), k.address(), v.address(), 0)
        };
        // SAFETY: the emulator checks every access.
        let pointers = unsafe { quantising.launch(driver, kernel, Stream::default(), &pointers) };
        let bytes = workspace.to_vec().unwrap();
        assert_eq!(bytes[..OFFSET], [UNWRITTEN; OFFSET]);
        (bytes, pointers.unwrap())
    }

    /// Every head of Q, K and V.
    fn run(&self, options: EmulatorOptions) -> [Vec<Rows>; 3] {
        let keys = match self.problem.cache {
            Cache::Packed { .. } => self.starts(1),
            _ => self.lengths.iter().map(|&[_, keys]| keys as i32).collect(),
        };
        let (workspace, pointers) = self.launch(options, [self.starts(0), keys]);
        let int8 = int8_problem(&self.problem).unwrap();
        let bytes = |address: u64| &workspace[(address - pointers.workspace) as usize..];
        let float = |address, index: usize| f32::from_le_bytes(bytes(address).as_chunks().0[index]);
        [0, 1, 2].map(|tensor| {
            let dtype = [int8.dtype, int8.format.k_dtype(), int8.format.v_dtype()][tensor];
            let values = Elements::new(dtype, bytes([pointers.q, pointers.k, pointers.v][tensor]));
            let scales = [pointers.q_scale, pointers.k_scale, pointers.v_scale][tensor];
            let Shape { heads, dim, block, .. } = Shape::all(&self.problem)[tensor];
            let ScaleLayout::PerBlock(blocks) = int8.scales()[tensor] else { panic!("no blocks") };
            let head = |(sequence, head)| {
                let start = |strides, token| {
                    self.locate(&int8, strides, [tensor, sequence, token, head]).unwrap()
                };
                let first_scale = (sequence * heads + head) * blocks.count;
                let row = |&token: &usize| {
                    let start = start(strides(&int8)[tensor], token);
                    let row = (start..start + dim).map(|index| values.get(index)).collect();
                    (row, float(scales, first_scale + token / block))
                };
                let offset =
                    |&token: &usize| float(pointers.score_offsets, start(int8.strides.lse, token));
                let tokens = self.wanted(tensor, sequence);
                let offsets = tokens.iter().filter(|_| tensor == 0).map(offset).collect();
                Rows { rows: tokens.iter().map(row).collect(), offsets }
            };
            self.heads(tensor).map(head).collect()
        })
    }

    fn mean(&self, sequence: usize, kv_head: usize) -> Vec<f64> {
        let (keys, mut mean) = (self.wanted(1, sequence), vec![0.0; self.problem.shape.head_dim]);
        for &key in &keys {
            for (mean, value) in mean.iter_mut().zip(self.input([1, sequence, key, kv_head])) {
                *mean += f64::from(value) / keys.len() as f64;
            }
        }
        mean
    }

    #[track_caller]
    fn check(&self, seeds: Range<u64>) {
        let options = |seed| EmulatorOptions::default().with_seed(seed);
        let found = self.run(options(seeds.start));
        for (tensor, found) in found.iter().enumerate() {
            for ((sequence, head), found) in self.heads(tensor).zip(found) {
                self.check_head(tensor, sequence, head, found);
            }
        }
        assert!(seeds.skip(1).all(|seed| self.run(options(seed)) == found));
    }

    fn check_head(&self, tensor: usize, sequence: usize, head: usize, found: &Rows) {
        /// What f32 may lose of a mean of these inputs.
        const SLACK: f64 = 1e-4;
        let group = if tensor == 0 { self.problem.shape.group_size() } else { 1 };
        let (mean, tokens) = (self.mean(sequence, head / group), self.wanted(tensor, sequence));
        let Shape { block, length, .. } = Shape::all(&self.problem)[tensor];
        let mut largest = vec![0f64; length];
        let mut exact = Vec::new();
        for &token in &tokens {
            let input = self.input([tensor, sequence, token, head]).into_iter().enumerate();
            let centred = |(at, x)| f64::from(x) - if tensor == 1 { mean[at] } else { 0.0 };
            let row: Vec<f64> = input.map(centred).collect();
            largest[token / block] = row.iter().fold(largest[token / block], |a, b| a.max(b.abs()));
            exact.push(row);
        }
        for (index, &token) in tokens.iter().enumerate() {
            let (at, (row, scale)) = ([tensor, sequence, token, head], &found.rows[index]);
            let (scale, limit) = (f64::from(*scale), if tensor == 2 { 448.0 } else { 127.0 });
            assert!(
                scale > 0.0 && (scale * limit - largest[token / block]).abs() < SLACK,
                "{at:?}"
            );
            for (&value, exact) in row.iter().zip(&exact[index]) {
                let step = match tensor {
                    2 => (exact.abs() / scale).max(1.0 / 64.0).log2().floor().exp2() / 8.0,
                    _ => 1.0,
                };
                let error = (f64::from(value) * scale - exact).abs();
                assert!(error <= step * scale / 2.0 + SLACK, "{at:?}: {value} for {exact}");
            }
            if let Some(&offset) = found.offsets.get(index) {
                let terms = exact[index].iter().zip(&mean).map(|(q, mean)| q * mean);
                let (sum, size) = terms.fold((0.0, 0.0), |(a, b), term| (a + term, b + term.abs()));
                assert!((f64::from(offset) - sum).abs() <= 1e-6 * size, "{at:?}");
            }
        }
    }
}

fn strides(problem: &Checked) -> [Strides; 3] {
    [problem.strides.q, problem.strides.k, problem.strides.v_rows().unwrap()]
}

#[test]
fn every_kernel_quantises_a_dense_batch() {
    let dims = [(16, 64), (128, 80), (144, 256)];
    for dtype in [DType::Bf16, DType::F16] {
        for ((dim, value_dim), layout) in
            dims.into_iter().zip([Layout::Bshd, Layout::Bhsd, Layout::Bshd])
        {
            let problem = Problem::new(dtype, 4, dim, Cache::dense(270))
                .with_kv_heads(2)
                .with_value_dim(value_dim)
                .with_layout(layout)
                .with_q_len(21);
            Case::new(problem, [1, 16, 128], &[[21, 270], [21, 0], [21, 1]]).check(0..2);
        }
    }
}

#[test]
fn a_scale_covers_a_block_of_any_size() {
    for q in (0..10).chain([16]).map(|power| 1 << power) {
        let problem = Problem::new(DType::Bf16, 1, 32, Cache::dense(700)).with_q_len(601);
        Case::new(problem, [q, q.max(16), q.max(128)], &[[601, 650]]).check(0..2);
    }
}

#[test]
fn keys_that_no_query_sees_are_not_read() {
    let rules: [fn(Problem) -> Problem; 4] = [
        |problem| problem.with_causal(true).with_align(Align::TopLeft),
        |problem| problem.with_causal(true).with_window(Some(50), None).with_prefix(5),
        |problem| problem.with_window(Some(3), Some(9)).with_align(Align::TopLeft).with_prefix(140),
        |problem| problem.with_chunk(100),
    ];
    for (rule, blocks) in rules.into_iter().zip([[1, 16, 128], [4, 256, 512]].into_iter().cycle()) {
        for cache in [Cache::dense(630), Cache::paged(400, 7, 90), Cache::packed(760)] {
            let problem = Problem::new(DType::Bf16, 2, 48, cache)
                .with_packed_queries(200)
                .with_q_len(150)
                .with_k_strides(Strides::new(630 * 112, 112, 56));
            Case::new(rule(problem), blocks, &[[30, 620], [0, 40], [150, 97]]).check(0..2);
        }
    }
}

/// The long sequence has more tiles than shares, and on one SM a block takes several.
#[test]
fn a_sequence_has_the_same_bits_in_any_batch_on_any_gpu() {
    let problem = |keys| Problem::new(DType::F16, 1, 16, Cache::dense(keys)).with_q_len(3);
    for keys in [300, 2500] {
        let alone = Case::new(problem(keys), [1, 16, 128], &[[3, keys]]);
        alone.check(0..1);
        let alone = alone.run(EmulatorOptions::default());
        let batch = Case::new(problem(9000), [1, 16, 128], &[[3, 77], [3, keys]]);
        let batch = batch.run(EmulatorOptions::default().with_sm_count(1));
        assert!(alone.iter().zip(&batch).all(|(alone, batch)| alone[0] == batch[1]));
    }
}

#[test]
fn bad_lengths_and_offsets_stay_in_bounds() {
    for cache in [Cache::dense(140), Cache::paged(30, 16, 9), Cache::packed(150)] {
        let problem =
            Problem::new(DType::Bf16, 1, 16, cache).with_packed_queries(150).with_q_len(130);
        let case = Case::new(problem, [1, 16, 128], &[[1, 1]; 3]);
        for table in [[i32::MIN, i32::MAX, -1, 149], [140, i32::MAX, 3, 9000]] {
            let (workspace, pointers) =
                case.launch(EmulatorOptions::default(), [table.to_vec(), table.to_vec()]);
            let first_scale = &workspace[(pointers.q_scale - pointers.workspace) as usize..][..4];
            assert_ne!(first_scale, [UNWRITTEN; 4]);
        }
    }
}

#[test]
fn an_empty_problem_needs_no_room_and_a_vast_one_is_refused() {
    let device = Device::emulator(EmulatorOptions::default()).unwrap();
    let end = |q_len| {
        let problem = Problem::new(DType::Bf16, 64, 256, Cache::paged(1, 1 << 20, 1000));
        let case = Case::new(problem.with_q_len(q_len), [1, 16, 128], &[[0; 2]; 100]);
        Quantising::new(target(&device), &case.problem, 0).map(|it| it.workspace_end())
    };
    assert_eq!(end(0), Ok(0));
    assert!(end(1).unwrap_err().to_string().starts_with("workspace is"));
}
