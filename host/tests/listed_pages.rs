//! Which page ids the synchronous check reads: under a window, with lists and with a compressed pool.

use fmha::reference::Inputs;
use fmha::{Cache, Compressed, DType, Problem};

fn over(cache: Cache) -> Problem {
    Problem::new(DType::F16, 1, 8, cache).with_values_in_keys()
}

fn complaint(problem: &Problem, given: Inputs<'_>) -> Option<String> {
    given.check_indices(problem).err().map(|error| error.to_string())
}

#[test]
fn names_the_bad_entry() {
    let problem = over(Cache::paged(5, 4, 3)).with_batch(2).with_page_table_stride(4);
    let table = Inputs::default().page_table(&[0, 1, -1, -1, 2, 5, 3]);
    for (kv_lens, expected) in [
        ([8, 4], None),
        ([8, 5], Some("page_table[1][1] is 5, but the pool has 5 pages")),
        ([9, 4], Some("page_table[0][2] is -1, but the pool has 5 pages")),
        ([8, 13], Some("kv_lens[1] is 13, but must be from 0 to 12")),
        ([-1, 4], Some("kv_lens[0] is -1, but must be from 0 to 12")),
    ] {
        assert_eq!(complaint(&problem, table.kv_lens(&kv_lens)).as_deref(), expected);
    }
}

#[test]
fn a_page_behind_the_window_may_have_any_id() {
    let windowed = |left| over(Cache::paged(5, 4, 3)).with_window(Some(left), None);
    let given = Inputs::default().kv_lens(&[12]).page_table(&[-7, 0, 1]);
    assert_eq!(complaint(&windowed(7), given), None);
    assert!(complaint(&windowed(8), given).is_some());
}

#[test]
fn only_the_pages_of_keys_that_a_query_lists_and_sees_are_read() {
    // The queries stand at 7 and 8.
    let problem = over(Cache::paged(2, 4, 4)).with_q_len(2).with_causal(true).with_indices(2);
    let with_lists = |indices| {
        let (kv_lens, page_table) = (&[9], &[-1, 1, 2, 3]);
        complaint(
            &problem,
            Inputs::default().kv_lens(kv_lens).page_table(page_table).indices(indices),
        )
    };
    assert_eq!(with_lists(&[4, 8, 7, 12]), None);
    assert_eq!(with_lists(&[-1, i32::MIN, i32::MAX, 9]), None);
    assert_eq!(
        with_lists(&[4, 4, 4, 8]).unwrap(),
        "page_table[0][2] is 2, but the pool has 2 pages"
    );
    assert_eq!(
        with_lists(&[4, 3, 4, 4]).unwrap(),
        "page_table[0][0] is -1, but the pool has 2 pages"
    );
    assert_eq!(with_lists(&[4; 3]).unwrap(), "indices holds 12 bytes, but must hold at least 16");
}

#[test]
fn the_pages_of_complete_entries_are_read_whatever_the_main_cache() {
    let pool = Compressed::new(Cache::paged(3, 2, 2), 4);
    let given = Inputs::default().compressed_page_table(&[0, 1, 2, 3]);
    let bad = Some("compressed_page_table[1][1] is 3, but the pool has 3 pages");
    for (cache, given, expected) in [
        (Cache::dense(11), given, None),
        (Cache::dense(12), given, bad),
        (Cache::dense(99), given.kv_lens(&[99, 11]), None),
        (Cache::dense(99), given.kv_lens(&[0, 12]), bad),
        (Cache::packed(30), given.cu_seqlens_k(&[0, 19, 30]), None),
        (Cache::packed(30), given.cu_seqlens_k(&[0, 18, 30]), bad),
    ] {
        let problem = over(cache).with_batch(2).with_compressed(pool);
        assert_eq!(complaint(&problem, given).as_deref(), expected, "{cache:?}, {given:?}");
        assert_eq!(complaint(&problem.with_q_len(0), given), None);
    }
}

#[test]
fn with_a_list_only_the_pages_of_its_complete_entries_are_read() {
    let pool = Compressed::new(Cache::paged(1, 1, 3), 4).with_indices(1);
    let problem = over(Cache::dense(12)).with_packed_queries(3).with_compressed(pool);
    // Token 0 is in no sequence. The others stand at 10 and 11, where entry 2 becomes complete.
    let with_lists = |compressed_indices| {
        let given = Inputs::default().cu_seqlens_q(&[1, 3]).compressed_indices(compressed_indices);
        complaint(&problem, given.compressed_page_table(&[-1, 0, 5]))
    };
    assert_eq!(with_lists(&[0, 2, 1]), None);
    assert_eq!(
        with_lists(&[1, 1, 2]).unwrap(),
        "compressed_page_table[0][2] is 5, but the pool has 1 pages"
    );
}

#[test]
fn tables_with_no_entries_are_not_read() {
    let empty = Cache::paged(0, 4, 0);
    let problem = over(empty).with_batch(2).with_page_table_stride(8);
    let problem = problem.with_compressed(Compressed::new(empty, 1));
    assert_eq!(complaint(&problem, Inputs::default().kv_lens(&[0, 0])), None);
}
