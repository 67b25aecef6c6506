//! Wraps a snippet in a kernel and runs it.

use bytemuck::{Zeroable, bytes_of, cast_slice, cast_slice_mut};
use fmha_driver::{Driver, DriverError, Launch, Result, Stream, TensorMap, TensorMapSpec};
use fmha_emulator::{Chip, Config, Emulator};

/// Enough to meet every combination of timings.
pub const SEEDS: std::ops::Range<u64> = 0..48;

pub const ONE_WARP: Launch =
    Launch { blocks: 1, cluster: 1, threads: 32, shared_bytes: 32768, pdl: fmha_driver::Pdl::Off };

/// A snippet starts on line 2 with `%thread`, `%block`, and the addresses `%shared`, `%input` and
/// `%map`. What it leaves in `%result` is the thread's result.
pub fn module(chip: Chip, body: &str) -> String {
    let target = match chip {
        Chip::Sm80 | Chip::Sm86 => "8.1 .target sm_80",
        Chip::Sm90 => "8.0 .target sm_90a",
        Chip::Sm100 => "8.8 .target sm_100f",
        _ => "8.1 .target sm_89",
    };
    format!(
        ".version {target} .address_size 64 .extern .shared .align 1024 .b8 smem[]; \
         .visible .entry snippet(.param .align 64 .b8 map[128], .param .b64 input, .param .b64 output) \
         .maxntid 512, 1, 1 {{ \
         .reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<32>, %thread, %block, %shared, %result; \
         .reg .b64 %d<4>, %input, %map; \
         mov.u32 %thread, %tid.x; mov.u32 %block, %ctaid.x; mov.u32 %shared, smem; \
         ld.param.b64 %input, [input]; cvta.param.u64 %map, map; mov.b32 %result, 0;
         {body}
         mad.lo.u32 %thread, %block, %ntid.x, %thread; ld.param.b64 %input, [output]; \
         mad.wide.u32 %input, %thread, 4, %input; st.global.b32 [%input], %result; ret; }}"
    )
}

pub struct Snippet {
    pub chip: Chip,
    pub body: String,
    pub launch: Launch,
    pub input: Vec<u32>,
    /// Over the input, whatever its address says.
    pub map: Option<TensorMapSpec>,
}

impl Snippet {
    pub fn new(body: impl Into<String>) -> Self {
        Self {
            chip: Chip::Sm90,
            body: body.into(),
            launch: ONE_WARP,
            input: (0..64).collect(),
            map: None,
        }
    }

    pub fn on(chip: Chip, body: impl Into<String>) -> Self {
        Self { chip, ..Self::new(body) }
    }

    pub fn on_blackwell(body: impl Into<String>) -> Self {
        Self::on(Chip::Sm100, body)
    }

    pub fn threads(self, threads: u32) -> Self {
        Self { launch: Launch { threads, ..self.launch }, ..self }
    }

    pub fn cluster(self, blocks: u32) -> Self {
        Self { launch: Launch { blocks, cluster: blocks, ..self.launch }, ..self }
    }

    pub fn run(&self, seed: u64) -> Result<Vec<u32>> {
        let device = Emulator::new(Config { chip: self.chip, seed, ..Config::default() });
        let kernel = device.load(&module(self.chip, &self.body), "snippet")?;
        let mut results = vec![0; (self.launch.blocks * self.launch.threads) as usize];
        let (input, output) =
            (device.alloc(4 * self.input.len())?, device.alloc(4 * results.len())?);
        let map = match self.map {
            Some(spec) => device.encode_tensor_map(&TensorMapSpec { address: input, ..spec })?,
            None => TensorMap::zeroed(),
        };
        let params = [bytes_of(&map), bytes_of(&input), bytes_of(&output)];
        // SAFETY: the emulator checks every access.
        unsafe {
            device.write(input, cast_slice(&self.input))?;
            device.launch(kernel, &self.launch, Stream::default(), &params)?;
            device.read(output, cast_slice_mut(&mut results))?;
        }
        Ok(results)
    }

    /// Each thread has this result, by its index in the grid, under every seed.
    #[track_caller]
    pub fn assert_gives(&self, expected: impl Fn(u32) -> u32) {
        let expected: Vec<_> =
            (0..self.launch.blocks * self.launch.threads).map(expected).collect();
        for seed in SEEDS {
            assert_eq!(self.run(seed).as_ref(), Ok(&expected), "seed {seed}: {}", self.body);
        }
    }

    /// The first thread has each of these results under some seed.
    #[track_caller]
    pub fn assert_races(&self, outcomes: [u32; 2]) {
        let seen: Vec<_> = SEEDS.filter_map(|seed| Some(self.run(seed).ok()?[0])).collect();
        assert!(outcomes.iter().all(|outcome| seen.contains(outcome)), "{seen:x?}");
    }

    /// Every seed gives a fault whose report has these words.
    #[track_caller]
    pub fn assert_always_faults(&self, words: &str) {
        for seed in SEEDS {
            match self.run(seed) {
                Err(DriverError::Fault(report)) => assert!(report.contains(words), "{report}"),
                other => panic!("expected a fault with `{words}`, found {other:?}"),
            }
        }
    }

    /// Some seed gives a fault whose report has these words.
    #[track_caller]
    pub fn assert_faults(&self, words: &str) {
        match SEEDS.into_iter().find_map(|seed| self.run(seed).err()) {
            Some(DriverError::Fault(report)) => assert!(report.contains(words), "{report}"),
            other => panic!("expected a fault with `{words}`, found {other:?}"),
        }
    }
}
