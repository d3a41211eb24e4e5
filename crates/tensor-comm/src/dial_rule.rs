//! Which addresses may be dialled.

use std::net::{IpAddr, Ipv4Addr};

/// Which addresses a [`Connector`](crate::Connector) may dial. It is applied after names are
/// resolved, so a name cannot hide an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DialRule {
    /// The program's own user chose the address, so any is fine.
    Any,
    /// A client chose it for a server. Link-local addresses, where clouds keep their instances'
    /// secrets, are never dialled; nor are those that name no single machine.
    ForClient,
    /// A client on another machine chose it, so the server's loopback is never dialled either.
    ForDistantClient,
}

impl DialRule {
    /// Whether `address` may be dialled.
    pub fn allows(self, address: IpAddr) -> bool {
        let allows_loopback = self != Self::ForDistantClient;
        let ordinary = |v4: Ipv4Addr| {
            !(v4.is_link_local() || v4.is_broadcast() || v4.is_multicast() || v4.octets()[0] == 0)
                && (allows_loopback || !v4.is_loopback())
        };
        match address {
            _ if self == Self::Any => true,
            IpAddr::V4(v4) => ordinary(v4),
            IpAddr::V6(v6) if v6.is_loopback() => allows_loopback,
            IpAddr::V6(v6) => match v6.segments() {
                // An IPv4 address inside: compatible, mapped, or behind a NAT64 gateway.
                [0, 0, 0, 0, 0, 0 | 0xffff, ..] | [0x64, 0xff9b, ..] => {
                    ordinary(Ipv4Addr::from_bits(v6.to_bits() as u32))
                }
                _ => !(v6.is_unicast_link_local() || v6.is_multicast()),
            },
        }
    }

    /// The addresses of `host` that may be dialled; an error if there is none.
    #[cfg(all(any(feature = "websocket", feature = "iroh"), not(target_family = "wasm")))]
    pub(crate) async fn resolve(
        self,
        host: &str,
        port: u16,
    ) -> Result<Vec<std::net::SocketAddr>, crate::LinkError> {
        let found = tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await;
        let found = found.map_err(|e| crate::LinkError::NoAddress(e.to_string()))?;
        let allowed: Vec<_> = found.filter(|address| self.allows(address.ip())).collect();
        if allowed.is_empty() {
            return Err(crate::LinkError::NoAddress(format!(
                "{host} is link-local, no single machine, or loopback for a client that is elsewhere"
            )));
        }
        Ok(allowed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_local_address_is_refused_however_it_is_written() {
        let link_local = [
            "169.254.0.1",
            "169.254.255.254",
            "::ffff:169.254.1.1",
            "::169.254.1.1",
            "64:ff9b::a9fe:101",
            "fe80::1",
            "febf::1",
        ];
        for text in link_local.into_iter().chain([
            "0.0.0.0",
            "::",
            "255.255.255.255",
            "224.0.0.1",
            "ff02::1",
        ]) {
            let address = text.parse().unwrap();
            assert!(
                !DialRule::ForClient.allows(address) && DialRule::Any.allows(address),
                "{text}"
            );
        }
        for text in [
            "127.0.0.1",
            "::1",
            "169.253.255.255",
            "169.255.0.0",
            "192.0.2.1",
            "::ffff:192.0.2.1",
            "2001:db8::1",
        ] {
            assert!(DialRule::ForClient.allows(text.parse().unwrap()), "{text}");
        }
    }

    #[test]
    fn a_distant_client_cannot_name_loopback_however_it_is_written() {
        for text in
            ["127.0.0.1", "127.9.8.7", "::1", "::ffff:127.0.0.1", "::127.0.0.1", "0.0.0.0", "::"]
        {
            assert!(!DialRule::ForDistantClient.allows(text.parse().unwrap()), "{text}");
        }
        for text in ["192.0.2.1", "::ffff:192.0.2.1", "2001:db8::1"] {
            assert!(DialRule::ForDistantClient.allows(text.parse().unwrap()), "{text}");
        }
    }
}
