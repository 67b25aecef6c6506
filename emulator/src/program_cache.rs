//! Decodes each kernel once in a process. Tests make emulators by the thousand, and decoding a
//! kernel often takes longer than running it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::Chip;
use crate::decode::decode;
use crate::program::Program;
use crate::syntax::Refusal;

struct Decoded {
    chip: Chip,
    /// The whole text, since an edited kernel keeps its name.
    ptx: Box<str>,
    program: Arc<Program>,
}

pub fn load(ptx: &str, entry: &str, chip: Chip) -> Result<Arc<Program>, Refusal> {
    let is_same = |it: &&Decoded| it.chip == chip && it.program.name == entry && *it.ptx == *ptx;
    if let Some(known) = decoded().iter().find(is_same) {
        return Ok(Arc::clone(&known.program));
    }
    // Without the lock, so that threads decode side by side. Two may do the same kernel, harmlessly.
    let program = Arc::new(decode(ptx, entry, chip)?);
    decoded().push(Decoded { chip, ptx: ptx.into(), program: Arc::clone(&program) });
    Ok(program)
}

fn decoded() -> MutexGuard<'static, Vec<Decoded>> {
    static DECODED: Mutex<Vec<Decoded>> = Mutex::new(Vec::new());
    DECODED.lock().unwrap_or_else(PoisonError::into_inner)
}
