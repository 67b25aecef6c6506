//! What `Plan::check` says of the offsets, lengths and scale in device memory.

use fmha::{Cache, DType, Device, EmulatorOptions, Problem, Tensors, f16};

/// What a test puts on the device. An empty tensor is not given.
#[derive(Clone, Copy, Default)]
struct Given<'a> {
    cu_seqlens_q: &'a [i32],
    cu_seqlens_k: &'a [i32],
    kv_lens: &'a [i32],
    page_table: &'a [i32],
    scale: &'a [f32],
}

fn over(cache: Cache) -> Problem {
    Problem::new(DType::F16, 1, 8, cache).with_batch(2)
}

fn complaint(problem: &Problem, given: Given<'_>) -> Option<String> {
    let device = Device::emulator(EmulatorOptions::default()).unwrap();
    let [input, mut out] = [(); 2].map(|()| device.zeros::<f16>(1024).unwrap());
    let [cu_seqlens_q, cu_seqlens_k, kv_lens, page_table] =
        [given.cu_seqlens_q, given.cu_seqlens_k, given.kv_lens, given.page_table]
            .map(|values| device.upload(values).unwrap());
    let scale = device.upload(given.scale).unwrap();

    let mut tensors = Tensors::new(&input, &input, &input, &mut out);
    if !cu_seqlens_q.is_empty() {
        tensors = tensors.cu_seqlens_q(&cu_seqlens_q);
    }
    if !cu_seqlens_k.is_empty() {
        tensors = tensors.cu_seqlens_k(&cu_seqlens_k);
    }
    if !kv_lens.is_empty() {
        tensors = tensors.kv_lens(&kv_lens);
    }
    if !page_table.is_empty() {
        tensors = tensors.page_table(&page_table);
    }
    if !scale.is_empty() {
        tensors = tensors.scale(&scale);
    }
    device.plan(problem).unwrap().check(&tensors).err().map(|error| error.to_string())
}

#[test]
fn offsets_may_leave_tokens_out_and_sequences_empty() {
    let problem = over(Cache::packed(12)).with_packed_queries(10).with_q_len(4);
    for offsets in [&[0, 4, 8][..], &[3, 3, 5], &[10, 10, 10], &[0, 1, 2, -99]] {
        let given = Given { cu_seqlens_q: offsets, cu_seqlens_k: offsets, ..Given::default() };
        assert_eq!(complaint(&problem, given), None);
    }
}

#[test]
fn a_bad_query_offset_is_named() {
    let problem = over(Cache::dense(4)).with_packed_queries(10).with_q_len(4);
    for (offsets, expected) in [
        (&[-1, 2, 4][..], "[0] is -1, but must be from 0 to 10, the number of packed tokens"),
        (&[5, 8, 11], "[2] is 11, but must be from 0 to 10, the number of packed tokens"),
        (&[0, 3, 2], "[2] is 2, but must be at least 3, the entry before it"),
        (&[1, 6, 7], "[1] is 6, but must be at most 5, since q_len is 4"),
        (&[], " is absent, but must be given for packed queries"),
    ] {
        let found = complaint(&problem, Given { cu_seqlens_q: offsets, ..Given::default() });
        assert_eq!(found, Some(format!("cu_seqlens_q{expected}")));
    }
}

#[test]
fn fewer_offsets_make_a_smaller_step_unless_the_lengths_say_otherwise() {
    let problem = over(Cache::dense(4)).with_packed_queries(10).with_q_len(4);
    let short = Given { cu_seqlens_q: &[0, 1], ..Given::default() };
    assert_eq!(complaint(&problem, short), None);
    assert_eq!(
        complaint(&problem, Given { kv_lens: &[4, 4], ..short }).unwrap(),
        "cu_seqlens_q holds 8 bytes, but must hold at least 12"
    );
}

#[test]
fn key_counts_keep_to_the_bound() {
    let packed = Given { cu_seqlens_k: &[0, 5, 11], ..Given::default() };
    assert_eq!(
        complaint(&over(Cache::packed(12)).with_max_kv_len(5), packed).unwrap(),
        "cu_seqlens_k[2] is 11, but must be at most 10, since max_kv_len is 5"
    );
    let dense = Given { kv_lens: &[5, 6], ..Given::default() };
    assert_eq!(
        complaint(&over(Cache::dense(12)).with_max_kv_len(5), dense).unwrap(),
        "kv_lens[1] is 6, but must be from 0 to 5"
    );
}

#[test]
fn the_pages_read_follow_from_each_sequences_own_queries() {
    let problem = over(Cache::paged(2, 4, 2)).with_packed_queries(9).with_window(Some(0), None);
    let with_queries = |cu_seqlens_q| {
        let (kv_lens, page_table) = (&[8, 8], &[-1, 0, -1, -1]);
        complaint(&problem, Given { cu_seqlens_q, kv_lens, page_table, ..Given::default() })
    };
    assert_eq!(with_queries(&[0, 4, 4]), None);
    assert_eq!(
        with_queries(&[0, 5, 5]).unwrap(),
        "page_table[0][0] is -1, but the pool has 2 pages"
    );
    assert_eq!(
        with_queries(&[0, 4, 5]).unwrap(),
        "page_table[1][1] is -1, but the pool has 2 pages"
    );
}

#[test]
fn a_scale_on_the_device_is_finite() {
    let problem = over(Cache::dense(4)).with_device_scale();
    let with_scale = |scale| complaint(&problem, Given { scale: &[scale], ..Given::default() });
    assert_eq!(with_scale(-3.0), None);
    assert_eq!(with_scale(f32::NAN).unwrap(), "scale is NaN, but must be finite");
}
