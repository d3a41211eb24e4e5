//! Links to other servers, over which this one fetches its clients' tensors.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::Shared;
use parking_lot::Mutex;
use tensor_comm::{Address, DialRule, LinkPath, Peer};
use tensor_compute::Ticket;
use tensor_ir::{Error, ErrorKind, Result};
use tensor_protocol::{
    ConnectError, Connection, Exchange, HandshakeReply, Purpose, dial, lost, no_such_transfer,
};

/// How long a dial may take. The move that waits for it then goes through its client.
const DIAL_TIME: Duration = Duration::from_secs(5);
/// How long a server that could not be reached is not tried again, so each move does not wait.
const RETRY_AFTER: Duration = Duration::from_secs(60);
/// A link is closed after one to two of these without a fetch.
const IDLE: Duration = Duration::from_secs(120);
const MAX_LINKS: usize = 256;

/// Which other servers a server may dial, to fetch a tensor that a client moves to it. A move
/// from any other goes through the client. Link-local addresses are never dialled.
#[derive(Clone, Debug)]
pub struct PeerPolicy(Option<Vec<Address>>);

impl PeerPolicy {
    /// Whichever a client names; but one on this machine's loopback only for a client that is on
    /// loopback itself.
    pub fn any() -> Self {
        Self(None)
    }

    /// None.
    pub fn none() -> Self {
        Self(Some(Vec::new()))
    }

    /// The servers with these device strings. A client has to know one by the same host and port,
    /// or by the same endpoint id; it is then dialled as it is written here, also on loopback.
    pub fn only(servers: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let addresses = servers
            .into_iter()
            .map(|text| Address::parse_device(text.as_ref()).map(|(address, _)| address));
        addresses.collect::<Result<_>>().map(|list| Self(Some(list)))
    }

    /// What may be dialled for the client `peer`, whose link takes `path`.
    pub(crate) fn rule_for(&self, peer: &Peer, path: Option<LinkPath>) -> DialRule {
        let is_on_loopback = match (peer, path) {
            (Peer::InProcess, _) => true,
            (&Peer::Socket(address), _) | (_, Some(LinkPath::Direct(address))) => {
                address.ip().to_canonical().is_loopback()
            }
            #[cfg(feature = "iroh")]
            (_, Some(LinkPath::Relayed(url))) => {
                url.parse::<tensor_comm::iroh::IrohRelays>().is_ok_and(|it| it.are_loopback())
            }
            _ => false,
        };
        // With a list, it is the operator who has chosen each address.
        if is_on_loopback || self.0.is_some() {
            DialRule::ForClient
        } else {
            DialRule::ForDistantClient
        }
    }

    fn address_for(&self, text: &str) -> Result<Address> {
        let asked: Address = text.parse()?;
        let Some(listed) = &self.0 else { return Ok(asked) };
        let refused = || {
            Error::new(
                ErrorKind::Connect,
                format!("its operator does not let this server dial {asked}"),
            )
        };
        listed.iter().find(|address| address.same_server(&asked)).cloned().ok_or_else(refused)
    }
}

type Dial = Shared<tensor_platform::BoxFuture<Result<Arc<Exchange>, ConnectError>>>;

/// A ticket's address and server, and the rule that it is dialled by.
type LinkKey = (String, u128, DialRule);

/// The links that are open or being opened, and those that lately failed to, with their start.
#[derive(Default)]
pub struct Peers {
    links: Mutex<HashMap<LinkKey, (Dial, Instant)>>,
    /// The server's own endpoint. Dialling from it keeps to the operator's sockets and relays.
    #[cfg(feature = "iroh")]
    pub endpoint: Option<tensor_comm::iroh::Endpoint>,
}

impl Peers {
    /// A link to the server of `ticket`: the one that there is, or a new one.
    pub fn link(&self, policy: &PeerPolicy, rule: DialRule, ticket: &Ticket) -> Result<Dial> {
        let mut links = self.links.lock();
        links.retain(|_, (dial, since)| match dial.clone().now_or_never() {
            None => true,
            Some(Ok(link)) => link.connection.has_room().is_ok(),
            // That was about one transfer token, and says nothing of the next.
            Some(Err(ConnectError::Unauthorized { .. })) => false,
            Some(Err(_)) => since.elapsed() < RETRY_AFTER,
        });
        let key = (ticket.address.clone(), ticket.server, rule);
        if let Some((dial, _)) = links.get(&key) {
            return Ok(dial.clone());
        } else if links.len() == MAX_LINKS {
            return Err(Error::new(
                ErrorKind::Connect,
                format!("this server has {MAX_LINKS} links to others already"),
            ));
        }
        let address = policy.address_for(&ticket.address)?;
        #[cfg(feature = "iroh")]
        let address =
            match (&self.endpoint, address.to_string().parse::<tensor_comm::iroh::IrohHost>()) {
                (Some(endpoint), Ok(host))
                    if tensor_comm::Transport::of(&ticket.address)
                        == Some(tensor_comm::Transport::Iroh) =>
                {
                    Address::iroh(host.with_endpoint(endpoint.clone()))
                }
                _ => address,
            };
        let purpose =
            Purpose::Transfers { server: ticket.server, transfer_token: ticket.transfer_token };
        let dial = dial::detached(open(address, purpose, rule)).boxed().shared();
        links.insert(key, (dial.clone(), Instant::now()));
        Ok(dial)
    }

    pub fn close(&self, cause: &Error) {
        let open = self
            .links
            .lock()
            .drain()
            .filter_map(|(_, (dial, _))| dial.now_or_never()?.ok())
            .collect::<Vec<_>>();
        open.iter().for_each(|link| link.connection.end(cause.clone()));
    }
}

async fn open(
    address: Address,
    purpose: Purpose,
    rule: DialRule,
) -> Result<Arc<Exchange>, ConnectError> {
    let connector = address.connector().map_err(ConnectError::invalid)?;
    // The transfer token opens this link, so it carries no credential.
    let opening = async { Ok((connector.connect(rule).await?, None)) };
    let outcome = dial::handshake(&address, opening, purpose, DIAL_TIME).await?;
    let (link, HandshakeReply::Transfers { limits }) = dial::accepted(&address, 0, outcome)? else {
        return Err(ConnectError::not_a_server(&address));
    };
    if !limits.is_valid() {
        return Err(ConnectError::not_a_server(&address));
    }
    let (exchange, mut source) =
        (Exchange::new(Connection::new(link.sink, limits, [0, 0])), link.source);
    let shared = exchange.clone();
    tensor_platform::spawn(async move {
        let receive = |message, payload| {
            shared
                .receive(message, payload, 0, |_, _, _| Box::pin(async { Err(no_such_transfer()) }))
        };
        let close_when_idle = async {
            idle(&shared).await;
            shared.connection.end(lost("the link was idle"));
            std::future::pending().await
        };
        tokio::select! {
            () = shared.connection.run_once(&mut *source, receive) => {}
            () = close_when_idle => {}
        }
    })
    .map_err(ConnectError::invalid)?;
    Ok(exchange)
}

async fn idle(exchange: &Exchange) {
    loop {
        let before = exchange.answered_count();
        tensor_platform::sleep(IDLE).await;
        if before.is_some() && before == exchange.answered_count() {
            return;
        }
    }
}
