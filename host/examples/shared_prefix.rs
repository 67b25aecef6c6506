//! A decode step in which the whole batch shares a prefix, such as a system prompt, and reads it once.
//!
//! All the batch's queries attend to the prefix as if they were one sequence, each attends to its own
//! suffix, and a merge combines the two. The same call serves keys that are sharded across GPUs: each
//! attends to its shard, and one gathers their outputs and LSEs and merges them.
//!
//! It runs on the emulator when there is no supported GPU.
//!
//! ```sh
//! cargo run --release -p fmha --features emulator --example shared_prefix
//! ```

use std::error::Error;

use fmha::reference::{self, Inputs};
use fmha::{Cache, DType, Device, EmulatorOptions, HeadValues, Problem, Tensors, bf16};

const BATCH: usize = 4;
const HEADS: usize = 8;
const KV_HEADS: usize = 2;
const DIM: usize = 128;
/// Elements of K, or of V, for one token.
const TOKEN: usize = KV_HEADS * DIM;

const PREFIX_LEN: usize = 200;
const MAX_SUFFIX_LEN: usize = 32;
const SUFFIX_LENS: [i32; BATCH] = [32, 1, 17, 9];
const SINKS: [f32; HEADS] = [8.0, 7.0, 6.0, 5.0, 4.0, 3.0, 2.0, 1.0];

fn main() -> Result<(), Box<dyn Error>> {
    let device = match Device::cuda(0) {
        Ok(gpu) if gpu.info().supported => gpu,
        _ => Device::emulator(EmulatorOptions::default())?,
    };
    println!("running on {}", device.info().name);

    // `[1, BATCH, heads, dim]` and `[BATCH, 1, heads, dim]` are the same memory, so both plans read
    // one Q and write their rows in one order. Only one has the sinks, or they would count twice.
    let over_prefix = device.plan(&over(PREFIX_LEN).with_q_len(BATCH))?;
    let over_suffixes =
        device.plan(&over(MAX_SUFFIX_LEN).with_batch(BATCH).with_sinks(HeadValues::PerHead))?;
    let merger = device.merger(DType::Bf16, DIM)?;
    let mut workspace =
        device.workspace(over_prefix.workspace_bytes().max(over_suffixes.workspace_bytes()))?;
    let stream = device.stream()?;

    let rows = BATCH * HEADS;
    let host_q = wave(rows * DIM, 0.7);
    let prefix = [0.71, 2.9].map(|frequency| wave(PREFIX_LEN * TOKEN, frequency));
    let suffixes = [0.69, 1.7].map(|frequency| wave(BATCH * MAX_SUFFIX_LEN * TOKEN, frequency));
    let q = device.upload(&host_q)?;
    let (prefix_k, prefix_v) = (device.upload(&prefix[0])?, device.upload(&prefix[1])?);
    let (suffix_k, suffix_v) = (device.upload(&suffixes[0])?, device.upload(&suffixes[1])?);
    let (suffix_lens, sinks) = (device.upload(&SUFFIX_LENS)?, device.upload(&SINKS)?);
    let (new_out, new_lse) = (|| device.zeros::<bf16>(rows * DIM), || device.zeros::<f32>(rows));
    let (mut prefix_out, mut prefix_lse) = (new_out()?, new_lse()?);
    let (mut suffix_out, mut suffix_lse) = (new_out()?, new_lse()?);
    let mut out = new_out()?;

    let tensors = Tensors::new(&q, &prefix_k, &prefix_v, &mut prefix_out).lse(&mut prefix_lse);
    over_prefix.run(&stream, tensors, &mut workspace)?;
    let tensors = Tensors::new(&q, &suffix_k, &suffix_v, &mut suffix_out).lse(&mut suffix_lse);
    over_suffixes.run(&stream, tensors.kv_lens(&suffix_lens).sinks(&sinks), &mut workspace)?;
    let parts = [(prefix_out.view(), prefix_lse.view()), (suffix_out.view(), suffix_lse.view())];
    merger.run(&stream, rows, &parts, &mut out, None)?;
    stream.synchronize()?;

    let exact = without_sharing(&host_q, &prefix, &suffixes)?;
    let errors = out.to_vec()?.into_iter().zip(exact).map(|(a, b)| (a.to_f64() - b).abs());
    let error = errors.max_by(f64::total_cmp).unwrap_or(0.0);
    println!("{BATCH} sequences after a prefix of {PREFIX_LEN}: largest error {error:.1e}");
    assert!(error < 5e-3, "the output differs from the reference");
    Ok(())
}

fn over(max_len: usize) -> Problem {
    Problem::new(DType::Bf16, HEADS, DIM, Cache::dense(max_len)).with_kv_heads(KV_HEADS)
}

/// The reference's output when every sequence has its own copy of the prefix's K and V.
fn without_sharing(
    q: &[bf16],
    prefix: &[Vec<bf16>; 2],
    suffixes: &[Vec<bf16>; 2],
) -> fmha::Result<Vec<f64>> {
    let [k, v] = [0, 1].map(|tensor| -> Vec<bf16> {
        let suffixes = suffixes[tensor].chunks(MAX_SUFFIX_LEN * TOKEN);
        suffixes.flat_map(|suffix| [&prefix[tensor], suffix].concat()).collect()
    });
    let kv_lens = SUFFIX_LENS.map(|len| PREFIX_LEN as i32 + len);
    let problem =
        over(PREFIX_LEN + MAX_SUFFIX_LEN).with_batch(BATCH).with_sinks(HeadValues::PerHead);
    Ok(reference::attention(&problem, &Inputs::new(q, &k, &v).kv_lens(&kv_lens).sinks(&SINKS))?.out)
}

/// Stands in for a model's activations.
fn wave(len: usize, frequency: f32) -> Vec<bf16> {
    (0..len).map(|index| bf16::from_f32((index as f32 * frequency).sin())).collect()
}

#[test]
fn agrees_with_the_reference() -> Result<(), Box<dyn Error>> {
    main()
}
