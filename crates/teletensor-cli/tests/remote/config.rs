//! `serve --config`.

use tensor_testkit::{Server, Transport, built, clean_command, error_line};

use crate::{assert_works, file_with, spellings};

fn serve(file: &std::path::Path) -> std::process::Command {
    let mut command = clean_command(built("teletensor"));
    command
        .env("TELETENSOR_HOME", file.with_extension("home"))
        .arg("serve")
        .arg("--config")
        .arg(file);
    command
}

#[test]
fn a_file_holds_the_settings_however_it_is_saved_and_a_flag_wins() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("server.toml");
    std::fs::write(folder.path().join("tokens"), "secret").unwrap();
    let text = "# the lab\nlisten = \"127.0.0.1:0\"\ndevice = [\"cpu\",\"cpu\"]\nmemory_limit = \"8GB\"\ntls = false\n\
                token-file = \"tokens\"\nstore = \"weights\"\nstore-limit = \"1.5GiB\"\ngrace = \"90s\"\nmax-sessions = 7\n";
    for (text, flags) in
        spellings(text).into_iter().zip([&[][..], &[], &[], &["--memory-limit", "8 GiB"]])
    {
        std::fs::write(&file, text).unwrap();
        let mut server = Server::from_command(serve(&file).args(flags), Transport::Ws);
        assert!(server.options().init().is_err());
        server.token = Some("secret".into());
        assert_works(&server.connect());
        let (status, limit) =
            (server.status(), if flags.is_empty() { 8_000_000_000 } else { 8 << 30 });
        assert_eq!(
            Vec::from_iter(status.devices.iter().map(|it| it.memory_limit_bytes)),
            [limit; 2]
        );
        assert!(
            status.store_limit_bytes == 3 << 29 && folder.path().join("weights/format").exists()
        );
    }
    let list = clean_command(built("teletensor"))
        .args(["store", "list", "--config"])
        .arg(&file)
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&list.stdout).contains("of 1.5 GiB in use"), "{list:?}");
}

#[test]
fn a_mistake_in_the_file_is_one_line_that_names_it() {
    for (text, words) in [
        ("memory-limt = \"1GB\"", "no setting \"memory-limt\"; did you mean \"memory-limit\"?"),
        ("max_session = 3", "did you mean \"max-sessions\"?"),
        ("[limits]\ngrace = 3", "no sections"),
        ("grace = \"soon\"", "give a time, such as 90s"),
        ("grace = -1", "give a time"),
        ("memory-limit = \"8 bits\"", "give a size"),
        ("\nmemory-limit = 8GiB", "line 2"),
        ("tls = \"yes\"", "true or false"),
        ("listen = [1, 2]", "listen takes text"),
        ("max-sessions = 1\nmax_sessions = 2", "set twice"),
        ("relays = \"disabled\"", "--iroh"),
    ] {
        let file = file_with(text);
        let line = error_line(&serve(&file).output().unwrap());
        assert!(line.contains(words) && line.contains(file.to_str().unwrap()), "{line}");
    }
    assert!(error_line(&serve("/no/such.toml".as_ref()).output().unwrap()).contains("such.toml"));
}
