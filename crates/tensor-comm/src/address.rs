//! Where a server is, on any transport.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;
use std::sync::Arc;

use tensor_platform::{Error, ErrorKind};

use crate::{Connector, server_hint};

/// A way to reach a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// `ws://` or `wss://`.
    WebSocket,
    /// `iroh://`.
    Iroh,
}

impl Transport {
    /// The transport of a device string, by its scheme.
    #[doc(hidden)]
    pub fn of(text: &str) -> Option<Self> {
        match &*text.trim().split_once("://")?.0.to_ascii_lowercase() {
            "ws" | "wss" => Some(Self::WebSocket),
            "iroh" => Some(Self::Iroh),
            _ => None,
        }
    }
}

/// Where a server is. It parses from a device string without `device=`, and displays as one.
#[derive(Clone)]
pub struct Address {
    text: String,
    /// What names the server, whichever way it is reached: `host:port`, or an endpoint id.
    server: String,
    /// Settings that the text does not show.
    dialling: String,
    /// An address that is malformed says so when it is connected to.
    connector: Result<Arc<dyn Connector>, Error>,
    hint: &'static str,
}

impl Address {
    /// The longest device string.
    pub const MAX_LEN: usize = 2048;

    /// The server that `connector` reaches, named `text`.
    pub fn custom(text: &str, connector: impl Connector + 'static) -> Self {
        Self {
            text: text.into(),
            server: text.into(),
            dialling: String::new(),
            connector: Ok(Arc::new(connector)),
            hint: "",
        }
    }

    /// The server at `ws://host:port` or `wss://host:port`.
    #[cfg(feature = "websocket")]
    pub fn websocket(url: &str) -> Self {
        match url.parse::<crate::websocket::WebSocketUrl>() {
            Ok(url) => Self { server: url.authority(), ..Self::custom(&url.to_string(), url) },
            Err(cause) => match server_hint(url) {
                Some(hint) if Transport::of(url).is_none() => {
                    Self::malformed(url, &format!("{cause}; {hint}"))
                }
                _ => Self::malformed(url, &cause),
            },
        }
    }

    /// An Iroh server.
    #[cfg(feature = "iroh")]
    pub fn iroh(host: crate::iroh::IrohHost) -> Self {
        let hint = if host.has_endpoint() {
            " (a blocking call on its current-thread runtime stops an Iroh endpoint)"
        } else {
            ""
        };
        Self {
            server: host.id().to_string(),
            dialling: host.dialling(),
            hint,
            ..Self::custom(&host.to_string(), host)
        }
    }

    /// What dials it, or why it is malformed.
    pub fn connector(&self) -> Result<Arc<dyn Connector>, Error> {
        self.connector.clone()
    }

    /// What may be behind the server's silence, beyond the usual. It follows an error's text.
    pub fn hint(&self) -> &'static str {
        self.hint
    }

    /// The string that names device `index` here.
    pub fn device_string(&self, index: usize) -> String {
        let joint = if self.text.contains('?') { '&' } else { '?' };
        if index == 0 { self.text.clone() } else { format!("{self}{joint}device={index}") }
    }

    /// Whether both name one server, though perhaps by other ways to it.
    pub fn same_server(&self, other: &Self) -> bool {
        self.server == other.server
    }

    /// Reads a device string: the address, and the device's index.
    pub fn parse_device(text: &str) -> Result<(Self, usize), Error> {
        let text = text.trim().trim_start_matches("TELETENSOR_DEVICE=");
        if Transport::of(text).is_none() {
            // With its settings, which the error's advice keeps.
            return Ok((text.parse()?, 0));
        }
        let (base, query) = text.split_once('?').unwrap_or((text, ""));
        let (mut address, mut index) = (base.to_owned(), 0);
        for setting in query.split('&').filter(|setting| !setting.is_empty()) {
            // An unknown setting's value is not shown: it may be a token.
            match setting.split_once('=').unwrap_or((setting, "")) {
                ("pin", _) => address = format!("{base}?{setting}"),
                ("device", value) => {
                    let wrong = |_| {
                        Error::invalid(format!(
                            "in a device string, device={value:?} is not an index such as 0"
                        ))
                    };
                    index = value.parse().map_err(wrong)?;
                }
                _ => {
                    return Err(Error::invalid(
                        "a device string has only the settings device=N and pin=HEX; a token goes in TELETENSOR_TOKEN",
                    ));
                }
            }
        }
        Ok((address.parse()?, index))
    }

    fn malformed(text: &str, cause: &str) -> Self {
        // What stands before an `@` or after a `?` may be a secret.
        let text =
            text.split('?').next().and_then(|start| start.rsplit('@').next()).unwrap_or_default();
        let text: String = tensor_platform::printable(text).chars().take(200).collect();
        let error = Error::invalid(format_args!("the address {text:?} is malformed: {cause}"));
        Self {
            text,
            server: String::new(),
            dialling: error.to_string(),
            connector: Err(error),
            hint: "",
        }
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let off = |what: &str, feature: &str| {
            let message = format!(
                "{what} needs teletensor's `{feature}` feature, which this program was built without"
            );
            Err(Error::new(ErrorKind::Unsupported, message))
        };
        #[allow(unreachable_patterns, reason = "which arms remain depends on the features")]
        let address = match Transport::of(text) {
            _ if text.len() > Self::MAX_LEN => Self::malformed(text, "it is too long"),
            #[cfg(feature = "websocket")]
            Some(Transport::WebSocket) => Self::websocket(text),
            #[cfg(feature = "iroh")]
            Some(Transport::Iroh) => {
                let host = text.parse::<crate::iroh::IrohHost>();
                host.map_or_else(|cause| Self::malformed(text, &cause.to_string()), Self::iroh)
            }
            Some(Transport::WebSocket) => {
                return off("a ws:// or wss:// device", "remote-websocket");
            }
            Some(Transport::Iroh) => return off("an iroh:// device", "remote-iroh"),
            None => {
                let any = "write ws://HOST:PORT, wss://HOST:PORT or iroh://TICKET";
                let hint = server_hint(text).unwrap_or_else(|| any.into());
                Self::malformed(text, &format!("it names no server; {hint}"))
            }
        };
        address.connector.clone().map(|_| address)
    }
}

impl PartialEq for Address {
    fn eq(&self, other: &Self) -> bool {
        (&self.text, &self.dialling) == (&other.text, &other.dialling)
    }
}

impl Eq for Address {}

impl Hash for Address {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.text, f)
    }
}
