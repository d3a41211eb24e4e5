//! The address of a WebSocket server.

use std::{fmt, str::FromStr};

use http::Uri;

/// A checked `ws://host:port/path`. It parses from that, or from `host:port`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct WebSocketUrl {
    /// In lower case; an IPv6 address keeps its brackets.
    host: String,
    port: u16,
    path: String,
}

impl WebSocketUrl {
    pub(super) fn host(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }

    pub(super) fn port(&self) -> u16 {
        self.port
    }
}

impl FromStr for WebSocketUrl {
    /// What is wrong. It never repeats the text, in which someone may have put a secret.
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("ws", text.trim()));
        if !scheme.eq_ignore_ascii_case("ws") {
            return Err(format!("its scheme is {scheme:?}, not ws"));
        }
        if rest.is_empty() || rest.starts_with([':', '/']) {
            return Err("it has no host".into());
        }
        let uri: Uri = format!("ws://{rest}").parse().map_err(|e| format!("it is no URL ({e})"))?;
        let authority = uri.authority().ok_or("it has no host")?;
        if authority.as_str().contains('@') || uri.query().is_some() {
            return Err("it has a user or a query, and a token never goes in a URL".into());
        }
        let port =
            match authority.as_str()[authority.host().len()..].strip_prefix(':') {
                None => 80,
                Some(port) => port.parse().ok().filter(|port| *port > 0).ok_or_else(|| {
                    format!("its port, {port:?}, is not a number from 1 to 65535")
                })?,
            };
        let path = if uri.path() == "/" { "" } else { uri.path() }.to_owned();
        Ok(Self { host: authority.host().to_ascii_lowercase(), port, path })
    }
}

impl fmt::Display for WebSocketUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ws://{}:{}{}", self.host, self.port, self.path)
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
        assert_eq!("ws://[::1]:9/a".parse::<WebSocketUrl>().unwrap().host(), "::1");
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
            ("ws://me:secret@box:1", "never goes in a URL"),
        ];
        for (text, cause) in cases {
            let error = text.parse::<WebSocketUrl>().unwrap_err();
            assert!(error.contains(cause) && !error.contains("secret"), "{text}: {error}");
        }
    }
}
