//! TCP streams to a host: straight there, or through the proxy that the environment names.

mod proxy;
pub mod race;
pub mod tls;
pub mod tunnel;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::link::unreachable;
use crate::{DialRule, LinkError};
pub use proxy::Proxy;

/// The pause between attempts at one name's addresses, as RFC 8305 recommends.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// How long the likelier of the direct way and the proxy is tried alone.
const HEAD_START: Duration = Duration::from_secs(1);
/// How long the direct way is tried beside a proxy. A firewall may never answer, and the proxy's
/// refusal has to be reported before the connect times out.
const DIRECT_TIME: Duration = Duration::from_secs(3);

/// A stream of bytes in both directions.
pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Duplex for T {}

/// An open stream to a host.
pub enum Stream {
    Direct(TcpStream),
    /// `proxy` is its `host:port`.
    Proxied {
        tunnel: Box<dyn Duplex>,
        #[cfg_attr(
            not(feature = "websocket"),
            allow(dead_code, reason = "Iroh has its own paths")
        )]
        proxy: String,
    },
}

#[cfg(feature = "iroh")]
impl Stream {
    pub fn boxed(self) -> Box<dyn Duplex> {
        match self {
            Self::Direct(socket) => Box::new(socket),
            Self::Proxied { tunnel, .. } => tunnel,
        }
    }
}

/// Opens a stream to `host`, in which an IPv6 address has brackets. `secure` says that TLS follows.
///
/// Few people list every machine of their LAN in `NO_PROXY`, and few proxies reach those. So both
/// ways are tried: the direct one first for a private address, and the proxy first for any other.
pub async fn open(
    host: &str,
    port: u16,
    secure: bool,
    rule: DialRule,
) -> Result<Stream, LinkError> {
    let lookup = rule.resolve(host, port).boxed().shared();
    let direct = async {
        let addresses = lookup.clone().await?;
        connect(addresses).await.map(Stream::Direct).map_err(unreachable)
    };
    let Some(proxy) = Proxy::for_host(host, secure) else { return direct.await };

    let known = if rule == DialRule::Any {
        // Behind a proxy there may be no DNS.
        timeout(HEAD_START, lookup.clone()).await.ok().and_then(Result::ok).unwrap_or_default()
    } else {
        lookup.clone().await?
    };
    if known.iter().any(|address| is_this_machine(address.ip())) {
        return direct.await;
    }
    let target = match known.iter().min_by_key(|address| address.is_ipv6()) {
        // The proxy might resolve the name to an address that the rule forbids.
        Some(allowed) if rule != DialRule::Any => allowed.to_string(),
        _ => format!("{host}:{port}"),
    };
    let direct = async {
        timeout(DIRECT_TIME, direct).await.unwrap_or_else(|_| Err(unreachable("no answer")))
    };
    let proxied = async {
        let proxy = proxy?;
        let tunnel = tunnel::open(&proxy, &target).await?;
        Ok(Stream::Proxied { tunnel, proxy: proxy.authority() })
    };
    let mut ways = vec![proxied.boxed(), direct.boxed()];
    if known.iter().any(|address| is_private(address.ip())) {
        ways.reverse();
    }
    race::first_success(ways, HEAD_START).await.map_err(|errors| match &errors[..] {
        [LinkError::Blocked { cause, remedy }, direct]
        | [direct, LinkError::Blocked { cause, remedy }] => LinkError::Blocked {
            cause: format!("{cause}, and a direct link failed ({direct})"),
            remedy: remedy.clone(),
        },
        _ => unreachable("neither the proxy nor a direct link leads there"),
    })
}

/// Connects to whichever address answers first (Happy Eyeballs).
async fn connect(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let attempts = alternate_families(addresses).into_iter().map(TcpStream::connect).collect();
    let socket = race::first_success(attempts, ATTEMPT_DELAY).await.map_err(|errors| {
        // A family that this machine has no route for says the least about the server.
        let telling =
            errors.into_iter().min_by_key(|e| e.kind() != io::ErrorKind::ConnectionRefused);
        telling.unwrap_or_else(|| io::ErrorKind::AddrNotAvailable.into())
    })?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

/// The resolver's first choice, then the other family's first, and so on.
fn alternate_families(addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let mut seen = [0, 0];
    let mut ranked = Vec::new();
    for address in addresses {
        let rank = &mut seen[usize::from(address.is_ipv6())];
        ranked.push((*rank, address));
        *rank += 1;
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, address)| address).collect()
}

/// At a proxy, such an address would mean the proxy's own machine.
fn is_this_machine(address: IpAddr) -> bool {
    let address = address.to_canonical();
    address.is_loopback() || address.is_unspecified()
}

fn is_private(address: IpAddr) -> bool {
    match address.to_canonical() {
        // The last is 100.64.0.0/10, which VPNs such as Tailscale use.
        IpAddr::V4(v4) => {
            v4.is_private() || v4.is_link_local() || matches!(v4.octets(), [100, 64..128, ..])
        }
        IpAddr::V6(v6) => v6.is_unique_local() || v6.is_unicast_link_local(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_attempt_is_of_the_other_family_however_many_addresses_the_first_has() {
        let [a, b, c, x, y] = ["[::1]:1", "[::1]:2", "[::1]:3", "127.0.0.1:4", "127.0.0.1:5"]
            .map(|text| text.parse::<SocketAddr>().unwrap());
        assert_eq!(alternate_families(vec![a, b, c, x, y]), [a, x, b, y, c]);
        assert_eq!(alternate_families(vec![x, y, a]), [x, a, y]);
    }
}
