//! Iroh relays on loopback.

use std::net::Ipv4Addr;
use std::sync::LazyLock;

use iroh_relay::server::{CertConfig, RelayConfig, Server, ServerConfig, TlsConfig};
use tokio::runtime::Runtime;

use crate::CompanyCa;

/// A relay, stopped on drop.
#[derive(Debug)]
pub struct Relay {
    server: Server,
    _runtime: Runtime,
}

impl Relay {
    /// Starts one. With a `ca` it speaks TLS.
    pub fn start(ca: Option<&CompanyCa>) -> Self {
        let runtime = Runtime::new().expect("a runtime starts");
        let mut relay = RelayConfig::new((Ipv4Addr::LOCALHOST, 0));
        relay.tls = ca.map(|ca| {
            let certificate = CertConfig::Manual { server_config: ca.server.clone() };
            TlsConfig::new((Ipv4Addr::LOCALHOST, 0), certificate)
        });
        let mut config = ServerConfig::default();
        config.relay = Some(relay);
        let server = runtime.block_on(Server::spawn(config)).expect("the relay starts");
        Self { server, _runtime: runtime }
    }

    /// Its URL, for those who know loopback as `host`.
    pub fn url(&self, host: &str) -> String {
        match self.server.https_addr() {
            Some(address) => format!("https://{host}:{}", address.port()),
            None => {
                format!("http://{host}:{}", self.server.http_addr().expect("it has HTTP").port())
            }
        }
    }
}

/// The URL of a relay that runs for as long as this process does.
pub fn relay_url() -> &'static str {
    static RELAY: LazyLock<(Relay, String)> = LazyLock::new(|| {
        let relay = Relay::start(None);
        let url = relay.url("127.0.0.1");
        (relay, url)
    });
    &RELAY.1
}
