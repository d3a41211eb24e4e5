//! What the first release has stored opens whole. The files in `fixtures/home-1` never change, and
//! their keys and tokens guard nothing.

use std::path::Path;

use teletensor::{Credential, IrohHost, RpcOptions, TlsCertificate, Workers};
use tensor_testkit::{Server, Transport};

use crate::{assert_fails, assert_works, file_with};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/home-1");
const TOKEN: &str = "2b3eb627c8f058bf9071838699eaea88dc652a67";
const ADAS_TOKEN: &str = "eb95ecdb96c7417bc24361c56687652a9e69b9b5";
const PIN: &str = "?pin=ac799edbe0e0a84c63b8c3444ff9596969d7db99b0cf29731102383a64a647ed";
const TICKET: &str =
    "endpointaco6jods6ncsyfpmvwiejsmlrttd4deqimtezvzfj5raavdr62ok2aibab7qaaab4s7ac";

#[test]
fn a_home_folder_of_version_1_keeps_its_tokens_its_pin_and_its_id() {
    let home = tempfile::tempdir().unwrap();
    for name in ["token", "tls.pem", "iroh.key", "tokens.json"] {
        std::fs::copy(Path::new(FOLDER).join(name), home.path().join(name)).unwrap();
    }
    let saved = home.path().join("tokens.json");
    let mut command =
        Server::command(Transport::Iroh, &["--tls", "--saved-tokens", saved.to_str().unwrap()]);
    let server = Server::from_command(command.env("TELETENSOR_HOME", home.path()), Transport::Iroh);
    assert!(server.printed[0].ends_with(PIN));
    let id = |text: &str| text.parse::<IrohHost>().unwrap().id();
    assert_eq!(id(&server.spec), id(TICKET));
    assert_fails(server.options().credential("another").init(), "did not let this client in");
    assert_works(&server.options().credential(ADAS_TOKEN).init().unwrap());
    let tokens = server.host().with_credential(TOKEN).admin().tokens().unwrap();
    assert_eq!((&*tokens[1].name, &tokens[1].devices), ("ada", &Some(vec![0])));
}

fn workers_in(path: &Path) -> teletensor::Result<Workers> {
    Workers::init(RpcOptions::default().set_init_method(&format!("file://{}", path.display()))?)
}

#[test]
fn an_announcement_of_version_1_leads_to_its_server() {
    let server = Server::start(Transport::Wss, &[]);
    let text = std::fs::read_to_string(Path::new(FOLDER).join("left.toml")).unwrap();
    let list = file_with(text.replace(&format!("wss://127.0.0.1:3000{PIN}"), &server.spec));
    assert_works(&workers_in(&list).unwrap().device("left", "cpu").unwrap());
}

#[test]
fn a_file_of_a_later_version_asks_for_a_newer_release() {
    let later = |name: &str| {
        let text = std::fs::read_to_string(Path::new(FOLDER).join(name)).unwrap();
        file_with(
            text.replace("format 1", "format 2").replace("version = 1", "version = 2\nnew = 1"),
        )
    };
    let words = "version 2, needs a newer release";
    assert_fails(Credential::load_or_create(later("token")), words);
    assert_fails(TlsCertificate::load_or_create(later("tls.pem")), words);
    assert_fails(workers_in(&later("left.toml")), words);
}
