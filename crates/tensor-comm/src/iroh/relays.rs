//! Which relays an endpoint uses.

use std::net::IpAddr;
use std::{fmt, str::FromStr};

use iroh::{RelayMode, RelayUrl};

/// The relays that carry traffic until a direct path is found, or where there is none.
///
/// It parses from `public`, `disabled`, or URLs with commas between them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum IrohRelays {
    /// Iroh's public relays, and its public service that finds an endpoint by its id.
    #[default]
    Public,
    /// These relays, and no public service.
    Private(Vec<RelayUrl>),
    /// None: only direct addresses work.
    Disabled,
}

/// Text that names no [`IrohRelays`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} names no relay; write public, disabled, or a URL such as https://relay.example.org")]
pub struct InvalidRelays(String);

impl IrohRelays {
    /// The relays that a client needs for a server that is behind `urls`.
    pub(super) fn for_server(urls: Vec<RelayUrl>) -> Self {
        let public = RelayMode::Default.relay_map();
        match urls {
            _ if urls.is_empty() => Self::Disabled,
            _ if urls.iter().all(|url| public.contains(url)) => Self::Public,
            _ => Self::Private(urls),
        }
    }

    /// Their URLs.
    #[doc(hidden)]
    pub fn urls(&self) -> Vec<RelayUrl> {
        match self {
            Self::Public => RelayMode::Default.relay_map().urls(),
            Self::Private(urls) => urls.clone(),
            Self::Disabled => Vec::new(),
        }
    }

    /// Whether they are all on this machine.
    #[doc(hidden)]
    pub fn are_loopback(&self) -> bool {
        let is_loopback = |host: &str| {
            host == "localhost"
                || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        };
        match self {
            Self::Public => false,
            Self::Private(urls) => urls.iter().all(|url| url.host_str().is_some_and(is_loopback)),
            Self::Disabled => true,
        }
    }
}

impl FromStr for IrohRelays {
    type Err = InvalidRelays;

    fn from_str(text: &str) -> Result<Self, InvalidRelays> {
        let relay = |text: &str| {
            let url = text
                .trim()
                .parse()
                .ok()
                .filter(|url: &RelayUrl| matches!(url.scheme(), "http" | "https"));
            url.ok_or_else(|| InvalidRelays(text.trim().into()))
        };
        match &*text.trim().to_ascii_lowercase() {
            "public" => Ok(Self::Public),
            "disabled" => Ok(Self::Disabled),
            _ => text.split(',').map(relay).collect::<Result<_, _>>().map(Self::Private),
        }
    }
}

impl fmt::Display for IrohRelays {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Public => f.write_str("public"),
            Self::Private(urls) => {
                f.write_str(&urls.iter().map(RelayUrl::to_string).collect::<Vec<_>>().join(","))
            }
            Self::Disabled => f.write_str("disabled"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn relays_parse_from_what_they_display_and_a_mistake_is_named() {
        for text in ["public", "disabled", "http://127.0.0.1:9/,https://relay.example.org/"] {
            assert_eq!(format!(" {text}\r\n").parse::<IrohRelays>().unwrap().to_string(), text);
        }
        for (text, wrong) in [
            ("", ""),
            ("pubic", "pubic"),
            ("https://a.example, ftp://b.example", "ftp://b.example"),
        ] {
            assert_eq!(text.parse::<IrohRelays>(), Err(InvalidRelays(wrong.into())));
        }
    }
}
