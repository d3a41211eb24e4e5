//! Makes endpoints that contact only what they were told to.

use std::io;
use std::net::SocketAddr;

use iroh::endpoint::{Builder, QuicTransportConfig, presets};
use iroh::{Endpoint, RelayMode, SecretKey};

use super::{IrohRelays, explain};

/// What a peer may send ahead. Iroh's default of 1.25 MB would hold a stream to 25 MB/s over a
/// round trip of 50 ms.
pub(super) const WINDOW: u32 = 16 << 20;
/// What it may send ahead before it is trusted.
const FIRST_WINDOW: u32 = 8 << 10;

/// An endpoint's UDP sockets.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Sockets {
    /// On every interface, at any port.
    Any,
    /// At these addresses. With none, all traffic takes a relay.
    At(Vec<SocketAddr>),
}

/// Whether to send packets in batches that the kernel cuts up, which doubles a link's rate.
///
/// A connection stalls if the kernel refuses them (iroh 4555). Before 6.11, Linux does for any
/// interface without checksum offload. Since then it is rare, as over IPsec, and passes: the
/// endpoint's later connections send no batches, and the session goes on over one of those.
fn can_offload() -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let numbers =
        release.split(|it: char| !it.is_ascii_digit()).map_while(|it| it.parse::<u32>().ok());
    cfg!(target_os = "linux") && numbers.take(2).ge([6, 11])
}

/// Makes an endpoint. One for a server has its `identity`; one without takes no links.
pub async fn bind(
    identity: Option<SecretKey>,
    sockets: &Sockets,
    relays: &IrohRelays,
) -> io::Result<Endpoint> {
    let mut builder = match (relays, &identity) {
        (IrohRelays::Public, Some(_)) => Endpoint::builder(presets::N0),
        // A client looks servers up, and has no need to be found itself.
        (IrohRelays::Public, None) => {
            // A browser has no DNS, and a machine behind a proxy may have none.
            let builder = Endpoint::builder(presets::Minimal)
                .address_lookup(iroh::address_lookup::PkarrResolver::n0_dns());
            #[cfg(not(target_family = "wasm"))]
            let builder = builder.address_lookup(iroh::address_lookup::DnsAddressLookup::n0_dns());
            builder.relay_mode(RelayMode::Default)
        }
        (IrohRelays::Private(urls), _) => {
            Endpoint::builder(presets::Minimal).relay_mode(RelayMode::custom(urls.clone()))
        }
        (IrohRelays::Disabled, _) => {
            Endpoint::builder(presets::Minimal).relay_mode(RelayMode::Disabled)
        }
    };
    builder = with_sockets(builder, sockets, relays)?;
    let transport = QuicTransportConfig::builder()
        .max_concurrent_bidi_streams(u32::from(identity.is_some()).into())
        .max_concurrent_uni_streams(0u32.into())
        .datagram_receive_buffer_size(None)
        .receive_window(FIRST_WINDOW.into())
        .stream_receive_window(WINDOW.into())
        .send_window(WINDOW.into())
        .congestion_controller_factory(std::sync::Arc::new(super::congestion::Factory))
        .enable_segmentation_offload(can_offload());
    if let Some(key) = identity {
        builder = builder.secret_key(key);
    }
    finish(builder.transport_config(transport.build()), relays).await
}

async fn bind_as_built(builder: Builder) -> io::Result<Endpoint> {
    builder.bind().await.map_err(|e| io::Error::other(explain(&e)))
}

/// Binds an endpoint that reaches `relays` with the system's roots and the environment's proxy.
#[cfg(not(target_family = "wasm"))]
async fn finish(mut builder: Builder, relays: &IrohRelays) -> io::Result<Endpoint> {
    let secure = relays.urls().iter().any(|url| url.scheme() == "https");
    if *relays != IrohRelays::Disabled {
        // Iroh's built-in roots stay, for a container that has none of its own.
        let system = rustls_native_certs::load_native_certs().certs;
        builder =
            builder.ca_tls_config(iroh::tls::CaTlsConfig::embedded().with_extra_roots(system));
    }
    if *relays != IrohRelays::Public {
        // Iroh would ask public resolvers for a name that the system's do not know.
        let system = iroh::dns::DnsResolver::builder().with_system_defaults().disable_fallback();
        builder = builder.dns_resolver(system.build());
    }
    if relays.are_loopback() || !crate::tcp::Proxy::is_named(secure) {
        return bind_as_built(builder).await;
    }
    let forwarder = super::forwarder::Forwarder::bind(secure).await?;
    let url = forwarder.url()?.parse().map_err(io::Error::other)?;
    let endpoint = bind_as_built(builder.proxy_url(url)).await?;
    tokio::spawn(endpoint.closed().run_until(forwarder.run()));
    Ok(endpoint)
}

/// A browser has its own roots and proxy.
#[cfg(target_family = "wasm")]
async fn finish(builder: Builder, _: &IrohRelays) -> io::Result<Endpoint> {
    bind_as_built(builder).await
}

#[cfg(not(target_family = "wasm"))]
fn with_sockets(
    mut builder: Builder,
    sockets: &Sockets,
    relays: &IrohRelays,
) -> io::Result<Builder> {
    // Asking the router for a port helps only where there is a NAT to cross.
    if relays.are_loopback()
        || matches!(sockets, Sockets::At(all) if all.iter().all(|it| it.ip().is_loopback()))
    {
        builder = builder.portmapper_config(iroh::endpoint::PortmapperConfig::Disabled);
    }
    if let Sockets::At(addresses) = sockets {
        builder = builder.clear_ip_transports();
        for address in addresses {
            builder = builder.bind_addr(*address).map_err(io::Error::other)?;
        }
    }
    Ok(builder)
}

/// A browser has no sockets.
#[cfg(target_family = "wasm")]
fn with_sockets(builder: Builder, _: &Sockets, _: &IrohRelays) -> io::Result<Builder> {
    Ok(builder)
}
