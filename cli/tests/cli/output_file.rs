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
    assert_refused(&fmha_in(&directory, &run_to("absent/")), "it names a directory");
    assert_refused(&fmha_in(&directory, &run_to(INPUT)), "it is the input file");
    assert_eq!(fs::read(directory.path().join(INPUT)).unwrap(), input);
}

#[test]
fn a_read_only_file_is_kept() {
    let directory = directory_with(&Input::ramp(1, 1, 8).to_bytes());
    let path = directory.path().join(OUTPUT);
    fs::write(&path, "earlier").unwrap();
    let mut permissions = fs::metadata(&path).unwrap().permissions();
    permissions.set_readonly(true);
    fs::set_permissions(&path, permissions).unwrap();
    assert_refused(&fmha_in(&directory, &run_to(OUTPUT)), "out.safetensors: it is read-only");
    assert_eq!(fs::read(path).unwrap(), b"earlier");
}

#[cfg(unix)]
#[test]
fn a_link_is_followed_and_permissions_are_kept() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let directory = directory_with(&Input::ramp(1, 1, 8).to_bytes());
    let target = directory.path().join("target");
    symlink(&target, directory.path().join(OUTPUT)).unwrap();
    assert_refused(&fmha_in(&directory, &run_to(OUTPUT)), "a link to a file that does not exist");

    fs::write(&target, "earlier").unwrap();
    fs::set_permissions(&target, fs::Permissions::from_mode(0o640)).unwrap();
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

/// Runs `script` in a shell, where `$0` is the binary.
#[cfg(target_os = "linux")]
fn shell(directory: &tempfile::TempDir, script: &str) -> std::process::Output {
    let arguments = ["-c", script, env!("CARGO_BIN_EXE_fmha")];
    std::process::Command::new("sh").args(arguments).current_dir(directory).output().unwrap()
}

#[cfg(target_os = "linux")]
#[test]
fn a_file_that_the_shell_opened_keeps_what_comes_before_and_after() {
    let directory = directory_with(&Input::ramp(1, 1, 8).to_bytes());
    success(&fmha_in(&directory, &run_to(OUTPUT)));
    let result = fs::read(directory.path().join(OUTPUT)).unwrap();
    let expected = [b"before\n", &result[..], b"after\n"].concat();
    for (out, descriptor, redirect) in [
        ("/dev/stdout", 1, ">>"),
        ("/dev/stdout", 1, ">"),
        ("/dev/stderr", 2, ">>"),
        ("/dev/fd/3", 3, ">>"),
    ] {
        let steps = format!(
            r#"echo before >&{descriptor}; "$0" {}; echo after >&{descriptor}"#,
            run_to(out)
        );
        success(&shell(&directory, &format!("rm -f log; ({steps}) {descriptor}{redirect} log")));
        assert_eq!(fs::read(directory.path().join("log")).unwrap(), expected, "{out} {redirect}");
    }
}

/// A limit on the size of files ends the process as Ctrl-C does, and always in the middle of the write.
#[cfg(target_os = "linux")]
#[test]
fn a_signal_while_writing_leaves_the_earlier_file_and_no_other() {
    use std::os::unix::process::ExitStatusExt;

    // Unlike a container's /tmp, this always has unnamed files.
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    fs::write(directory.path().join(INPUT), Input::ramp(1, 4096, 1).to_bytes()).unwrap();
    fs::write(directory.path().join(OUTPUT), "earlier").unwrap();
    let script = format!(r#"ulimit -c 0; ulimit -f 8; exec "$0" {}"#, run_to(OUTPUT));
    let ended = shell(&directory, &script);
    assert!(ended.status.signal().is_some(), "{ended:?}");
    assert_eq!(fs::read(directory.path().join(OUTPUT)).unwrap(), b"earlier");
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 2);
}
