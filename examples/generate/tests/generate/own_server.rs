//! The server inside `generate` and `finetune`.

use tensor_testkit::{built, clean_command, error_line};

#[test]
fn it_lets_in_its_own_program_and_no_other_user() {
    let (server, devices) = tensor_program::connect(&[], None).unwrap();
    devices[0].sync().unwrap();
    let other_home = tempfile::tempdir().unwrap();
    let mut other = clean_command(built("teletensor"));
    other.env("HOME", other_home.path()).env("TMPDIR", other_home.path());
    other.env_remove("XDG_CONFIG_HOME").args(["devices", &devices[0].to_string()]);
    assert!(error_line(&other.output().unwrap()).contains("did not let this client in"));
    assert_eq!(server.unwrap().status().sessions, 1);
}
