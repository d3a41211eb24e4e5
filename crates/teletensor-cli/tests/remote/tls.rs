//! `wss://`.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use teletensor::{ConnectError, Device, RemoteHost};
use tensor_testkit::{Server, Transport, clean_command, error_line};

use crate::{assert_fails, assert_works, file_with};

fn connect(url: &str) -> Result<Device, ConnectError> {
    Device::remote_options(&RemoteHost::websocket(url)).init()
}

#[test]
fn a_self_signed_certificate_is_trusted_by_its_pin_alone_and_outlives_a_restart() {
    let home = tempfile::tempdir().unwrap();
    let start = || {
        Server::from_command(
            Server::command(Transport::Wss, &[]).env("TELETENSOR_HOME", home.path()),
            Transport::Wss,
        )
    };
    let pin = start().spec.split_once('?').unwrap().1.to_owned();
    let server = start();
    let address = server.address();
    assert_works(&connect(&format!("wss://{address}?{pin}")).unwrap());

    let plain = Server::start(Transport::Ws, &[]);
    for url in [
        format!("wss://{address}"),
        format!("wss://{address}?pin={}", "0".repeat(64)),
        format!("wss://{}?{pin}", plain.address()),
    ] {
        assert!(matches!(connect(&url), Err(ConnectError::Tls { .. })), "{url}");
    }
    assert_fails(connect(&format!("ws://{address}")), "write wss://");
}

#[test]
#[cfg_attr(
    not(target_os = "linux"),
    ignore = "only there does SSL_CERT_FILE name the system's roots"
)]
fn certificate_files_are_trusted_by_the_roots_of_the_system() {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::OrganizationName, "test");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let leaf = CertificateParams::new(["127.0.0.1".to_owned()])
        .unwrap()
        .signed_by(&key, &authority)
        .unwrap();
    let other_key = KeyPair::generate().unwrap().serialize_pem();
    let files = [authority.pem(), leaf.pem(), key.serialize_pem(), other_key].map(file_with);
    let [roots, chain, key, other_key] = files.each_ref().map(|path| path.to_str().unwrap());

    let server = Server::start(Transport::Wss, &["--tls-cert", chain, "--tls-key", key]);
    let unpinned = format!("wss://{}", server.address());
    let mut status = clean_command(env!("CARGO_BIN_EXE_teletensor"));
    assert!(error_line(&status.args(["status", &unpinned]).output().unwrap()).contains("TLS with"));
    assert!(status.env("SSL_CERT_FILE", roots).output().unwrap().status.success());
    assert_works(&server.connect());

    for (chain, key, words) in [
        (chain, other_key, "do not work together"),
        (key, key, "no certificate"),
        (chain, chain, "private key"),
    ] {
        let output = Server::command(Transport::Wss, &["--tls-cert", chain, "--tls-key", key])
            .output()
            .unwrap();
        assert!(error_line(&output).contains(words), "{words}");
    }
}
