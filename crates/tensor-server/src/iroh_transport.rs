//! A server's own Iroh endpoint.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use iroh::protocol::Router;
use tensor_comm::Peer;
use tensor_comm::iroh::{
    Endpoint, IROH_ALPN, IrohHost, IrohIdentity, IrohProtocol, IrohRelays, Sockets, bind,
    relay_obstacle,
};
use tensor_ir::{Error, Result};

use crate::builder::{Opened, cannot_listen};

/// How long a starting server waits to be known at its relay.
const RELAY_WAIT: Duration = Duration::from_secs(5);

/// How a server is reached over Iroh. By default: on every interface, and by the public relays.
#[derive(Clone, Debug)]
#[must_use]
pub struct IrohTransport {
    identity: IrohIdentity,
    relays: IrohRelays,
    address: Option<SocketAddr>,
    relay_only: bool,
}

impl IrohTransport {
    /// A server known by `identity`.
    pub fn new(identity: IrohIdentity) -> Self {
        Self { identity, relays: IrohRelays::Public, address: None, relay_only: false }
    }

    /// Uses these relays.
    pub fn with_relays(self, relays: IrohRelays) -> Self {
        Self { relays, ..self }
    }

    /// Listens on this UDP address alone. Port 0 stands for one that follows from the identity,
    /// so that the ticket stays valid, or for any if that one is taken.
    pub fn with_address(self, address: SocketAddr) -> Self {
        Self { address: Some(address), ..self }
    }

    /// Opens no UDP socket, so all traffic over Iroh takes a relay.
    pub fn relay_only(self) -> Self {
        Self { relay_only: true, ..self }
    }

    pub(crate) async fn open(self, opened: &mut Opened) -> Result<()> {
        if self.relay_only && self.relays == IrohRelays::Disabled {
            return Err(Error::invalid("a server that is reached by relay only needs a relay"));
        }
        let shown = self.address.map_or("a UDP port".into(), |address| address.to_string());
        let endpoint = self.bind().await.map_err(|e| cannot_listen(&shown, &e))?;
        if self.relays != IrohRelays::Disabled
            && tensor_platform::within(RELAY_WAIT, endpoint.online()).await.is_none()
        {
            let relays = self.relays.urls();
            let obstacle =
                tensor_platform::within(RELAY_WAIT, relay_obstacle(&endpoint, &relays)).await;
            let cause = obstacle.flatten().map(|obstacle| obstacle.to_string());
            tracing::warn!(relays = %self.relays, cause, "no relay has answered yet; until one does, only direct paths work");
        }
        opened
            .device_strings
            .push(IrohHost::new(endpoint.addr()).with_relays(self.relays).to_string());
        opened.addresses.push(Peer::Iroh(endpoint.id()));
        opened.peers.endpoint = Some(endpoint.clone());
        let (protocol, listener) = IrohProtocol::with_listener();
        let router = Router::builder(endpoint).accept(IROH_ALPN, protocol).spawn();
        opened.listeners.push(Box::new(listener));
        opened.closing = Some(Box::pin(async move {
            drop(tensor_platform::within(Duration::from_secs(2), router.shutdown()).await)
        }));
        Ok(())
    }

    async fn bind(&self) -> std::io::Result<Endpoint> {
        let at =
            async |sockets| bind(Some(self.identity.secret_key()), &sockets, &self.relays).await;
        if self.relay_only {
            return at(Sockets::At(Vec::new())).await;
        } else if let Some(address) = self.address.filter(|address| address.port() != 0) {
            return at(Sockets::At(vec![address])).await;
        }
        // Below the ports that systems hand out by themselves.
        let [high, low, ..] = *self.identity.id().as_bytes();
        let port = 20_000 + u16::from_be_bytes([high, low]) % 12_000;
        let choices = match self.address {
            Some(address) => vec![vec![address.ip()]],
            None => vec![
                vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()],
                vec![Ipv4Addr::UNSPECIFIED.into()],
            ],
        };
        for ips in choices {
            if let Ok(endpoint) =
                at(Sockets::At(ips.into_iter().map(|ip| (ip, port).into()).collect())).await
            {
                return Ok(endpoint);
            }
        }
        let endpoint =
            at(self.address.map_or(Sockets::Any, |address| Sockets::At(vec![address]))).await?;
        tracing::warn!(
            port,
            "this identity's UDP port is taken, so the direct addresses of earlier tickets are not valid"
        );
        Ok(endpoint)
    }
}
