//! What the first release has stored opens whole. The files in `fixtures/home-1` and
//! `fixtures/store-1` never change, and their keys and tokens guard nothing.

use std::path::Path;

use teletensor::nn::WeightFiles;
use teletensor::{
    Credential, DType, Device, IrohHost, RpcOptions, Tensor, TlsCertificate, WeightData, Workers,
};
use tempfile::TempDir;
use tensor_testkit::{Server, Transport, clean_command};

use crate::{assert_fails, assert_works, file_with};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/home-1");
const STORE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/store-1");
/// The block that the store has for `ada`, whose token is `one`, and for a server without tokens.
const BLOCK: &str = "cache/ada-1c4c14e847b6d9627a72f120/\
    aaa228b2ed27a914b5a2f8ac625736effafd6205adb6f116ab6d02027b5b2480";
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

/// A copy of the store, which publishes one checkpoint as `everyones`, and to `ada` as `lab/model`.
pub fn released_store() -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    let mut cp = clean_command("cp");
    assert!(cp.args(["-R", &format!("{STORE}/.")]).arg(copy.path()).status().unwrap().success());
    copy
}

/// Whether the store's block loads in this new session without being sent.
fn has_block(device: &Device) -> teletensor::Result<bool> {
    let block = std::fs::read(Path::new(STORE).join(BLOCK)).unwrap();
    let source = block.clone();
    let weight = WeightData::new([block.len()], DType::U8, move |offset, out| {
        out.copy_from_slice(&source[offset as usize..][..out.len()]);
        Ok(())
    })?;
    assert!(Tensor::from_weights(&[weight], DType::U8, device)?.to_vec::<u8>()? == block);
    Ok(device.stats()?.bytes_sent < block.len() as u64)
}

#[test]
fn a_store_of_version_1_keeps_each_tokens_weights_and_its_checkpoints() -> teletensor::Result<()> {
    let store = released_store();
    let store = store.path().to_str().unwrap();
    let tokens = file_with("ada one\nbob two\n");
    let server =
        Server::start(Transport::Ws, &["--store", store, "--token-file", tokens.to_str().unwrap()]);
    let [ada, bob] = ["one", "two"].map(|token| server.options().credential(token).init().unwrap());
    assert!(has_block(&ada)? && !has_block(&bob)?);

    assert!(bob.published("lab/model")?.is_none());
    for (name, device) in [("lab/model", &ada), ("everyones", &bob)] {
        let published = device.published(name)?.unwrap();
        assert_eq!(published.read("config.json")?, br#"{"model_type":"gpt2"}"#);
        assert_eq!(published.tensors().count(), 3);
        let files = WeightFiles::from_data(name, published.tensors());
        for (name, dtype, shape, values) in [
            ("a", DType::F32, &[2, 3][..], &[1., 2., 3., 4., 5., 6.][..]),
            ("b", DType::BF16, &[2], &[1.5, -2.]),
            ("none", DType::F16, &[0, 3], &[]),
        ] {
            let tensor = files.load(name, device)?;
            assert_eq!((tensor.dtype(), tensor.shape()), (dtype, shape));
            assert_eq!(tensor.to_dtype(DType::F32)?.to_vec::<f32>()?, values);
        }
    }

    let home = tempfile::tempdir().unwrap();
    let mut command = Server::command(Transport::Ws, &["--store", store]);
    let mut own = Server::from_command(command.env("TELETENSOR_HOME", home.path()), Transport::Ws);
    own.token = own.printed_token.clone();
    assert!(has_block(&own.connect())?);
    Ok(())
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
