//! An Iroh relay on loopback.

use std::net::Ipv4Addr;
use std::sync::LazyLock;

use iroh_relay::server::{RelayConfig, Server, ServerConfig};
use tokio::runtime::Runtime;

/// The URL of a relay that runs for as long as this process does.
pub fn relay_url() -> &'static str {
    static RELAY: LazyLock<(Runtime, Server, String)> = LazyLock::new(|| {
        let runtime = Runtime::new().expect("a runtime starts");
        let mut config = ServerConfig::default();
        config.relay = Some(RelayConfig::new((Ipv4Addr::LOCALHOST, 0)));
        let relay = runtime.block_on(Server::spawn(config)).expect("the relay starts");
        let url = format!("http://{}", relay.http_addr().expect("it speaks HTTP"));
        (runtime, relay, url)
    });
    &RELAY.2
}
