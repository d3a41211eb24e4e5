//! A server as an Iroh client knows it, and dialling it.

use std::net::SocketAddr;
use std::{fmt, str::FromStr};

use iroh::endpoint::{ConnectError, ConnectWithOptsError, Connection};
use iroh::{Endpoint, EndpointAddr, EndpointId, TransportAddr};
use iroh_tickets::endpoint::EndpointTicket;

use super::framing::Dialler;
#[cfg(not(target_family = "wasm"))]
use super::relay_check::unless_blocked;
use super::shared_endpoint::SharedEndpoint;
use super::{IROH_ALPN, IrohRelays, explain, framing};
use crate::link::{opening, unreachable};
use crate::{Connector, DialRule, Link, LinkError, Opening};

/// An Iroh server: its id, what is known of its addresses, and how to reach them.
///
/// It converts from an [`EndpointId`] or an [`EndpointAddr`]. It parses from `iroh://TICKET` or
/// `iroh://ID`, and displays as the first.
#[derive(Clone, Debug)]
pub struct IrohHost {
    server: EndpointAddr,
    relays: Option<IrohRelays>,
    endpoint: Option<Endpoint>,
}

impl IrohHost {
    /// The server with this id or address.
    pub fn new(server: impl Into<EndpointAddr>) -> Self {
        Self { server: server.into(), relays: None, endpoint: None }
    }

    /// Uses these relays. By default they are those that the address names, and the public ones
    /// only if nothing but the id is known.
    pub fn with_relays(mut self, relays: IrohRelays) -> Self {
        match &relays {
            IrohRelays::Private(urls) => {
                self.server.addrs.extend(urls.iter().cloned().map(TransportAddr::Relay))
            }
            IrohRelays::Disabled => self.server.addrs.retain(|address| !address.is_relay()),
            IrohRelays::Public => {}
        }
        Self { relays: Some(relays), ..self }
    }

    /// Adds an address at which the server may be reached directly.
    pub fn with_direct_address(self, address: SocketAddr) -> Self {
        Self { server: self.server.with_ip_addr(address), ..self }
    }

    /// Dials from the application's own endpoint, with its relays and its settings.
    ///
    /// That endpoint's runtime has to keep running. If it is a current-thread runtime, use the
    /// async calls on its thread: a blocking one stops the endpoint, and fails when it times out.
    pub fn with_endpoint(self, endpoint: Endpoint) -> Self {
        Self { endpoint: Some(endpoint), ..self }
    }

    /// The server's id.
    pub fn id(&self) -> EndpointId {
        self.server.id
    }

    /// What tells apart hosts that display alike.
    #[doc(hidden)]
    pub fn dialling(&self) -> String {
        format!("{:?} {:?}", self.relays, self.endpoint.as_ref().map(Endpoint::id))
    }

    /// Whether it dials from the application's endpoint.
    #[doc(hidden)]
    pub fn has_endpoint(&self) -> bool {
        self.endpoint.is_some()
    }

    async fn dial(mut self, rule: DialRule) -> Result<Link, LinkError> {
        let none_known = || {
            LinkError::NoAddress(
                "it has no direct address that may be dialled, and no relay".into(),
            )
        };
        // A client must not make a server ask a public service.
        let only_id = self.server.is_empty() && rule == DialRule::Any;
        self.server
            .addrs
            .retain(|address| !matches!(address, TransportAddr::Ip(ip) if !rule.allows(ip.ip())));
        if cfg!(target_family = "wasm") && !only_id && self.server.relay_urls().next().is_none() {
            return Err(unreachable(
                "a browser reaches Iroh through a relay only, and the ticket names none",
            ));
        }
        #[cfg(not(target_family = "wasm"))]
        if rule != DialRule::Any {
            let local = self.endpoint.as_ref().map(Endpoint::addr);
            for url in self.server.relay_urls() {
                // Iroh looks a name up again, and whoever owns it could then answer with loopback.
                let is_trusted = url.domain().is_none()
                    || iroh::RelayMode::Default.relay_map().contains(url)
                    || local.iter().flat_map(EndpointAddr::relay_urls).any(|it| it == url);
                if rule == DialRule::ForDistantClient && !is_trusted {
                    return Err(LinkError::NoAddress(
                        "its relay is neither a public one nor this server's own".into(),
                    ));
                }
                // Iroh picks among a name's addresses by itself, so all have to be allowed.
                let addresses =
                    DialRule::Any.resolve(url.host_str().unwrap_or_default(), 0).await?;
                if !addresses.iter().all(|address| rule.allows(address.ip())) {
                    return Err(none_known());
                }
            }
        }
        let (endpoint, dialler, relays) = match (self.endpoint, self.relays) {
            (Some(endpoint), _) => (endpoint.clone(), Dialler::Application(endpoint), Vec::new()),
            (None, relays) => {
                let named = || IrohRelays::for_server(self.server.relay_urls().cloned().collect());
                let relays =
                    relays.unwrap_or_else(|| if only_id { IrohRelays::Public } else { named() });
                if self.server.is_empty() && relays != IrohRelays::Public {
                    return Err(none_known());
                }
                // Nobody would read why a server's dial for a client has failed.
                let to_check = if rule == DialRule::Any { relays.urls() } else { Vec::new() };
                let shared = SharedEndpoint::for_server(&self.server, relays).await?;
                (shared.endpoint.clone(), Dialler::Library(shared), to_check)
            }
        };
        let connection =
            unless_blocked(connect(&endpoint, self.server), &endpoint, &relays).await?;
        let streams = connection.open_bi().await.map_err(unreachable)?;
        let mut link = framing::link(connection, streams, Some(dialler));
        link.source.trust();
        Ok(link)
    }
}

async fn connect(endpoint: &Endpoint, server: EndpointAddr) -> Result<Connection, LinkError> {
    endpoint.connect(server, IROH_ALPN).await.map_err(|error| match error {
        ConnectError::Connect { source: ConnectWithOptsError::NoAddress { .. }, .. } => {
            LinkError::NoAddress(explain(&error))
        }
        _ if explain(&error).contains("UnknownIssuer") => LinkError::Tls(
            "the server there has another key, so the ticket is mistyped or out of date".into(),
        ),
        _ => unreachable(explain(&error)),
    })
}

/// A browser does not say what keeps it from a relay.
#[cfg(target_family = "wasm")]
async fn unless_blocked(
    connecting: impl Future<Output = Result<Connection, LinkError>>,
    _: &Endpoint,
    _: &[iroh::RelayUrl],
) -> Result<Connection, LinkError> {
    connecting.await
}

impl Connector for IrohHost {
    fn connect(&self, rule: DialRule) -> Opening {
        opening(self.clone().dial(rule))
    }
}

impl From<EndpointId> for IrohHost {
    fn from(id: EndpointId) -> Self {
        Self::new(id)
    }
}

impl From<EndpointAddr> for IrohHost {
    fn from(address: EndpointAddr) -> Self {
        Self::new(address)
    }
}

/// Text that names no [`IrohHost`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidTicket(String);

impl FromStr for IrohHost {
    type Err = InvalidTicket;

    fn from_str(text: &str) -> Result<Self, InvalidTicket> {
        Self::parse(text).map_err(InvalidTicket)
    }
}

impl IrohHost {
    fn parse(text: &str) -> Result<Self, String> {
        let ticket = text
            .trim()
            .rsplit("://")
            .next()
            .unwrap_or_default()
            .trim_end_matches('/')
            .to_ascii_lowercase();
        if let Ok(id) = ticket.parse::<EndpointId>() {
            return Ok(id.into());
        } else if !ticket.starts_with("endpoint") {
            return Err("it is no endpoint id, and a ticket starts with \"endpoint\"".into());
        } else if let Some((at, c)) =
            (1..).zip(ticket.chars()).find(|(_, c)| !matches!(c, 'a'..='z' | '2'..='7'))
        {
            return Err(format!("character {at} of the ticket, {c:?}, is none that a ticket has"));
        }
        let damaged =
            |e| format!("the ticket of {} characters is cut short or mistyped ({e})", ticket.len());
        ticket.parse::<EndpointTicket>().map(Self::new).map_err(damaged)
    }
}

impl fmt::Display for IrohHost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "iroh://{}", EndpointTicket::new(self.server.clone()))
    }
}
