//! Where `fmha run` puts its result.

use std::fs;

use crate::harness::*;

fn run_to(out: &str) -> String {
    format!("run {INPUT} --out {out} --device reference")
}

#[test]
fn an_existing_output_is_replaced_and_nothing_else_is_left() {
    let directory = directory_with(&Input::ramp(1, 1, 8).to_bytes());
    let path = directory.path().join(OUTPUT);
    fs::write(&path, [7; 4096]).unwrap();
    success(&fmha_in(&directory, &run_to(OUTPUT)));
    assert_eq!(read_output(&path).0.values, [3.5; 8]);
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 2);
}

#[test]
fn a_place_that_cannot_take_the_output_is_refused() {
    let input = Input::ramp(1, 1, 8).to_bytes();
    let directory = directory_with(&input);
    assert_refused(&fmha_in(&directory, &run_to("absent/out")), "there is no directory");
    assert_refused(&fmha_in(&directory, &run_to(".")), "it is a directory");
    assert_refused(&fmha_in(&directory, &run_to(INPUT)), "it is the input file");
    assert_eq!(fs::read(directory.path().join(INPUT)).unwrap(), input);
}

#[cfg(unix)]
#[test]
fn a_link_is_followed_and_permissions_are_kept() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let directory = directory_with(&Input::ramp(1, 1, 8).to_bytes());
    let target = directory.path().join("target");
    fs::write(&target, "earlier").unwrap();
    fs::set_permissions(&target, fs::Permissions::from_mode(0o640)).unwrap();
    symlink(&target, directory.path().join(OUTPUT)).unwrap();

    success(&fmha_in(&directory, &run_to(OUTPUT)));
    assert_eq!(read_output(&target).0.values, [3.5; 8]);
    assert_eq!(fs::metadata(&target).unwrap().permissions().mode() & 0o777, 0o640);
}

#[cfg(target_os = "linux")]
#[test]
fn a_pipe_is_written_to() {
    let directory = directory_with(&Input::ramp(1, 1, 8).to_bytes());
    success(&fmha_in(&directory, &run_to(OUTPUT)));
    let piped = fmha_in(&directory, &run_to("/proc/self/fd/1"));
    assert_eq!(piped.stdout, fs::read(directory.path().join(OUTPUT)).unwrap());
}
