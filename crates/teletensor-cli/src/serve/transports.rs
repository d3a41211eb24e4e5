//! The flags that say how a server is reached.

use std::fs::File;
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use teletensor::{IrohIdentity, IrohRelays, IrohTransport, RemoteServer};
use tensor_server::is_beyond_loopback;

#[derive(clap::Args)]
pub struct Transports {
    /// Where to take WebSocket links; port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = RemoteServer::DEFAULT_ADDRESS)]
    listen: String,
    #[command(flatten)]
    tls: super::tls::TlsFlags,
    /// Where to serve a live page, /metrics and /healthz; beyond loopback, over HTTPS
    #[arg(long, value_name = "ADDR")]
    http: Option<String>,
    /// Serve over Iroh too
    #[arg(long)]
    iroh: bool,
    /// The UDP address for Iroh [default: every interface]
    #[arg(long, value_name = "ADDR", requires = "iroh")]
    iroh_listen: Option<SocketAddr>,
    /// The relays for Iroh [default: public]
    #[arg(long, value_name = "public|disabled|URL", requires = "iroh")]
    relays: Option<IrohRelays>,
    /// Take Iroh links through a relay only
    #[arg(long, requires = "iroh", conflicts_with = "iroh_listen")]
    relay_only: bool,
    /// The file of the Iroh key; it is made if it is missing [default: in TELETENSOR_HOME]
    #[arg(long, value_name = "FILE", requires = "iroh")]
    identity: Option<PathBuf>,
}

impl Transports {
    /// The server with its transports, and the lock on a default identity.
    pub fn configure(
        &self,
        server: RemoteServer,
        name: Option<&str>,
    ) -> Result<(RemoteServer, Option<File>)> {
        let mut server = server.with_websocket(&self.listen);
        server = self.http.iter().fold(server, RemoteServer::with_http);
        if let Some(certificate) = self.tls.certificate(false)? {
            server = server.with_tls(certificate);
        } else if self.tls.no_tls {
            server = server.without_tls();
        }
        if !self.iroh {
            return Ok((server, None));
        }
        let (identity, lock) = match &self.identity {
            Some(path) => (IrohIdentity::load_or_create(path)?, None),
            None => super::identity::take(name)?,
        };
        let mut iroh =
            IrohTransport::new(identity).with_relays(self.relays.clone().unwrap_or_default());
        if let Some(address) = self.iroh_listen {
            iroh = iroh.with_address(address);
        }
        Ok((server.with_iroh(if self.relay_only { iroh.relay_only() } else { iroh }), lock))
    }

    /// The port, if it tells this server from others on the machine, whichever of them starts first.
    pub fn distinct_port(&self) -> Option<&str> {
        self.listen.rsplit(':').next().filter(|port| !["0", "3000"].contains(port))
    }

    fn iroh_is_exposed(&self) -> bool {
        self.iroh
            && !(self.relays == Some(IrohRelays::Disabled)
                && self.iroh_listen.is_some_and(|it| it.ip().is_loopback()))
    }

    /// Whether another machine may reach the server. Through any relay, one may.
    pub fn reach_beyond_loopback(&self) -> bool {
        is_beyond_loopback(&self.listen)
            || self.iroh_is_exposed()
            || self.http.as_deref().is_some_and(is_beyond_loopback)
    }

    /// Those of the server's device `strings` that another machine can use.
    pub fn for_other_machines<'a>(
        &self,
        strings: &'a [String],
    ) -> impl Iterator<Item = &'a String> {
        strings.iter().filter(|string| {
            if string.starts_with("iroh") {
                self.iroh_is_exposed()
            } else {
                is_beyond_loopback(&self.listen)
            }
        })
    }
}
