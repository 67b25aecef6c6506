use std::error::Error;

use fmha::{Device, EmulatorOptions, Step};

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
    (0..60).try_for_each(|_| server.step())?;
    let (totals, limits) = (&server.totals, Config::SMALL.limits);
    assert!(totals.copies > 0, "accepted drafts were moved");
    assert!(totals.tokens > 2 * limits.pages * limits.page_size, "pages were reused");
    assert!(totals.checked_tokens > totals.steps, "requests ran together");
    Ok(())
}

#[test]
fn a_rejected_draft_left_in_the_cache_fails_the_check() -> Result<(), Box<dyn Error>> {
    let mut server = emulated_server()?;
    let error = (0..60).find_map(|_| {
        server.copies.clear();
        server.step().err()
    });
    let error = error.ok_or("every step passed")?;
    assert!(error.to_string().contains("but the reference"), "{error}");
    Ok(())
}

#[test]
fn the_full_load_keeps_its_bounds() -> fmha::Result<()> {
    let config = Config::GPU;
    let (mut scheduler, mut step) = (Scheduler::new(config), Step::new(config.limits)?);
    for index in 0..5_000 {
        if let Some(request) = Request::arriving_at(index, &config) {
            scheduler.submit(request);
        }
        let chunks = scheduler.fill(&mut step)?;
        assert!(chunks.iter().all(|chunk| chunk.tokens <= config.chunk_tokens));
        assert!(scheduler.accept(&step, &chunks)?.len() <= config.copies());
    }
    assert!(scheduler.finished > 10 * config.limits.sequences);
    Ok(())
}
