//! The address of a WebSocket server.

use std::{fmt, str::FromStr};

use data_encoding::HEXLOWER_PERMISSIVE;
use http::Uri;

/// A checked `ws://host:port/path`, or `wss://host:port/path` with an optional `?pin=`. It parses
/// from these, or from `host:port`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct WebSocketUrl {
    pub(super) secure: bool,
    /// In lower case; an IPv6 address keeps its brackets.
    pub(super) host: String,
    pub(super) port: u16,
    path: String,
    /// The SHA-256 of the one certificate to trust.
    pub(super) pin: Option<[u8; 32]>,
}

impl WebSocketUrl {
    /// `host:port`.
    pub fn authority(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    pub(super) fn without_pin(&self) -> String {
        format!("{}://{}{}", if self.secure { "wss" } else { "ws" }, self.authority(), self.path)
    }
}

fn parse_pin(query: &str, secure: bool) -> Result<[u8; 32], String> {
    let hex = query
        .strip_prefix("pin=")
        .ok_or("its only setting is pin, and a token never goes in a URL")?;
    let bytes = HEXLOWER_PERMISSIVE
        .decode(hex.replace(':', "").as_bytes())
        .ok()
        .and_then(|bytes| bytes.try_into().ok());
    match bytes {
        Some(pin) if secure => Ok(pin),
        Some(_) => Err("it has a pin, which needs wss://".into()),
        None => Err(format!(
            "its pin has {} characters, and must be 64 hexadecimal digits",
            hex.chars().count()
        )),
    }
}

impl FromStr for WebSocketUrl {
    /// What is wrong. It never repeats the text, in which someone may have put a secret.
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("ws", text.trim()));
        let secure = scheme.eq_ignore_ascii_case("wss");
        if !secure && !scheme.eq_ignore_ascii_case("ws") {
            return Err(format!("its scheme is {scheme:?}, not ws or wss"));
        }
        if rest.is_empty() || rest.starts_with([':', '/']) {
            return Err("it has no host".into());
        }
        // The URI parser lets any other character into a path, which goes into a header and logs.
        if let Some(other) = rest.chars().find(|it| !it.is_ascii_graphic()) {
            return Err(format!("it is no URL (it has the character U+{:04X})", u32::from(other)));
        }
        let uri: Uri = format!("ws://{rest}").parse().map_err(|e| format!("it is no URL ({e})"))?;
        let authority = uri.authority().ok_or("it has no host")?;
        if authority.as_str().contains('@') {
            return Err("it has a user, and a token never goes in a URL".into());
        }
        let port =
            match authority.as_str()[authority.host().len()..].strip_prefix(':') {
                None if secure => 443,
                None => 80,
                Some(port) => port.parse().ok().filter(|port| *port > 0).ok_or_else(|| {
                    format!("its port, {port:?}, is not a number from 1 to 65535")
                })?,
            };
        let path = if uri.path() == "/" { "" } else { uri.path() }.to_owned();
        let pin = uri.query().map(|query| parse_pin(query, secure)).transpose()?;
        Ok(Self { secure, host: authority.host().to_ascii_lowercase(), port, path, pin })
    }
}

impl fmt::Display for WebSocketUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.without_pin())?;
        self.pin.map_or(Ok(()), |pin| write!(f, "?pin={}", HEXLOWER_PERMISSIVE.encode(&pin)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_address_are_equal() {
        for text in ["ws://box:80", "WS://Box/", " box:80\r\n", "box"] {
            assert_eq!(text.parse::<WebSocketUrl>().unwrap().to_string(), "ws://box:80");
        }
        assert_eq!("ws://[::1]:9/a".parse::<WebSocketUrl>().unwrap().authority(), "[::1]:9");
        let pinned = format!("wss://box:443?pin={}", "ab".repeat(32));
        assert_eq!(
            format!("wss://box?pin={}AB", "AB:".repeat(31))
                .parse::<WebSocketUrl>()
                .unwrap()
                .to_string(),
            pinned
        );
    }

    #[test]
    fn a_malformed_address_says_what_is_wrong() {
        let cases = [
            ("http://box:1", "scheme"),
            ("ws://", "no host"),
            ("ws://:3000", "no host"),
            ("ws://box:99999", "port"),
            ("ws://box:x", "port"),
            ("ws://a b", "no URL"),
            ("ws://box/a\u{86}b", "the character U+0086"),
            ("ws://box/a\u{202e}b", "the character U+202E"),
            ("wss://box?pin=abc", "its pin has 3 characters"),
            ("ws://me:secret@box:1", "never goes in a URL"),
        ];
        for (text, cause) in cases {
            let error = text.parse::<WebSocketUrl>().unwrap_err();
            assert!(error.contains(cause) && !error.contains("secret"), "{text}: {error}");
        }
    }
}
