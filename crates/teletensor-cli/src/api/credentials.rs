//! The endpoint's key, and what a client is told of it and of the certificate.

use anyhow::{Context, Result, ensure};
use teletensor::Credential;
use tensor_platform::files::read_text;
use tensor_platform::home;

use crate::serve::paste::others_may_read_output;

const KEY_VARIABLE: &str = "TELETENSOR_API_KEY";

/// The key, and the line that tells it if it was made here. That one outlasts the run, since
/// applications keep it in their settings.
pub fn key() -> Result<(Credential, String)> {
    let given = std::env::var_os(KEY_VARIABLE).unwrap_or_default();
    let given = given.as_encoded_bytes().trim_ascii();
    if !given.is_empty() {
        let most = Credential::MAX_LEN;
        ensure!(
            given.len() <= most && given.iter().all(|byte| matches!(byte, b' '..=b'~')),
            "{KEY_VARIABLE} has to fit in a header; give at most {most} printable ASCII characters"
        );
        return Ok((given.to_vec().into(), String::new()));
    }
    let remedy = || format!("cannot keep a key; set {KEY_VARIABLE}");
    let path = home::file("api-key").with_context(remedy)?;
    let key = Credential::load_or_create(&path).with_context(remedy)?;
    let hint = match others_may_read_output() {
        true => format!("Clients need the key in {}.\n", path.display()),
        false => format!("OPENAI_API_KEY={}\n", String::from_utf8_lossy(key.expose())),
    };
    Ok((key, hint))
}

/// Writes the self-signed certificate without its key, for clients to copy, and gives the line that
/// says where.
pub fn certificate_hint() -> Result<String> {
    const START: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    let both = read_text(&home::file("tls.pem")?)?;
    let body = both.split_once(START).and_then(|(_, rest)| rest.split_once(END));
    let (body, _) = body.context("tls.pem holds no certificate")?;
    let text = format!("{START}{body}{END}\n");
    let path = home::file("tls.crt")?;
    if std::fs::read_to_string(&path).ok().as_ref() != Some(&text) {
        std::fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(format!("Clients have to trust {}, which is for the name teletensor.\n", path.display()))
}
