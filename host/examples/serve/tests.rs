use std::collections::HashSet;
use std::error::Error;

use fmha::{Device, EmulatorOptions};

use crate::config::Config;
use crate::scheduler::Scheduler;
use crate::server::Server;
use crate::workload::Request;

fn emulated_server() -> fmha::Result<Server> {
    Server::new(&Device::emulator(EmulatorOptions::default())?, Config::SMALL)
}

#[test]
fn every_step_agrees_with_the_reference() -> Result<(), Box<dyn Error>> {
    let mut server = emulated_server()?;
    for _ in 0..100 {
        let step = server.schedule();
        server.run(&step)?;
    }
    let (totals, config) = (&server.totals, Config::SMALL);
    assert!(totals.replays > 0 && totals.replays < totals.steps, "both kinds of step ran");
    assert!(totals.tokens > 2 * config.pages * config.page_size, "pages were reused");
    assert!(totals.checked_tokens > totals.steps, "requests ran together");
    Ok(())
}

#[test]
fn one_stale_key_in_a_reused_page_fails_the_check() -> Result<(), Box<dyn Error>> {
    let mut server = emulated_server()?;
    let mut written = HashSet::<i32>::new();
    for _ in 0..50 {
        let mut step = server.schedule();
        if step.is_decode() && written.contains(&step.slots[0]) {
            step.slots[0] = -1;
            let error = server.run(&step).expect_err("the key is another request's");
            assert!(error.to_string().contains("but the reference"), "{error}");
            return Ok(());
        }
        written.extend(&step.slots[..step.tokens()]);
        server.run(&step)?;
    }
    Err("no slot was reused".into())
}

#[test]
fn the_full_load_keeps_its_bounds_and_shares_no_page() {
    let config = Config::GPU;
    let mut scheduler = Scheduler::new(config);
    for index in 0..5_000 {
        if let Some(request) = Request::arriving_at(index, &config) {
            scheduler.submit(request);
        }
        let step = scheduler.next_step();
        assert!(step.tokens() <= config.step_tokens);
        assert!(step.chunks.iter().all(|chunk| chunk.positions.len() <= config.chunk_tokens));
        let mut is_taken = vec![false; config.pages];
        for &page in step.page_table.iter().filter(|&&page| page >= 0) {
            assert!(
                !std::mem::replace(&mut is_taken[page as usize], true),
                "page {page} is shared"
            );
        }
    }
    assert!(scheduler.finished > 10 * config.batch);
}
